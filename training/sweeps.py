"""Trains once for each combination of the values in a Hydra sweep, such as `optimizer.lr=1e-3,3e-3 seed=range(3)`."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from ..errors import InputError
from ..media.terminal import show
from .config.overrides import is_path_key, parse_path, split_overrides
from .engine.ranks import is_first_rank
from .engine.run_folder import make_dated_folder
from .sweep_table import Result, format_table, write_table
from .tasks.registry import find_task
from .train import configure_training, run_training

MAX_JOBS = 1000


def sweep(arguments: Sequence[str]) -> list[dict[str, Any]]:
    """Run the jobs in turn and return their metrics. Job N gets the folder `output_dir/N`."""
    overrides = split_overrides(arguments)
    choices = {key: values for key, value in overrides.items() if (values := _swept_values(key, value))}
    combinations = list(itertools.islice(itertools.product(*choices.values()), MAX_JOBS + 1))
    if len(combinations) > MAX_JOBS:
        raise InputError(f"the sweep over {', '.join(choices)} has more than {MAX_JOBS} jobs")
    jobs = [dict(zip(choices, values, strict=True)) for values in combinations]
    # A mistake in the last job's settings shows before the first one runs.
    configs = [configure_training(overrides | job) for job in jobs]
    named = parse_path("output_dir", overrides.get("output_dir", "null"))
    parent = Path(named) if named else make_dated_folder() if is_first_rank() else Path()
    table = parent / "sweep.csv"
    if is_first_rank() and table.exists() and not any(config.resume for config in configs):
        raise FileExistsError(f"output_dir {parent} already holds a sweep; choose another, or add resume=true")
    results = []
    try:
        for number, (job, config) in enumerate(zip(jobs, configs, strict=True)):
            config.output_dir = str(parent / str(number))
            results.append(Result(str(number), job, find_task(config.task).monitor, run_training(config)))
    finally:
        if results and is_first_rank():
            show(f"\n{format_table(results)}")
            write_table(table, results)
            show(f"wrote {table}")
    return [result.metrics for result in results]


def _swept_values(key: str, value: str) -> list[str]:
    """Empty unless the value is a sweep. A comma in a path is part of its name."""
    if is_path_key(key):
        return []
    try:
        override = OverridesParser.create().parse_override(f"{key}={value}")
        if not override.is_sweep_override():
            return []
        values = list(itertools.islice(override.sweep_string_iterator(), MAX_JOBS + 1))
    except (HydraException, ValueError) as error:
        raise InputError(f"cannot sweep over {key}={value}: {str(error).splitlines()[0]}") from error
    if not values:
        raise InputError(f"cannot sweep over {key}={value}: it has no values")
    return values
