"""Which backend a call asks for, and a record of those that really ran."""

import logging
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from types import ModuleType
from typing import Any, NamedTuple

import torch

from ..errors import InputError, UnavailableError
from . import torch_internals
from .recomputation import wrap_enclosing_checkpoints
from .runtime.errors import KernelUnavailableError

BACKENDS = ("auto", "custom", "cudnn", "torch")
WITH_OUR_KERNELS = ("auto", "custom")
_NOT_IN_CUDNN = "cuDNN has no such operator"


class Decision(NamedTuple):
    backend: str  # "custom", "cudnn" or "torch"
    reason: str
    forced: bool = False  # whether it is `torch` only because something better cannot run


class _Choice(threading.local):
    def __init__(self) -> None:
        self.name = "auto"


class _Records:
    """The sets of the open `record_backends` blocks of all threads."""

    def __init__(self) -> None:
        self.sets: tuple[set[str], ...] = ()  # replaced, never changed, so that readers need no lock
        self.lock = threading.Lock()


_choice = _Choice()
_records = _Records()


def _checked(name: str) -> str:
    if name not in BACKENDS:
        raise InputError(f"backend must be 'auto', 'custom', 'cudnn' or 'torch', got {name!r}")
    return name


def requested(backend: str | None) -> str:
    """The backend that an operator's `backend` argument asks for."""
    if backend is not None:
        return _checked(backend)
    hold_for_recomputation()
    return _choice.name


def decide_without_cudnn(
    backend: str, kernels: Mapping[str, ModuleType], sizes: Any, dtype: torch.dtype, device: torch.device
) -> Decision:
    """Whether an operator's `kernels`, by device type, run. No timing decides, so all passes of a call agree."""
    if backend == "torch":
        return Decision("torch", "it was asked for")
    if backend == "cudnn":
        return Decision("torch", _NOT_IN_CUDNN, forced=True)
    module = kernels.get(device.type)
    reason = (
        module.unsupported_reason(sizes, dtype, device) if module else f"there are no kernels for {device.type} devices"
    )
    if reason and backend == "custom":
        raise KernelUnavailableError(f"backend 'custom' cannot run: {reason}")
    return Decision("torch", reason, forced=True) if reason else Decision("custom", "our kernels can run")


def take_definition(backend: str, circumstance: str, has_cudnn: bool = False) -> None:
    """Records that only PyTorch's operators run under `circumstance`, unless `backend` insists on something else."""
    if backend == "custom" or (backend == "cudnn" and has_cudnn):
        raise UnavailableError(f"backend {backend!r} cannot run under {circumstance}; use 'auto' or 'torch'")
    if not torch.compiler.is_compiling():
        note_run("torch")


class _Guard(ModuleType):
    """Compiled code checks a module's attribute before each run, which is the only Python of ours that it then runs."""

    def __init__(self, runs: str) -> None:
        super().__init__(f"{__name__}.{runs}_guard")
        self.runs = runs

    def __getattr__(self, compiled_under: str) -> bool:
        if compiled_under not in BACKENDS:
            raise AttributeError(compiled_under)
        if compiled_under == _choice.name:  # else this version of the code is checked, but does not run
            wrap_enclosing_checkpoints(use_backend, compiled_under)
            note_run(self.runs)
        return True


_torch_guard, _cudnn_guard = _Guard("torch"), _Guard("cudnn")


def note_definition(on_cudnn: bool = False) -> None:
    """Records that PyTorch's operators run. Compiled code records it too, with nothing of ours in its graph."""
    if not (torch.compiler.is_compiling() and getattr(_cudnn_guard if on_cudnn else _torch_guard, _choice.name)):
        note_run("cudnn" if on_cudnn else "torch")


def compiles_definition(backend: str, operator: str, cudnn_absence: str = _NOT_IN_CUDNN) -> bool:
    """Whether `torch.compile` is to trace an operator's definition, so that a comparison holds nothing of ours."""
    if backend in WITH_OUR_KERNELS or not torch.compiler.is_compiling() or torch_internals.is_exporting():
        return False
    if backend == "cudnn":
        _notify_while_tracing(f"{operator} runs on backend 'torch': {cudnn_absence}")
    note_definition()
    return True


@torch_internals.run_while_tracing
def _notify_while_tracing(message: str) -> None:
    notify_once(message)


def hold_for_recomputation() -> None:
    """Makes the checkpoints that are running their forward recompute under the present `use_backend`."""
    if not torch.compiler.is_compiling():
        wrap_enclosing_checkpoints(use_backend, _choice.name)


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Sets the backend of this thread's calls that name none. It also holds for their backward, wherever that runs."""
    _checked(name)
    # A block inside a checkpoint must not decide for the calls around it.
    hold_for_recomputation()
    previous = _choice.name
    _choice.name = name
    try:
        yield
    finally:
        _choice.name = previous


@contextmanager
def record_backends() -> Iterator[set[str]]:
    """Yields a set that collects "custom", "cudnn" and "torch" as they really run, on any thread."""
    ran: set[str] = set()
    with _records.lock:
        _records.sets += (ran,)
    try:
        yield ran
    finally:
        with _records.lock:
            _records.sets = tuple(other for other in _records.sets if other is not ran)


def note_run(name: str) -> None:
    for ran in _records.sets:
        ran.add(name)


@cache
def notify_once(message: str) -> None:
    logging.getLogger(__name__).warning(message)
