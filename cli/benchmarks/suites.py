"""Turns the options of `widekernel bench` into the work to measure, and refuses those that do not go together."""

import argparse
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ...ops.dcnv4.arguments import checked_options
from ...ops.runtime import cache, gpu
from . import deformable, operators, rows, separable, table, timing
from .cells import Cell

# Seconds of timed runs for one measurement.
GPU_OPERATOR_BUDGET, WALL_CLOCK_BUDGET = 0.05, 1.0

_DCNV4_OPTIONS = ("padding", "dilation", "offset_scale", "offset_range", "remove_center")


class Suite(NamedTuple):
    jobs: list[tuple[str, Callable[[], Cell]]]  # each with its label in the table
    columns: Sequence[table.Column]
    method: dict[str, Any]
    tunes: Sequence[tuple[rows.DeformableRow, str]] = ()  # with a dtype each


def choose_suite(options: argparse.Namespace, device: torch.device) -> Suite:
    if options.interpolation or options.models is not None:
        _reject(options, ("groups", "tune", *_DCNV4_OPTIONS), "is for operators only")
    if options.interpolation or options.models is None:
        _reject(options, ("cuda_graph", "compile"), "needs --models")
    if options.interpolation:
        return _interpolation_suite(options, device)
    _reject(options, ("frame_size",), "needs --interpolation")
    return _operator_suite(options, device) if options.models is None else _network_suite(options, device)


def _operator_suite(options: argparse.Namespace, device: torch.device) -> Suite:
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
    if all(isinstance(row, rows.DeformableRow) for row in chosen):
        _reject(options, ("layouts",), "does not go with DCNv4, whose tensors are always N,H,W,C")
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
    return Suite(jobs, columns, {"work": work, "clock": clock, "budget_seconds": budget}, tunes)


def _check_tunable(chosen: Sequence[rows.AnyRow], device: torch.device) -> None:
    if not chosen or not all(isinstance(row, rows.DeformableRow) for row in chosen):
        raise ValueError("--tune is for DCNv4 only: name D rows, or give --shape and --groups")
    if reason := gpu.unsupported_reason(device):
        raise ValueError(f"--tune needs a GPU that the kernels run on, but {reason}")
    if reason := cache.unwritable_reason():
        raise ValueError(f"--tune cannot write to {cache.folder()} ({reason}); set WIDEKERNEL_CACHE_DIR")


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

    kernel, stride = _per_axis("kernel", options.kernel, axes), _per_axis("stride", options.stride or (1,), axes)
    name = "{}-k{}-s{}".format(*("x".join(map(str, sizes)) for sizes in (options.shape, kernel, stride)))
    return rows.Row(name, options.shape, kernel, stride, (dtype,))


def _own_dcnv4_row(options: argparse.Namespace, dtype: str) -> rows.DeformableRow:
    if len(options.shape) != 4:
        raise ValueError(f"with --groups, --shape takes N,C,H,W, got {len(options.shape)} numbers")

    def pair(name: str, default: tuple[int, ...]) -> tuple[int, ...]:
        return _per_axis(name, getattr(options, name) or default, 2)

    kernel, stride, dilation = pair("kernel", (3,)), pair("stride", (1,)), pair("dilation", (1,))
    padding = pair("padding", tuple(step * (taps - 1) // 2 for step, taps in zip(dilation, kernel, strict=True)))
    scale = 1.0 if options.offset_scale is None else options.offset_scale
    checked = checked_options(kernel, stride, padding, dilation, options.groups, scale, options.remove_center)
    batch, channels, height, width = options.shape
    name = f"{batch}x{channels}x{height}x{width}-g{options.groups}"
    row = rows.DeformableRow(name, (batch, height, width, channels), checked, dtypes=(dtype,))
    _ = row.geometry  # a shape that does not suit the options should fail before the work
    return row._replace(offset_range=options.offset_range or row.offset_range)


def _per_axis(name: str, sizes: tuple[int, ...], axes: int) -> tuple[int, ...]:
    if len(sizes) not in (1, axes):
        raise ValueError(f"--{name} takes 1 or {axes} numbers, got {len(sizes)}")
    return sizes * (axes // len(sizes))


def _network_suite(options: argparse.Namespace, device: torch.device) -> Suite:
    _reject(options, ("shape", "kernel", "stride"), "does not go with --models")
    if options.rows:
        raise ValueError(f"the row {options.rows[0]!r} does not go with --models")
    # Imported late, because timm takes seconds and operators do not need it.
    import timm

    from . import networks

    on_gpu = device.type == "cuda"
    names = options.models or ["replknet_31b" if on_gpu else "replknet_nano"]
    for name in names:
        if not timm.is_model(name):
            raise ValueError(f"unknown model {name!r}")
    if not any(map(networks.default_frames, names)):
        _reject(options, ("frames",), "needs a video model")
    if not on_gpu:
        _reject(options, ("cuda_graph",), "needs a GPU")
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
        workload = workload._replace(cuda_graph=options.cuda_graph, compile=options.compile)
        arguments = (workload, options.backends or _usual_backends(device), device, budget)
        jobs.append((f"{workload.model} {workload.mode}", functools.partial(networks.measure_network, *arguments)))
    method = {"work": networks.METHOD, "clock": timing.WALL_METHOD, "budget_seconds": budget}
    return Suite(jobs, table.NETWORK_COLUMNS, method)


def _interpolation_suite(options: argparse.Namespace, device: torch.device) -> Suite:
    others = ("shape", "kernel", "stride", "dtypes", "layouts", "modes", "batch_size", "image_size", "frames")
    _reject(options, others, "does not go with --interpolation")
    if options.rows or options.models is not None:
        raise ValueError("rows and --models do not go with --interpolation")
    if options.frame_size and len(options.frame_size) != 2:
        raise ValueError("--frame-size takes a width and a height, such as 1280x720")
    from . import interpolation  # late, as for networks

    budget = options.budget or WALL_CLOCK_BUDGET
    jobs = interpolation.jobs(options.interpolation, options.frame_size, options.backends or ("auto",), device, budget)
    method = {"work": interpolation.METHOD, "clock": timing.WALL_METHOD, "budget_seconds": budget}
    return Suite(jobs, interpolation.COLUMNS, method)


def _usual_backends(device: torch.device) -> tuple[str, ...]:
    return ("custom", "cudnn", "torch") if device.type == "cuda" else ("custom", "torch")


def _reject(options: argparse.Namespace, names: Sequence[str], reason: str) -> None:
    for name in names:
        if getattr(options, name):
            raise ValueError(f"--{name.replace('_', '-')} {reason}")
