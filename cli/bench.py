"""`widekernel bench`: times operators or whole models on several backends, side by side."""

import argparse
import contextlib
import functools
import math
import os
import re
import shlex
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from .. import ops
from ..errors import InputError
from ..ops.modes import cudnn_settings
from ..training.config.user_code import import_modules
from .arguments import Parser, positive_count
from .benchmarks import rows, setups, table, timing, tuning
from .benchmarks.cells import DTYPES, LAYOUTS, Cell
from .benchmarks.environment import describe_environment
from .benchmarks.record import write_record
from .benchmarks.suites import GPU_OPERATOR_BUDGET, TRAINING_BUDGET, WALL_CLOCK_BUDGET, Suite, choose_suite

EXAMPLES = """examples:
  widekernel bench                       RepLKNet's layers on a GPU, smaller ones on a CPU
  widekernel bench images 64x384x32x32-k31x31 --dtypes bf16 --layouts contiguous --output record.json
  widekernel bench sepconv dcnv4         forward and backward of these operators
  widekernel bench sweep                 ordinary shapes, against plain PyTorch
  widekernel bench signals general transposed channels-last
  widekernel bench --shape 8,96,56,56 --kernel 51x5
  widekernel bench --shape 8,96,28,28 --kernel 4 --stride 2 --transposed
  widekernel bench --shape 2,64,200,320 --groups 4 --tune    DCNv4, after a search for its launch settings
  widekernel bench --models              RepLKNet-31B, training step and inference
  widekernel bench --models replknet_31b convnext_base --setups graph stock-compiled --layouts channels_last
  widekernel bench --models x3d_m --modes inference --backends custom torch --cuda-graph
  widekernel bench --models monai_mednext_b_k5 --setups stock eager graph    MONAI's MedNeXt-B, kernel 5
  widekernel bench --models convnext_tiny --grow-kernels 31 29 27 13
  widekernel bench --host-time           one small layer, beside nn.Conv2d
  widekernel bench --interpolation       the frame interpolator alone, and the whole command

setups of a training step, which is forward and backward under autocast, without an optimizer:
  eager           ops.accelerate(model)
  graph           ops.accelerate(model, graph=True)
  ddp             graph, in DistributedDataParallel with one rank
  compiled        eager, with torch.compile on each block
  compiled-graph  graph, with torch.compile on each block
  stock           plain PyTorch: timm's or MONAI's model as shipped, or ours on the backend torch
  stock-graph     stock, with the whole step captured as a CUDA graph
  stock-compiled  stock-graph, with torch.compile on each block

Speed-ups are over the fastest layout and setup of plain PyTorch in the run.
The exit status is 1 if anything fails or disagrees."""


def main(argv: list[str]) -> int:
    parser = _parser()
    try:
        options = parser.parse_args(argv)
        try:
            import_modules(options.imports)
            device = _device(options.device)
            suite = choose_suite(options, device)
        except InputError as error:
            parser.error(str(error))
    except SystemExit as stop:
        return int(stop.code or 0)

    if options.output:  # records get shared, and should not name the folders of the machine that made them
        argv = [word.replace(str(options.output), options.output.name) for word in argv]
    header = {
        "command": shlex.join(["widekernel", "bench", *argv]),
        **describe_environment(device, options.commit),
        "empty_cache": options.empty_cache,
        "method": {**suite.method, "cudnn_benchmark": options.cudnn_benchmark, "tf32": False},
    }
    with (
        cudnn_settings(tf32=False, benchmark=options.cudnn_benchmark),  # TF32 misses fp32's error bound
        torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext(),
        _empty_cache() if options.empty_cache else contextlib.nullcontext(),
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
    printer, compared = table.Table(suite.columns, suite.label_width), not suite.compares_at_end
    threads = f"{header['threads']} CPU thread{'s' * (header['threads'] > 1)}"
    print(f"{header['device']}, {threads}, torch {header['versions']['torch']}, commit {header['commit'] or 'unknown'}")
    print(printer.header(compared), flush=True)
    for job in suite.jobs:
        earlier = len(cells)
        for cell in job():
            if cell not in cells:
                cells.append(cell)
            if output:
                write_record(output, header, cells)  # so that an interrupted run keeps what it has
        print(*printer.lines(cells[earlier:], compared), sep="\n", flush=True)
    if suite.compares_at_end:
        print("\nIn the better layout:", printer.header(compared=True), *printer.better_layouts(cells), sep="\n")
    print(table.summary(cells))
    return cells


@contextlib.contextmanager
def _empty_cache() -> Iterator[None]:
    variable = "WIDEKERNEL_CACHE_DIR"
    before = os.environ.get(variable)
    with tempfile.TemporaryDirectory() as folder:
        os.environ[variable] = folder
        try:
            yield
        finally:
            del os.environ[variable]
            if before is not None:
                os.environ[variable] = before


def _device(name: str | None) -> torch.device:
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    match = re.fullmatch(r"cpu|cuda(?::(\d+))?", name)
    if not match:
        raise InputError(f"--device takes cpu, cuda or cuda:N, got {name!r}")
    if name == "cpu":
        return torch.device("cpu")
    index = int(match[1] or 0)
    if index >= torch.cuda.device_count():
        raise InputError(f"there is no device {name}")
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
    add("--dtypes", nargs="+", choices=DTYPES, help="default: a row's own, else bf16; fp16 on a T4, and fp32 on a CPU")
    add("--layouts", nargs="+", choices=LAYOUTS, help="default: a row's own, else both")
    add("--device", help="cpu, cuda or cuda:N; default: a GPU if there is one")
    budgets = (
        f"{GPU_OPERATOR_BUDGET:g} for operators on a GPU, {TRAINING_BUDGET:g} with training, else {WALL_CLOCK_BUDGET:g}"
    )
    repeats = f"at least {timing.MIN_REPEATS} runs"
    add("--budget", type=_positive, metavar="SECONDS", help=f"per measurement, for {repeats}; default: {budgets}")
    add("--empty-cache", action="store_true", help="compile our kernels anew, in a temporary cache")
    add("--cudnn-benchmark", action="store_true", help="let cuDNN search for algorithms, which can take minutes")
    add("--output", type=Path, metavar="FILE", help="also write the results as JSON")
    add("--commit", help="the commit to record, for a copy without its .git")
    parser.add_import_argument()

    add = parser.add_argument_group("operators").add_argument
    add("rows", nargs="*", metavar="ROW", help=f"rows as the table names them, or groups: {', '.join(rows.GROUPS)}")
    add("--shape", type=_sizes, help="your own input: N,C,L, N,C,H,W or N,C,T,H,W")
    add("--kernel", type=_sizes, help="its kernel, such as 31 or 51x5; the padding is half of it")
    add("--stride", type=_sizes, help="its stride; default: 1")
    add("--dilation", type=_sizes, help="its dilation, which the padding follows; default: 1")
    add("--transposed", action="store_true", help="makes it a transposed convolution")

    add = parser.add_argument_group("DCNv4").add_argument
    add("--groups", type=positive_count, help="makes --shape that of a DCNv4 call, with a default --kernel of 3")
    add("--padding", type=_paddings, help="default: half the dilated kernel")
    add("--offset-scale", type=float, help="default: 1")
    add("--remove-center", action="store_true", help="leave out the kernel's middle point")
    pixels = functools.partial(_positive, unit="pixels")
    add("--offset-range", type=pixels, metavar="PIXELS", help="how large the random offsets get; default: 2")
    add("--tune", action="store_true", help="first search for the best launch settings, and keep them in the cache")

    add = parser.add_argument_group("whole models").add_argument
    known = "ours, timm's, a classifier's checkpoint, or monai_mednext_{s,b,m,l}_k{3,5,7}"
    add("--models", nargs="*", metavar="NAME", help=f"{known}; default: replknet_31b, on a CPU replknet_nano")
    add("--grow-kernels", nargs="+", type=positive_count, metavar="SIZE", help="one size, or one for each stage")
    add("--modes", nargs="+", choices=("training", "inference"), help="default: both; with --setups, training")
    usual = f"default: {' '.join(setups.GPU_DEFAULT)}; on a CPU {' '.join(setups.CPU_DEFAULT)}"
    add("--setups", nargs="+", choices=setups.SETUPS, metavar="SETUP", help=f"see below; {usual}")
    add("--batch-size", type=positive_count, help="default: 64, on a CPU 8; of clips 4 to 16, on a CPU 2; of volumes 2")
    add("--image-size", type=positive_count, help="default: 224, or a checkpoint's own; of volumes 128, on a CPU 32")
    add("--frames", type=positive_count, help="of a video model's clips; default: its own")
    add("--cuda-graph", action="store_true", help="in place of --setups: each backend with a CUDA graph")
    add("--compile", action="store_true", help="in place of --setups: each backend with torch.compile")
    add("--host-time", action="store_true", help="time one small DepthwiseConv2d beside nn.Conv2d")

    add = parser.add_argument_group("frame interpolation").add_argument
    add("--interpolation", nargs="?", const="sepconv_lite", metavar="MODEL", help="default: sepconv_lite, on auto")
    add("--frame-size", type=_sizes, metavar="WxH", help="default: 1920x1080 and 3840x2160, on a CPU 640x360")
    return parser
