"""`widekernel bench --tune`: times the launch settings of DCNv4 for one shape, and keeps the best in the cache."""

import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import torch

from ...ops.dcnv4 import cuda, eager, plans, tilings, tuned
from ...ops.runtime import nvrtc
from ...ops.runtime.errors import KernelError
from ...ops.runtime.gpu import gpu_for
from ...ops.runtime.plan import Gpu
from . import timing
from .cells import DTYPES, Measurement
from .deformable import Problem
from .rows import DeformableRow

Clock = Callable[[Callable[[], object]], float]  # the milliseconds that a function takes

_BUDGET_SECONDS = 0.002  # for each candidate


def tune_and_report(row: DeformableRow, dtype: str, device: torch.device) -> bool:
    """Whether all went well."""
    print(f"Tuning {row.name} in {dtype}", flush=True)
    faults: list[str] = []
    try:
        if reason := cuda.unsupported_reason(row.geometry, DTYPES[dtype], device):
            raise KernelError(reason)
        problem, gpu = Problem(row, dtype, device), gpu_for(device)
        _compile_ahead(problem, gpu)
        for line in tune(problem, gpu, lambda work: timing.device_time(work, _BUDGET_SECONDS).milliseconds, faults):
            print(f"  {line}", flush=True)
    except (KernelError, torch.OutOfMemoryError) as error:
        faults.append(str(error))
    for fault in faults:
        print(f"  FAILED: {fault}")
    return not faults


def _compile_ahead(problem: Problem, gpu: Gpu) -> None:
    """On all cores, as compiling takes longer than the search."""
    tasks = _tasks(problem)
    variants = {
        plans.launch(task, tiling).variant for task in tasks for tiling in tilings.candidates(task, gpu.properties)
    }
    with ThreadPoolExecutor() as pool:
        list(pool.map(functools.partial(nvrtc.compile_cubin, architecture=gpu.properties.architecture), variants))


def tune(problem: Problem, gpu: Gpu, clock: Clock, faults: list[str]) -> Iterator[str]:
    """Gives a line of text for each pass. Candidates with a wrong result are passed over, and added to `faults`."""
    for task in _tasks(problem):
        times: dict[plans.Tiling | None, float] = {}
        for tiling in tilings.candidates(task, gpu.properties):
            work = functools.partial(cuda.bind(task, tiling, gpu), *_operands(problem, task.name))
            work().fill_(torch.nan)  # the next result gets this memory, which may hold an earlier right answer
            checked = Measurement()
            problem.check_part(task.name, work(), checked)
            if checked.failure:
                faults.append(f"{_describe(task, tiling)} {checked.failure}")
            else:
                times[tiling] = clock(work)
        if not times:
            continue
        best = min(times, key=times.__getitem__)
        tuned.keep(task, gpu.properties, best)
        eager.unbind()
        usual = times.get(tilings.choose(task, gpu.properties))
        untuned = f", untuned {usual:.3g} ms" if usual else ""
        yield f"{task.name}: best of {len(times)}, {times[best]:.3g} ms{untuned}: {_describe(task, best)}"


def _tasks(problem: Problem) -> list[plans.Task]:
    return [plans.Task(name, problem.geometry, DTYPES[problem.dtype]) for name in plans.PASSES]


def _operands(problem: Problem, name: str) -> tuple[torch.Tensor, ...]:
    value, offset_mask, gradient = problem.value, problem.offset_mask, problem.output_gradient
    return {
        "forward": (value, offset_mask),
        "offset_gradient": (gradient, value, offset_mask),
        "value_gradient": (gradient, offset_mask),
    }[name]


def _describe(task: plans.Task, tiling: plans.Tiling | None) -> str:
    if tiling is None:
        return "the direct kernel"
    return f"{tiling.height}x{tiling.width} pixels, {tiling.units * task.unit} channels, reach {tiling.reach}"
