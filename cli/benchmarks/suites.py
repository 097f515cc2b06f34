"""Turns the options of `widekernel bench` into the work to measure, and refuses those that do not go together."""

import argparse
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from ...errors import InputError
from ...ops.dcnv4.arguments import checked_options
from ...ops.runtime import cache, gpu
from . import deformable, operators, rows, separable, setups, table, timing
from .cells import DTYPES, LAYOUTS, Cell, Job

if TYPE_CHECKING:
    from .workload import Workload

# Seconds of timed runs for one measurement.
GPU_OPERATOR_BUDGET, WALL_CLOCK_BUDGET, TRAINING_BUDGET = 0.05, 1.0, 2.0

_DCNV4_OPTIONS = ("padding", "offset_scale", "offset_range", "remove_center")


class Suite(NamedTuple):
    jobs: list[Job]
    label_width: int
    columns: Sequence[table.Column]
    method: dict[str, Any]
    tunes: Sequence[tuple[rows.DeformableRow, str]] = ()  # with a dtype each
    compares_at_end: bool = False  # else each job holds its own baseline


def choose_suite(options: argparse.Namespace, device: torch.device) -> Suite:
    of_models = options.models is not None or options.host_time
    if options.interpolation or of_models:
        _reject(options, ("groups", "tune", "dilation", "transposed", *_DCNV4_OPTIONS), "is for operators only")
    if options.interpolation or options.models is None:
        _reject(options, ("cuda_graph", "compile", "setups"), "needs --models")
    if options.interpolation:
        return _interpolation_suite(options, device)
    _reject(options, ("frame_size",), "needs --interpolation")
    if options.models is None:
        _reject(options, ("modes", "batch_size", "image_size", "frames", "grow_kernels"), "needs --models")
    return _network_suite(options, device) if of_models else _operator_suite(options, device)


def _job(measure: Callable[..., Cell], calls: Iterable[tuple[Any, ...]]) -> Job:
    return functools.partial(itertools.starmap, measure, list(calls))


def _operator_suite(options: argparse.Namespace, device: torch.device) -> Suite:
    on_gpu = device.type == "cuda"
    chosen = rows.select_rows(options.rows)
    if not options.groups:
        _reject(options, _DCNV4_OPTIONS, "needs --groups")
    else:
        _reject(options, ("transposed",), "does not go with DCNv4")
    if options.shape:
        chosen.append((_own_dcnv4_row if options.groups else _own_row)(options, _default_dtype(device)))
    else:
        _reject(options, ("kernel", "stride", "dilation", "transposed", "groups"), "needs --shape")
    if options.tune:
        _check_tunable(chosen, device)
    budget = options.budget or (GPU_OPERATOR_BUDGET if on_gpu else WALL_CLOCK_BUDGET)

    chosen = chosen or rows.GROUPS["replknet" if on_gpu else "CPU"]
    if all(isinstance(row, rows.DeformableRow) for row in chosen):
        _reject(options, ("layouts",), "does not go with DCNv4, whose tensors are always N,H,W,C")
    jobs, tunes = [], []
    for row in chosen:
        common = (options.backends or _backends_for(row, device), device, budget)
        for dtype in options.dtypes or _dtypes(row, device):
            if isinstance(row, rows.DeformableRow):  # has one layout
                tunes += [(row, dtype)] * options.tune
                jobs += [_job(deformable.measure_pass, [(row, name, dtype, *common)]) for name in deformable.RESULTS]
                continue
            variants = [(dtype, layout, *common) for layout in _layouts(row, options.layouts)]
            if isinstance(row, rows.Row):
                jobs.append(_job(operators.measure_operator, [(row, *each) for each in variants]))
                continue
            for name in separable.RESULTS:
                jobs.append(_job(separable.measure_pass, [(row, name, *each) for each in variants]))
    width = max(len(row.name if isinstance(row, rows.Row) else f"{row.name} backward") for row in chosen)
    kinds = {type(row) for row in chosen}
    methods = {rows.Row: operators.METHOD, rows.SeparableRow: separable.METHOD, rows.DeformableRow: deformable.METHOD}
    work = " ".join(text for kind, text in methods.items() if kind in kinds)
    clock = timing.DEVICE_METHOD if on_gpu else timing.WALL_METHOD
    columns = table.OPERATOR_COLUMNS if rows.Row in kinds else table.SEPARABLE_COLUMNS
    return Suite(jobs, width, columns, {"work": work, "clock": clock, "budget_seconds": budget}, tunes)


def _default_dtype(device: torch.device) -> str:
    return next(name for name, dtype in DTYPES.items() if dtype == gpu.default_dtype(device))


def _dtypes(row: rows.AnyRow, device: torch.device) -> Sequence[str]:
    """A GPU without bf16 takes its default in that place."""
    stand_in = _default_dtype(device) if device.type == "cuda" else "bf16"
    return list(dict.fromkeys(stand_in if name == "bf16" else name for name in row.dtypes))


def _layouts(row: rows.Row | rows.SeparableRow, wanted: Sequence[str] | None) -> Sequence[str]:
    if len(row.shape) > 3:
        return wanted or row.layouts
    if wanted and "contiguous" not in wanted:
        raise InputError(f"--layouts must include contiguous, the only layout of the 1-D row {row.name}")
    return ("contiguous",)


def _check_tunable(chosen: Sequence[rows.AnyRow], device: torch.device) -> None:
    if not chosen or not all(isinstance(row, rows.DeformableRow) for row in chosen):
        raise InputError("--tune is for DCNv4 only: name dcnv4 or its rows, or give --shape and --groups")
    if reason := gpu.unsupported_reason(device):
        raise InputError(f"--tune needs a GPU that the kernels run on, but {reason}")
    if reason := cache.unwritable_reason():
        raise InputError(f"--tune cannot write to {cache.folder()} ({reason}); set WIDEKERNEL_CACHE_DIR")


def _backends_for(row: rows.AnyRow, device: torch.device) -> tuple[str, ...]:
    if not isinstance(row, rows.Row):
        return ("custom", "torch")  # cuDNN has no such operator
    return ("auto", "custom", "torch") if row in rows.GROUPS["sweep"] else _usual_backends(device)


def _own_row(options: argparse.Namespace, dtype: str) -> rows.Row:
    axes = len(options.shape) - 2
    if axes not in (1, 2, 3):
        raise InputError(f"--shape takes N,C,L, N,C,H,W or N,C,T,H,W, got {len(options.shape)} numbers")
    if not options.kernel:
        raise InputError("--shape needs --kernel")

    kernel, stride = _per_axis("kernel", options.kernel, axes), _per_axis("stride", options.stride or (1,), axes)
    dilation = _per_axis("dilation", options.dilation or (1,), axes)
    row = rows.Row(options.shape, kernel, stride, (dtype,), dilation=dilation, transposed=options.transposed)
    row.geometry()  # a shape that does not suit the options should fail before the work
    return row


def _own_dcnv4_row(options: argparse.Namespace, dtype: str) -> rows.DeformableRow:
    if len(options.shape) != 4:
        raise InputError(f"with --groups, --shape takes N,C,H,W, got {len(options.shape)} numbers")

    def pair(name: str, default: tuple[int, ...]) -> tuple[int, ...]:
        return _per_axis(name, getattr(options, name) or default, 2)

    kernel, stride, dilation = pair("kernel", (3,)), pair("stride", (1,)), pair("dilation", (1,))
    padding = pair("padding", tuple(step * (taps - 1) // 2 for step, taps in zip(dilation, kernel, strict=True)))
    scale = 1.0 if options.offset_scale is None else options.offset_scale
    checked = checked_options(kernel, stride, padding, dilation, options.groups, scale, options.remove_center)
    batch, channels, height, width = options.shape
    row = rows.DeformableRow((batch, height, width, channels), checked, dtypes=(dtype,))
    _ = row.geometry  # a shape that does not suit the options should fail before the work
    return row._replace(offset_range=options.offset_range or row.offset_range)


def _per_axis(name: str, sizes: tuple[int, ...], axes: int) -> tuple[int, ...]:
    if len(sizes) not in (1, axes):
        raise InputError(f"--{name} takes {f'1 or {axes} numbers' if axes > 1 else '1 number'}, got {len(sizes)}")
    return sizes * (axes // len(sizes))


def _network_suite(options: argparse.Namespace, device: torch.device) -> Suite:
    flag = "--host-time" if options.models is None else "--models"
    _reject(options, ("shape", "kernel", "stride"), f"does not go with {flag}")
    if options.rows:
        raise InputError(f"the row {options.rows[0]!r} does not go with {flag}")
    if options.models is None:
        _reject(options, ("backends", "layouts"), "does not go with --host-time")
    if options.setups:
        _reject(options, ("backends", "cuda_graph", "compile"), "does not go with --setups, which sets that itself")
        if "training" not in (options.modes or ["training"]):
            raise InputError("--setups is for the mode training")
    on_gpu = device.type == "cuda"
    if not on_gpu:
        _reject(options, ("cuda_graph",), "needs a GPU")
    # Imported late, because timm takes seconds and operators do not need it.
    from . import host, networks, training, volumes, workload

    modes = options.modes or (("training",) if options.setups else ("training", "inference"))
    dtypes = options.dtypes or [_default_dtype(device)]
    works = [] if options.models is None else _workloads(options, modes, dtypes, on_gpu)
    backends = options.backends or _usual_backends(device)
    budget = options.budget or (TRAINING_BUDGET if "training" in modes else WALL_CLOCK_BUDGET)

    ways: dict[str | None, list[setups.Setup]]
    if options.backends or options.cuda_graph or options.compile:
        ways = {None: [setups.Setup(backend, options.cuda_graph, options.compile) for backend in backends]}
    else:
        names = options.setups or (setups.GPU_DEFAULT if on_gpu else setups.CPU_DEFAULT)
        ways = {name: [setups.SETUPS[name]] for name in names}
    cases = [
        training.Case(work, setup, name)
        for work in works
        if work.mode == "training"
        for name, chosen in ways.items()
        for setup in chosen
    ]
    loops = training.Training(device, budget)
    jobs: list[Job] = [functools.partial(loops.measure_graph, case) for case in cases if case.setup.graph]
    if without_graph := [case for case in cases if not case.setup.graph]:
        jobs.append(functools.partial(loops.measure_in_turns, without_graph))
    inferences = [work for work in works if work.mode == "inference"]
    jobs += [_job(networks.measure_inference, [(work, backends, device, budget)]) for work in inferences]
    jobs += [functools.partial(host.measure_host_time, dtype, device, budget) for dtype in dtypes if options.host_time]

    texts = (
        (workload.METHOD, works),
        (volumes.METHOD, any(volumes.is_model(work.model) for work in works)),
        (training.METHOD, cases),
        (networks.METHOD, inferences),
        (host.METHOD, options.host_time),
    )
    method = {"work": " ".join(text for text, applies in texts if applies), "budget_seconds": budget}
    labels = [*(f"{work.model} {work.mode}" for work in works), *[f"{host.NAME} host"] * options.host_time]
    return Suite(jobs, max(map(len, labels)), table.NETWORK_COLUMNS, method, compares_at_end=True)


def _workloads(
    options: argparse.Namespace, modes: Sequence[str], dtypes: Sequence[str], on_gpu: bool
) -> list["Workload"]:
    import timm

    from ...models.layers.growth import check_kernel_size
    from . import volumes
    from .workload import Saved, Workload, default_batch_size, default_frames

    names = options.models or ["replknet_31b" if on_gpu else "replknet_nano"]
    files = {}
    for name in names:
        if volumes.is_model(name):
            volumes.check(name, options.image_size)
        elif not timm.is_model(name):
            if not os.path.exists(name):
                raise InputError(f"unknown model {name!r}, and no such checkpoint")
            files[name] = Saved.read(name)
    architectures = {name: files[name].architecture if name in files else name for name in names}
    if not any(map(default_frames, architectures.values())):
        _reject(options, ("frames",), "needs a video model")
    if kernels := options.grow_kernels:
        kernels = kernels[0] if len(kernels) == 1 else tuple(kernels)
        check_kernel_size(kernels, "--grow-kernels")
    works = []
    for name, mode, dtype, layout in itertools.product(names, modes, dtypes, options.layouts or LAYOUTS):
        saved, own_frames = files.get(name), default_frames(architectures[name])
        batch_size = options.batch_size or default_batch_size(architectures[name], on_gpu)
        frames = own_frames and (options.frames or (saved.input_size[1] if saved else own_frames))
        own_size = saved.input_size[-1] if saved else volumes.default_size(on_gpu) if volumes.is_model(name) else 224
        work = Workload(name, mode, batch_size, options.image_size or own_size, dtype, layout, frames, saved=saved)
        works.append(work._replace(cuda_graph=options.cuda_graph, compile=options.compile, kernel_size=kernels))
    return works


def _interpolation_suite(options: argparse.Namespace, device: torch.device) -> Suite:
    others = ("shape", "kernel", "stride", "dtypes", "layouts", "modes", "batch_size", "image_size", "frames")
    _reject(options, (*others, "host_time", "grow_kernels"), "does not go with --interpolation")
    if options.rows or options.models is not None:
        raise InputError("rows and --models do not go with --interpolation")
    if options.frame_size and len(options.frame_size) != 2:
        raise InputError("--frame-size takes a width and a height, such as 1280x720")
    from . import interpolation  # late, as for networks

    budget = options.budget or WALL_CLOCK_BUDGET
    jobs = interpolation.jobs(options.interpolation, options.frame_size, options.backends or ("auto",), device, budget)
    method = {"work": interpolation.METHOD, "clock": timing.WALL_METHOD, "budget_seconds": budget}
    return Suite(jobs, len(f"{options.interpolation} command 1920x1080"), interpolation.COLUMNS, method)


def _usual_backends(device: torch.device) -> tuple[str, ...]:
    return ("custom", "cudnn", "torch") if device.type == "cuda" else ("custom", "torch")


def _reject(options: argparse.Namespace, names: Sequence[str], reason: str) -> None:
    for name in names:
        if getattr(options, name):
            raise InputError(f"--{name.replace('_', '-')} {reason}")
