"""`widekernel bench`: times operators or whole models on several backends, side by side."""

import argparse
import contextlib
import functools
import itertools
import math
import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch

from .. import ops
from ..ops.dcnv4.arguments import checked_options
from ..ops.runtime import cache, gpu
from .benchmarks import deformable, operators, rows, separable, table, timing, tuning
from .benchmarks.cells import DTYPES, LAYOUTS, Cell
from .benchmarks.environment import describe_environment
from .benchmarks.record import write_record

EXAMPLES = """examples:
  widekernel bench                       the A rows on a GPU, the CPU rows without one
  widekernel bench A1 B --dtypes bf16 --layouts contiguous --output record.json
  widekernel bench S                     separable convolution, forward and backward
  widekernel bench D                     DCNv4, forward and backward
  widekernel bench sweep                 ordinary shapes, against plain PyTorch
  widekernel bench --shape 8,96,56,56 --kernel 51x5
  widekernel bench --shape 2,64,200,320 --groups 4 --tune    DCNv4, after a search for its launch settings
  widekernel bench --models              RepLKNet-31B, training step and inference
  widekernel bench --models convnext_tiny --modes training --layouts channels_last
  widekernel bench --models x3d_m replknet3d_31b --modes training --backends custom torch
  widekernel bench --interpolation       the frame interpolator alone, and the whole command

Targets in ms are for an H100 or H200; the others are speed-ups over `torch`.
The exit status is 1 if anything fails or disagrees. A missed target leaves it 0."""

# Seconds of timed runs for one measurement.
GPU_OPERATOR_BUDGET, WALL_CLOCK_BUDGET = 0.05, 1.0

_DCNV4_OPTIONS = ("padding", "dilation", "offset_scale", "offset_range", "remove_center")


class _Suite(NamedTuple):
    jobs: list[tuple[str, Callable[[], Cell]]]  # each with its label in the table
    columns: Sequence[table.Column]
    method: dict[str, Any]
    tunes: Sequence[tuple[rows.DeformableRow, str]] = ()  # with a dtype each


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}\n")  # without the screenful of usage


def main(argv: list[str]) -> int:
    parser = _parser()
    try:
        options = parser.parse_args(argv)
        try:
            device = _device(options.device)
            if options.interpolation or options.models is not None:
                _reject(options, ("groups", "tune", *_DCNV4_OPTIONS), "is for operators only")
            if options.interpolation:
                suite = _interpolation_suite(options, device)
            else:
                _reject(options, ("frame_size",), "needs --interpolation")
                suite = _operator_suite(options, device) if options.models is None else _network_suite(options, device)
        except ValueError as error:
            parser.error(str(error))
    except SystemExit as stop:
        return int(stop.code or 0)

    if options.output:  # records get shared, and should not name the folders of the machine that made them
        argv = [word.replace(str(options.output), options.output.name) for word in argv]
    header = {
        "command": shlex.join(["widekernel", "bench", *argv]),
        **describe_environment(device, options.commit),
        "method": {**suite.method, "cudnn_benchmark": options.cudnn_benchmark, "tf32": False},
    }
    with _pytorch_settings(device, options.cudnn_benchmark):
        tuned_well = [tuning.tune_and_report(row, dtype, device) for row, dtype in suite.tunes]
        cells = _run(suite, header, options.output)
    return int(
        not all(tuned_well) or any(measured.failure for cell in cells for measured in cell.measurements.values())
    )


def _run(suite: _Suite, header: dict[str, Any], output: Path | None) -> list[Cell]:
    cells: list[Cell] = []
    if output:
        write_record(output, header, cells)  # a bad path should fail before the work
    printer = table.Table(suite.columns, [label for label, _ in suite.jobs])
    print(f"{header['device']}, torch {header['versions']['torch']}, commit {header['commit'] or 'unknown'}")
    print(printer.header(), flush=True)
    for label, measure in suite.jobs:
        cells.append(measure())
        if output:
            write_record(output, header, cells)  # so that an interrupted run keeps what it has
        print(printer.lines(label, cells[-1]), flush=True)
    print(table.summary(cells))
    return cells


def _operator_suite(options: argparse.Namespace, device: torch.device) -> _Suite:
    _reject(options, ("modes", "batch_size", "image_size", "frames"), "needs --models")
    on_gpu = device.type == "cuda"
    chosen = rows.select_rows(options.rows)
    if not options.groups:
        _reject(options, _DCNV4_OPTIONS, "needs --groups")
    if options.shape:
        chosen.append((_own_dcnv4_row if options.groups else _own_row)(options, "bf16" if on_gpu else "fp32"))
    else:
        _reject(options, ("kernel", "stride", "groups"), "needs --shape")
    if options.tune:
        _check_tunable(chosen, device)
    budget = options.budget or (GPU_OPERATOR_BUDGET if on_gpu else WALL_CLOCK_BUDGET)

    jobs: list[tuple[str, Callable[[], Cell]]] = []
    chosen = chosen or rows.GROUPS["A" if on_gpu else "CPU"]
    dcnv4, tunes = deformable.Rows(device, budget), []
    for row in chosen:
        if isinstance(row, rows.DeformableRow):  # has one layout
            tunes += [(row, dtype) for dtype in options.dtypes or row.dtypes if options.tune]
            for dtype, name in itertools.product(options.dtypes or row.dtypes, deformable.RESULTS):
                backends = options.backends or _backends_for(row, device)
                jobs.append((f"{row.name} {name}", functools.partial(dcnv4.measure, row, name, dtype, backends)))
            continue
        for dtype, layout in itertools.product(options.dtypes or row.dtypes, options.layouts or row.layouts):
            arguments = (dtype, layout, options.backends or _backends_for(row, device), device, budget)
            if isinstance(row, rows.Row):
                jobs.append((row.name, functools.partial(operators.measure_operator, row, *arguments)))
                continue
            for name in separable.RESULTS:
                jobs.append((f"{row.name} {name}", functools.partial(separable.measure_pass, row, name, *arguments)))
    kinds = {type(row) for row in chosen}
    methods = {rows.Row: operators.METHOD, rows.SeparableRow: separable.METHOD, rows.DeformableRow: deformable.METHOD}
    work = " ".join(text for kind, text in methods.items() if kind in kinds)
    clock = timing.DEVICE_METHOD if on_gpu else timing.WALL_METHOD
    columns = table.OPERATOR_COLUMNS if rows.Row in kinds else table.SEPARABLE_COLUMNS
    return _Suite(jobs, columns, {"work": work, "clock": clock, "budget_seconds": budget}, tunes)


def _check_tunable(chosen: Sequence[rows.AnyRow], device: torch.device) -> None:
    if not chosen or not all(isinstance(row, rows.DeformableRow) for row in chosen):
        raise ValueError("--tune is for DCNv4 only: name D rows, or give --shape and --groups")
    if obstacle := gpu.obstacle(device):
        raise ValueError(f"--tune needs a GPU that the kernels run on, but {obstacle}")
    if obstacle := cache.write_obstacle():
        raise ValueError(f"--tune cannot write to {cache.folder()} ({obstacle}); set WIDEKERNEL_CACHE_DIR")


def _backends_for(row: rows.AnyRow, device: torch.device) -> tuple[str, ...]:
    if not isinstance(row, rows.Row):
        return ("custom", "torch")  # cuDNN has no such operator
    return ("auto", "custom", "torch") if row in rows.GROUPS["sweep"] else _usual_backends(device)


def _own_row(options: argparse.Namespace, dtype: str) -> rows.Row:
    axes = len(options.shape) - 2
    if axes not in (2, 3):
        raise ValueError(f"--shape takes N,C,H,W or N,C,T,H,W, got {len(options.shape)} numbers")
    if not options.kernel:
        raise ValueError("--shape needs --kernel")

    def per_axis(name: str, sizes: tuple[int, ...]) -> tuple[int, ...]:
        if len(sizes) not in (1, axes):
            raise ValueError(f"--{name} takes 1 or {axes} numbers, got {len(sizes)}")
        return sizes * (axes // len(sizes))

    kernel, stride = per_axis("kernel", options.kernel), per_axis("stride", options.stride or (1,))
    name = "{}-k{}-s{}".format(*("x".join(map(str, sizes)) for sizes in (options.shape, kernel, stride)))
    return rows.Row(name, options.shape, kernel, stride, (dtype,))


def _own_dcnv4_row(options: argparse.Namespace, dtype: str) -> rows.DeformableRow:
    if len(options.shape) != 4:
        raise ValueError(f"with --groups, --shape takes N,C,H,W, got {len(options.shape)} numbers")

    def pair(name: str, default: tuple[int, ...]) -> tuple[int, ...]:
        sizes = getattr(options, name) or default
        if len(sizes) > 2:
            raise ValueError(f"--{name} takes 1 or 2 numbers, got {len(sizes)}")
        return sizes * (2 // len(sizes))

    kernel, stride, dilation = pair("kernel", (3,)), pair("stride", (1,)), pair("dilation", (1,))
    padding = pair("padding", tuple(step * (taps - 1) // 2 for step, taps in zip(dilation, kernel, strict=True)))
    scale = 1.0 if options.offset_scale is None else options.offset_scale
    checked = checked_options(kernel, stride, padding, dilation, options.groups, scale, options.remove_center)
    batch, channels, height, width = options.shape
    name = f"{batch}x{channels}x{height}x{width}-g{options.groups}"
    row = rows.DeformableRow(name, (batch, height, width, channels), checked, dtypes=(dtype,))
    _ = row.geometry  # a shape that does not suit the options should fail before the work
    return row._replace(offset_range=options.offset_range or row.offset_range)


def _network_suite(options: argparse.Namespace, device: torch.device) -> _Suite:
    _reject(options, ("shape", "kernel", "stride"), "does not go with --models")
    if options.rows:
        raise ValueError(f"the row {options.rows[0]!r} does not go with --models")
    # Imported late, because timm takes seconds and operators do not need it.
    import timm

    from .benchmarks import networks

    on_gpu = device.type == "cuda"
    names = options.models or ["replknet_31b" if on_gpu else "replknet_nano"]
    for name in names:
        if not timm.is_model(name):
            raise ValueError(f"unknown model {name!r}")
    if not any(map(networks.default_frames, names)):
        _reject(options, ("frames",), "needs a video model")
    budget = options.budget or WALL_CLOCK_BUDGET

    jobs: list[tuple[str, Callable[[], Cell]]] = []
    for name, mode, dtype, layout in itertools.product(
        names,
        options.modes or ("training", "inference"),
        options.dtypes or ["bf16" if on_gpu else "fp32"],
        options.layouts or ["contiguous"],
    ):
        batch_size = options.batch_size or networks.default_batch_size(name, on_gpu)
        frames = (own_frames := networks.default_frames(name)) and (options.frames or own_frames)
        workload = networks.Workload(name, mode, batch_size, options.image_size or 224, dtype, layout, frames)
        arguments = (workload, options.backends or _usual_backends(device), device, budget)
        jobs.append((f"{workload.model} {workload.mode}", functools.partial(networks.measure_network, *arguments)))
    method = {"work": networks.METHOD, "clock": timing.WALL_METHOD, "budget_seconds": budget}
    return _Suite(jobs, table.NETWORK_COLUMNS, method)


def _interpolation_suite(options: argparse.Namespace, device: torch.device) -> _Suite:
    others = ("shape", "kernel", "stride", "dtypes", "layouts", "modes", "batch_size", "image_size", "frames")
    _reject(options, others, "does not go with --interpolation")
    if options.rows or options.models is not None:
        raise ValueError("rows and --models do not go with --interpolation")
    if options.frame_size and len(options.frame_size) != 2:
        raise ValueError("--frame-size takes a width and a height, such as 1280x720")
    from .benchmarks import interpolation  # late, as for networks

    budget = options.budget or WALL_CLOCK_BUDGET
    jobs = interpolation.jobs(options.interpolation, options.frame_size, options.backends or ("auto",), device, budget)
    method = {"work": interpolation.METHOD, "clock": timing.WALL_METHOD, "budget_seconds": budget}
    return _Suite(jobs, interpolation.COLUMNS, method)


def _usual_backends(device: torch.device) -> tuple[str, ...]:
    return ("custom", "cudnn", "torch") if device.type == "cuda" else ("custom", "torch")


def _reject(options: argparse.Namespace, names: Sequence[str], reason: str) -> None:
    for name in names:
        if getattr(options, name):
            raise ValueError(f"--{name.replace('_', '-')} {reason}")


def _device(name: str | None) -> torch.device:
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    match = re.fullmatch(r"cpu|cuda(?::(\d+))?", name)
    if not match:
        raise ValueError(f"--device takes cpu, cuda or cuda:N, got {name!r}")
    if name == "cpu":
        return torch.device("cpu")
    index = int(match[1] or 0)
    if index >= torch.cuda.device_count():
        raise ValueError(f"there is no device {name}")
    return torch.device("cuda", index)


@contextlib.contextmanager
def _pytorch_settings(device: torch.device, cudnn_benchmark: bool) -> Iterator[None]:
    cudnn = torch.backends.cudnn
    previous = cudnn.benchmark, cudnn.allow_tf32
    cudnn.benchmark, cudnn.allow_tf32 = cudnn_benchmark, False  # TF32 misses fp32's error bound
    try:
        with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
            yield
    finally:
        cudnn.benchmark, cudnn.allow_tf32 = previous


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a positive whole number, got {text!r}")
    return int(text)


def _sizes(text: str) -> tuple[int, ...]:
    return tuple(_count(part.strip()) for part in re.split("[,x]", text))


def _paddings(text: str) -> tuple[int, ...]:
    return tuple(0 if part.strip() == "0" else _count(part.strip()) for part in re.split("[,x]", text))


def _positive(text: str, unit: str = "seconds") -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a positive number of {unit}, got {text!r}")


def _parser() -> _Parser:
    parser = _Parser(
        prog="widekernel bench",
        description="Time operators or whole models on several backends, after checking that they agree.",
        epilog=EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--backends", nargs="+", choices=ops.BACKENDS, help="default: custom, torch, and cudnn on a GPU")
    add("--dtypes", nargs="+", choices=DTYPES, help="default: a row's own, else bf16 on a GPU and fp32 on a CPU")
    add("--layouts", nargs="+", choices=LAYOUTS, help="default: contiguous for models and CPU rows, else both")
    add("--device", help="cpu, cuda or cuda:N; default: a GPU if there is one")
    budgets = f"{GPU_OPERATOR_BUDGET:g} for operators on a GPU, else {WALL_CLOCK_BUDGET:g}"
    repeats = f"{timing.MIN_REPEATS} to {timing.MAX_REPEATS} runs"
    add("--budget", type=_positive, metavar="SECONDS", help=f"per measurement, within {repeats}; default: {budgets}")
    add("--cudnn-benchmark", action="store_true", help="let cuDNN search for algorithms, which can take minutes")
    add("--output", type=Path, metavar="FILE", help="also write the results as JSON")
    add("--commit", help="the commit to record, for a copy without its .git")

    add = parser.add_argument_group("operators").add_argument
    add("rows", nargs="*", metavar="ROW", help=f"rows or groups of them: {rows.describe_groups()}")
    add("--shape", type=_sizes, help="your own input, N,C,H,W or N,C,T,H,W")
    add("--kernel", type=_sizes, help="its kernel, such as 31 or 51x5; the padding is half of it")
    add("--stride", type=_sizes, help="its stride; default: 1")

    add = parser.add_argument_group("DCNv4").add_argument
    add("--groups", type=_count, help="makes --shape that of a DCNv4 call, with a default --kernel of 3")
    add("--padding", type=_paddings, help="default: half the dilated kernel")
    add("--dilation", type=_sizes, help="default: 1")
    add("--offset-scale", type=float, help="default: 1")
    add("--remove-center", action="store_true", help="leave out the kernel's middle point")
    pixels = functools.partial(_positive, unit="pixels")
    add("--offset-range", type=pixels, metavar="PIXELS", help="how large the random offsets get; default: 2")
    add("--tune", action="store_true", help="first search for the best launch settings, and keep them in the cache")

    add = parser.add_argument_group("whole models").add_argument
    add("--models", nargs="*", metavar="NAME", help="ours or timm's; default: replknet_31b, on a CPU replknet_nano")
    add("--modes", nargs="+", choices=("training", "inference"), help="default: both")
    add("--batch-size", type=_count, help="default: 64, on a CPU 8; of clips 4 to 16, on a CPU 2")
    add("--image-size", type=_count, help="default: 224")
    add("--frames", type=_count, help="of a video model's clips; default: its own")

    add = parser.add_argument_group("frame interpolation").add_argument
    add("--interpolation", nargs="?", const="sepconv_lite", metavar="MODEL", help="default: sepconv_lite, on auto")
    add("--frame-size", type=_sizes, metavar="WxH", help="default: 1920x1080 and 3840x2160, on a CPU 640x360")
    return parser
