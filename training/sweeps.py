"""Trains once for each combination of the values in a Hydra sweep, such as `optimizer.lr=1e-3,3e-3 seed=range(3)`.

The jobs run here in turn, unless a launcher or a sweeper plugin takes them.
"""

import itertools
import json
import logging
import multiprocessing
import signal
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig

from ..errors import InputError
from ..media.files.publishing import atomic_write
from ..media.terminal import show
from .config.arguments import SEARCH_PATH, escaped, is_path_key, is_sweep_key, join_overrides, quoted, split_overrides
from .config.overrides import compose_with_hydra, hydra_on_our_configs
from .engine.ranks import is_first_rank
from .engine.run_folder import RunFolder, make_dated_folder
from .engine.stopping import Stopped
from .sweep_table import Result, format_table, write_table
from .tasks.registry import find_task
from .train import configure_training, run_training

MAX_JOBS = 1000
_RESULT_FILE = "job.json"  # a plugin may run a job anywhere, and gives nothing back
_WITHOUT_HYDRAS_FILES = ["hydra.output_subdir=null", "hydra/job_logging=none"]


def asks_for_sweep(arguments: Sequence[str]) -> bool:
    """Whether `hydra.mode` does, in place of --multirun."""
    overrides = split_overrides(arguments)
    if SEARCH_PATH not in overrides and not any(map(is_sweep_key, overrides)):
        return False
    if compose_with_hydra("train", overrides).hydra.mode == RunMode.MULTIRUN:
        return True
    if key := next(filter(is_sweep_key, overrides), None):
        raise InputError(f"{key} has no effect without --multirun")
    return False


def sweep(arguments: Sequence[str]) -> list[dict[str, Any]]:
    """Run the jobs and return their metrics. Job N gets the folder `output_dir/N`."""
    overrides = split_overrides(arguments)
    choices = {key: values for key, value in overrides.items() if (values := _swept_values(key, value))}
    settings = compose_with_hydra("train", overrides | {key: values[0] for key, values in choices.items()}).hydra
    is_basic = [".core_plugins." in plugin._target_ for plugin in (settings.launcher, settings.sweeper)]
    # Another sweeper chooses among the values by itself.
    combinations = list(itertools.islice(itertools.product(*choices.values()), MAX_JOBS + 1 if is_basic[1] else 1))
    if len(combinations) > MAX_JOBS:
        raise InputError(f"the sweep over {', '.join(choices)} has more than {MAX_JOBS} jobs")
    if is_basic[1] and (key := next((key for key in choices if "interval(" in overrides[key]), None)):
        raise InputError(f"cannot sweep over {key}={overrides[key]} without a sweeper plugin, such as Optuna's")
    jobs = [dict(zip(choices, values, strict=True)) for values in combinations]
    # A mistake in the last job's settings shows before the first one runs.
    configs = [configure_training(overrides | job) for job in jobs]
    parent = _claim_folder(configs[0].output_dir, any(config.resume for config in configs))
    results: list[Result] = []
    try:
        if all(is_basic) and not settings.sweeper.params and not settings.callbacks and not settings.job.env_set:
            results.extend(_run_job(overrides, job, parent, number) for number, job in enumerate(jobs))
        else:
            _hand_to_plugins(overrides, list(choices), parent, results)
    finally:
        if results and is_first_rank():
            show(f"\n{format_table(results)}")
            write_table(parent / "sweep.csv", results)
            show(f"wrote {parent / 'sweep.csv'}")
    return [result.metrics for result in results]


def _claim_folder(output_dir: str | None, resume: bool) -> Path:
    """Only the first rank's choice counts, since it tells the others each job's folder."""
    if not is_first_rank():
        return Path(output_dir or "outputs")
    parent = Path(output_dir) if output_dir else make_dated_folder()
    if not resume and ((parent / "sweep.csv").exists() or RunFolder(parent / "0").config.exists()):
        raise FileExistsError(f"output_dir {parent} already holds a sweep; choose another, or add resume=true")
    return parent


def _run_job(overrides: dict[str, str], job: dict[str, str], parent: Path, number: int) -> Result:
    config = configure_training(overrides | job | {"output_dir": str(parent / str(number))})
    return Result(str(number), job, config.monitor or find_task(config.task).monitor, run_training(config))


def _hand_to_plugins(overrides: dict[str, str], swept: list[str], parent: Path, results: list[Result]) -> None:
    """Adds the finished jobs to `results`, also if one has failed."""
    fixed = {key: value for key, value in overrides.items() if key not in swept}
    job = partial(_run_plugins_job, fixed, parent, multiprocessing.get_start_method())
    with tempfile.TemporaryDirectory() as unused, hydra_on_our_configs(), _apart_from_hydras_log():
        folder = quoted(escaped(str(parent) if is_first_rank() else unused))
        arguments = [*join_overrides(overrides), f"hydra.sweep.dir={folder}", "hydra.sweep.subdir=${hydra.job.num}"]
        application: Any = GlobalHydra.instance().hydra
        try:
            application.multirun("train", job, [*arguments, *_WITHOUT_HYDRAS_FILES], with_log_configuration=False)
        except Stopped as stop:
            raise stop.as_builtin() from None
        except HydraException as error:
            raise InputError(f"the sweep failed: {' '.join(str(error).split())}") from error
        finally:
            finished = [Result(**json.loads(file.read_bytes())) for file in parent.glob(f"*/{_RESULT_FILE}")]
            results.extend(sorted(finished, key=lambda result: int(result.job)))


@contextmanager
def _apart_from_hydras_log() -> Iterator[None]:
    """A launcher gives the root logger a handler for good, which would repeat each of a job's messages."""
    root, ours = logging.getLogger(), logging.getLogger("widekernel")
    before = list(root.handlers), root.level, ours.propagate
    ours.propagate = False
    try:
        yield
    finally:
        root.handlers, level, ours.propagate = before
        root.setLevel(level)


def _run_plugins_job(fixed: dict[str, str], parent: Path, start_method: str, composed: DictConfig) -> float:
    """Returns the score that a sweeper optimises. The config is composed anew, with the paths that Hydra lacks."""
    multiprocessing.set_start_method(start_method, force=True)  # loader workers cannot start with joblib's
    settings = HydraConfig.get()
    job = {key: value for key, value in split_overrides(settings.overrides.task).items() if key not in fixed}
    try:
        result = _run_job(
            fixed, {key: value for key, value in job.items() if not is_path_key(key)}, parent, settings.job.num
        )
    except InterruptedError as error:  # after any `Exception`, Hydra starts the next job
        raise Stopped(signal.SIGTERM, str(error).partition("; ")[2]) from None
    if is_first_rank():
        with atomic_write(parent / result.job / _RESULT_FILE) as file:
            file.write(json.dumps(result._asdict(), indent=2).encode())
    return result.metrics[result.monitor]


def _swept_values(key: str, value: str) -> list[str]:
    """Empty unless the value is a sweep. Of an interval, its start. A comma in a path is part of its name."""
    if is_path_key(key) or key.startswith("~"):
        return []
    try:
        override = OverridesParser.create().parse_override(f"{key}={value}")
        if not override.is_sweep_override():
            return []
        if override.is_interval_sweep():
            interval: Any = override.value()
            return [str(interval.start)]
        values = list(itertools.islice(override.sweep_string_iterator(), MAX_JOBS + 1))
    except (HydraException, ValueError) as error:
        raise InputError(f"cannot sweep over {key}={value}: {str(error).splitlines()[0]}") from error
    if not values:
        raise InputError(f"cannot sweep over {key}={value}: it has no values")
    return values
