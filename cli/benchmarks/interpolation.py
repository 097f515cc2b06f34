"""Checks and times frame interpolation: the model alone, its memory at 4K, and the whole command."""

import functools
import tempfile
from collections.abc import Iterator, Sequence
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from timm.models import get_arch_name
from torch import Tensor

from ... import models, ops
from ...models.interpolation.replay import EAGER_CALLS
from . import timing
from .agreement import relative_error
from .cells import Cell, Job, Measurement
from .table import Column

GPU_SIZE, CPU_SIZE, MEMORY_SIZE = (1920, 1080), (640, 360), (3840, 2160)
GPU_CLIP_FRAMES, CPU_CLIP_FRAMES = 240, 8
ERROR_BOUND = 5e-3  # against the backend `torch`; about 50 dB
_PAN = 6  # pixels from one frame to the next

METHOD = (
    "A generated texture pans behind a patch that moves the other way. `model` is one call of FrameInterpolator on "
    f"frames that lie on the device; it must be within {ERROR_BOUND:g} of the backend `torch`, and its peak memory is "
    "what PyTorch allocated, frames included. `command` is one run of `widekernel interpolate` that doubles the rate "
    "of an H.264 clip with the default encoder settings, per frame written, of which half are new. That includes "
    "loading the weights, but not importing the libraries, compiling kernels or timing cuDNN's algorithms."
)
COLUMNS = (
    Column("frame ms", lambda measured: measured.total),
    Column("frames/s", lambda measured: measured.total and 1e3 / measured.total),
    Column("peak GiB", lambda measured: measured.peak_bytes and measured.peak_bytes / 2**30),
    Column("error", lambda measured: measured.errors.get("frame"), ".1e"),
)


class _Work(NamedTuple):
    model: str
    size: tuple[int, int]
    device: torch.device
    budget_seconds: float


def jobs(
    model: str, size: tuple[int, int] | None, backends: Sequence[str], device: torch.device, budget_seconds: float
) -> list[Job]:
    on_gpu = device.type == "cuda"
    work = _Work(model, size or (GPU_SIZE if on_gpu else CPU_SIZE), device, budget_seconds)
    kinds = [("model", work), ("command", work)]
    if on_gpu and size is None:
        kinds.insert(1, ("model", work._replace(size=MEMORY_SIZE)))
    return [functools.partial(_cell, kind, each, backends) for kind, each in kinds]


def _cell(kind: str, work: _Work, backends: Sequence[str]) -> Iterator[Cell]:
    measurements = {backend: Measurement() for backend in backends}
    for backend, measurement in measurements.items():
        with measurement.recording_failure():
            (_measure_model if kind == "model" else _measure_command)(work, backend, measurement)
    is_ours = get_arch_name(work.model) in ("sepconv_lite", "sepconv_base")
    dtype = "fp16" if is_ours and work.device.type == "cuda" else "fp32"
    settings = {"mode": kind, "size": work.size, "dtype": dtype, "layout": "contiguous"}
    yield Cell(work.model, settings, measurements)


def _measure_model(work: _Work, backend: str, measurement: Measurement) -> None:
    first, second = _footage(work, 2)
    interpolate = models.FrameInterpolator(work.model, device=work.device, backend=backend)
    if work.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(work.device)  # before the warm-up, since a graph allocates only then
    for _ in range(EAGER_CALLS + 1 if interpolate.replay else 1):
        interpolate(first, second)
    result = timing.wall_time(lambda: interpolate(first, second), work.device, work.budget_seconds)
    measurement.milliseconds["frame"], measurement.repeats["frame"] = result.milliseconds, result.repeats
    if work.device.type == "cuda":
        measurement.peak_bytes = torch.cuda.max_memory_allocated(work.device)
    measurement.ran = sorted(interpolate.backends)
    if interpolate.tile_used:
        measurement.notes.append(f"memory was short, so it ran in tiles of {interpolate.tile_used}")
    reference = models.FrameInterpolator(work.model, device=work.device, backend="torch")(first, second)
    error = measurement.errors["frame"] = relative_error(interpolate(first, second), reference)
    if not error <= ERROR_BOUND:
        measurement.failure = f"disagrees with plain PyTorch: off by {error:.1e}, over {ERROR_BOUND:.0e}"


def _measure_command(work: _Work, backend: str, measurement: Measurement) -> None:
    # Imported late, so that the model can be measured where PyAV is missing.
    from ...media.video.clip import Frame, Picture, Timing
    from ...media.video.probe import probe
    from ...media.video.video_writer import VideoWriter
    from .. import interpolate

    count, tick = GPU_CLIP_FRAMES if work.device.type == "cuda" else CPU_CLIP_FRAMES, Fraction(1, 30)
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, "in.mp4"), Path(folder, "out.mp4")
        with VideoWriter(source, Picture(*work.size), Timing.even(1 / tick, count)) as clip:
            for index, pixels in enumerate(_footage(work, count)):
                clip.write(Frame(pixels, index * tick, tick))
        flags = ["--model", work.model, "--device", str(work.device), "--backend", backend, "--quiet"]
        with ops.record_backends() as ran:
            seconds = timing.wall_seconds(
                lambda: interpolate.main([str(source), "-o", str(output), *flags]), work.device
            )
        written = probe(output).frames
    measurement.ran = sorted(ran)
    measurement.milliseconds["frame"], measurement.repeats["frame"] = 1e3 * seconds / written, written
    if written != 2 * count:
        measurement.failure = f"wrote {written} frames for {count}"


def _footage(work: _Work, count: int) -> Iterator[Tensor]:
    width, height = work.size
    generator = torch.Generator().manual_seed(0)
    world = torch.full((1, 3, height, width + count * _PAN), 0.5, device=work.device)
    for cell, strength in ((128, 0.15), (32, 0.07), (8, 0.04), (3, 0.02)):
        noise = torch.randn(1, 3, height // cell + 2, world.shape[3] // cell + 2, generator=generator)
        world += strength * F.interpolate(noise.to(work.device), world.shape[2:], mode="bicubic")
    world = world[0].clamp(0, 1)
    patch = world[:, : height // 3, : width // 4].flip(0)
    for index in range(count):
        frame = world[:, :, index * _PAN : index * _PAN + width].clone()
        left = index * _PAN % (width - patch.shape[2])
        frame[:, height // 3 : height // 3 * 2, left : left + patch.shape[2]] = patch
        yield frame
