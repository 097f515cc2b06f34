"""Runs a job on one device or on many: as a rank that torchrun or SLURM started, or by starting the ranks itself."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from lightning import Trainer
from lightning.fabric.plugins.environments.lightning import find_free_network_port
from lightning.pytorch.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException

from ...errors import InputError, UnavailableError
from ..config.schema import JobConfig, TrainerConfig
from ..errors import is_user_error, wants_traceback
from .stopping import Stopped, StopRequest

Config = TypeVar("Config", bound=JobConfig)
Result = TypeVar("Result")


def uses_cuda(config: TrainerConfig) -> bool:
    return config.accelerator in ("auto", "gpu", "cuda") and torch.cuda.is_available()


def cluster_environment() -> ClusterEnvironment:
    if "LOCAL_WORLD_SIZE" in os.environ:
        return TorchElasticEnvironment()
    # Only srun sets this one. Lightning reads SLURM_NTASKS, which is also set for a lone process.
    if int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        return SLURMEnvironment(auto_requeue=False)
    return LightningEnvironment()


def is_first_rank() -> bool:
    return cluster_environment().global_rank() == 0


def run_on_ranks(job: Callable[[Config], Result], config: Config) -> Result:
    """Settle `trainer.devices` and `trainer.num_nodes`, run the job on every rank, and return what it returns.

    Lightning's launcher would repeat the whole script in each rank, with its sweep and its choice of a folder.
    """
    try:
        return _run(job, config)
    except Stopped as stop:
        raise stop.as_builtin() from None


def _run(job: Callable[[Config], Result], config: Config) -> Result:
    settings, environment = config.trainer, cluster_environment()
    if not isinstance(environment, LightningEnvironment):
        _adopt_layout(settings, environment.world_size())
        return job(config)
    if settings.num_nodes > 1:
        raise InputError(f"trainer.num_nodes={settings.num_nodes} needs torchrun or SLURM's srun to start the ranks")
    gpus = torch.cuda.device_count() if uses_cuda(settings) else 0
    if settings.devices == -1:
        settings.devices = max(gpus, 1)
    if 0 < gpus < settings.devices:
        raise InputError(f"trainer.devices={settings.devices}, but this machine has {gpus} GPU{'s' * (gpus > 1)}")
    return job(config) if settings.devices == 1 else _start_ranks(job, config)


def gather(trainer: Trainer, value: Result) -> list[Result]:
    """Each rank's value, on every rank."""
    values = [value] * trainer.world_size
    if trainer.world_size > 1:
        torch.distributed.all_gather_object(values, value)
    return values


def on_first_rank(trainer: Trainer, action: Callable[[], Result]) -> Result:
    """Once all ranks are here, let the first one act. All of them get its result, or its error."""
    trainer.strategy.setup_environment()
    trainer.strategy.barrier()
    outcome: Any = None
    if trainer.is_global_zero:
        try:
            outcome = action()
        except Exception as error:
            if not is_user_error(error):
                raise
            outcome = error
    outcome = trainer.strategy.broadcast(outcome)
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def _adopt_layout(settings: TrainerConfig, ranks: int) -> None:
    devices = int(os.environ.get("LOCAL_WORLD_SIZE") or ranks // int(os.environ["SLURM_STEP_NUM_NODES"]))
    for key, started in (("devices", devices), ("num_nodes", ranks // devices)):
        if (given := getattr(settings, key)) not in (-1, 1, started):
            raise InputError(f"trainer.{key}={given}, but the launcher started {ranks} ranks, {devices} on each node")
        setattr(settings, key, started)


def _start_ranks(job: Callable[[Config], Result], config: Config) -> Result:
    # A fork server imports PyTorch once for all ranks and jobs. But an import may start CUDA, which breaks forks.
    method = "forkserver" if sys.platform == "linux" and not torch.cuda.is_available() else "spawn"
    context = multiprocessing.get_context(method)
    if method == "forkserver":
        context.set_forkserver_preload([job.__module__])
    outcomes, count = context.SimpleQueue(), config.trainer.devices
    # What torchrun sets.
    variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_network_port()), "GROUP_RANK": "0"}
    variables |= {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
    all_ended, held_open = context.Pipe(duplex=False)
    arguments = (job, config, os.environ | variables, multiprocessing.get_start_method(), outcomes, held_open)
    ranks = torch.multiprocessing.start_processes(_run_rank, arguments, count, join=False, start_method=method)
    held_open.close()

    def terminate() -> None:
        for process in ranks.processes:
            process.terminate()

    failure = None
    try:
        with StopRequest(deferred=True, forward=terminate).listening() as request:
            try:
                while not ranks.join(grace_period=2):  # stops the others once one has failed
                    pass
            except (ProcessExitedException, ProcessRaisedException) as error:
                failure = error
            if request.number:  # a fork server dies of its group's signal, which `join` takes for the ranks' end
                all_ended.poll(None)
    finally:
        for process in ranks.processes:
            process.kill()
    outcome = None if outcomes.empty() else outcomes.get()  # the earliest error is the cause of the others
    if request.number and (outcome is None or isinstance(outcome, Stopped)):
        raise Stopped(request.number, outcome.advice if outcome else "")
    if isinstance(failure, ProcessExitedException) and (failure.signal_name or outcome is None):
        end = failure.signal_name or f"exit status {failure.exit_code}"
        raise UnavailableError(f"rank {failure.error_index} died ({end}), so the others were stopped") from failure
    if isinstance(outcome, BaseException):
        raise outcome
    if failure or outcome is None:
        raise failure or InterruptedError("the ranks were interrupted")
    return outcome


def _exit_with_parent() -> None:
    """A rank that outlived a killed run would write over the checkpoints of its resumption."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _run_rank(
    rank: int,
    job: Callable[[Config], Any],
    config: Config,
    variables: dict[str, str],
    start_method: str,
    outcomes: Any,
    held_open: Any,
) -> None:
    """`held_open` is a pipe's end, whose closing tells the parent that the ranks have gone."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent counts the presses, and passes on a SIGTERM
    os.environ |= variables | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    multiprocessing.set_start_method(start_method, force=True)  # or each loader worker would import PyTorch anew
    try:
        result = job(config)
    except Stopped as stop:
        outcomes.put(stop)
        return
    except Exception as error:
        if wants_traceback() or not is_user_error(error):
            raise
        outcomes.put(error)
        sys.exit(1)
    if rank == 0:
        outcomes.put(result)
