"""`widekernel bench`: times operators or whole models on several backends, side by side."""

import argparse
import contextlib
import functools
import math
import re
import shlex
from pathlib import Path
from typing import Any

import torch

from .. import ops
from ..ops.modes import cudnn_settings
from .arguments import Parser, positive_count
from .benchmarks import rows, table, timing, tuning
from .benchmarks.cells import DTYPES, LAYOUTS, Cell
from .benchmarks.environment import describe_environment
from .benchmarks.record import write_record
from .benchmarks.suites import GPU_OPERATOR_BUDGET, WALL_CLOCK_BUDGET, Suite, choose_suite

EXAMPLES = """examples:
  widekernel bench                       the A rows on a GPU, the CPU rows without one
  widekernel bench A1 B --dtypes bf16 --layouts contiguous --output record.json
  widekernel bench S                     separable convolution, forward and backward
  widekernel bench D                     DCNv4, forward and backward
  widekernel bench sweep                 ordinary shapes, against plain PyTorch
  widekernel bench --shape 8,96,56,56 --kernel 51x5
  widekernel bench --shape 2,64,200,320 --groups 4 --tune    DCNv4, after a search for its launch settings
  widekernel bench --models              RepLKNet-31B, training step and inference
  widekernel bench --models replknet_31b convnext_base --layouts channels_last --cuda-graph
  widekernel bench --models x3d_m replknet3d_31b --modes training --backends custom torch
  widekernel bench --interpolation       the frame interpolator alone, and the whole command

Targets in ms are for an H100 or H200; the others are speed-ups over `torch`.
The exit status is 1 if anything fails or disagrees. A missed target leaves it 0."""


def main(argv: list[str]) -> int:
    parser = _parser()
    try:
        options = parser.parse_args(argv)
        try:
            device = _device(options.device)
            suite = choose_suite(options, device)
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
    with (
        cudnn_settings(tf32=False, benchmark=options.cudnn_benchmark),  # TF32 misses fp32's error bound
        torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext(),
    ):
        tuned_well = [tuning.tune_and_report(row, dtype, device) for row, dtype in suite.tunes]
        cells = _run(suite, header, options.output)
    return int(
        not all(tuned_well) or any(measured.failure for cell in cells for measured in cell.measurements.values())
    )


def _run(suite: Suite, header: dict[str, Any], output: Path | None) -> list[Cell]:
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


def _sizes(text: str) -> tuple[int, ...]:
    return tuple(positive_count(part.strip()) for part in re.split("[,x]", text))


def _paddings(text: str) -> tuple[int, ...]:
    return tuple(0 if part.strip() == "0" else positive_count(part.strip()) for part in re.split("[,x]", text))


def _positive(text: str, unit: str = "seconds") -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a positive number of {unit}, got {text!r}")


def _parser() -> Parser:
    description = "Time operators or whole models on several backends, after checking that they agree."
    parser = Parser("bench", description, EXAMPLES)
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
    add("--groups", type=positive_count, help="makes --shape that of a DCNv4 call, with a default --kernel of 3")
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
    add("--batch-size", type=positive_count, help="default: 64, on a CPU 8; of clips 4 to 16, on a CPU 2")
    add("--image-size", type=positive_count, help="default: 224")
    add("--frames", type=positive_count, help="of a video model's clips; default: its own")
    add("--cuda-graph", action="store_true", help="replay each step as one CUDA graph, as train.py does")
    add("--compile", action="store_true", help="with torch.compile, which takes minutes")

    add = parser.add_argument_group("frame interpolation").add_argument
    add("--interpolation", nargs="?", const="sepconv_lite", metavar="MODEL", help="default: sepconv_lite, on auto")
    add("--frame-size", type=_sizes, metavar="WxH", help="default: 1920x1080 and 3840x2160, on a CPU 640x360")
    return parser
