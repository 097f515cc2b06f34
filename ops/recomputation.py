"""Carries a context from the forward of `torch.utils.checkpoint` to its recomputation.

A checkpoint restores autocast and the random state, but has no hook for the state of other libraries, and it
recomputes during backward: often on another thread, after the user's `with` block has ended. So we find the running
checkpoints on the call stack and wrap the function that each has stored for later.

Nothing else leads to them. `context_fn` is the caller's to pass, saved-tensor hooks show only the innermost checkpoint
and no reentrant one, and the node that starts a recomputation may have been made under another context inside it.
"""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

import torch
import torch.utils.checkpoint

from . import torch_internals

_CHECKPOINT_GLOBALS = vars(torch.utils.checkpoint)


class _InContext:
    def __init__(self, function: Callable, context: Callable[[str], AbstractContextManager], argument: str) -> None:
        self.function = function
        self.context = context
        self.argument = argument

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self.context(self.argument):
            return self.function(*args, **kwargs)


def _may_be_in_checkpoint() -> bool:
    """Spares ordinary calls the walk up the stack.

    A non-reentrant checkpoint sets saved-tensor hooks. A reentrant one is an `autograd.Function`, whose forward runs
    with forward-mode differentiation off, as otherwise only inference mode does.
    """
    if torch_internals.saved_tensors_hooks(True) is not None:
        return True
    return not torch_internals.is_forward_ad_enabled() and not torch.is_inference_mode_enabled()


def _stored_function(frame: FrameType) -> tuple[Any, str]:
    """The object and attribute in which a frame of `torch.utils.checkpoint` keeps the function to recompute, if any."""
    variables = frame.f_locals
    if frame.f_code.co_name == "forward":
        return variables.get("ctx"), "run_function"
    suspended = getattr(variables.get("gen"), "gi_frame", None)
    return suspended and suspended.f_locals.get("new_frame"), "recompute_fn"


def wrap_enclosing_checkpoints(context: Callable[[str], AbstractContextManager], argument: str) -> None:
    """Makes each checkpoint around the caller recompute within `context(argument)`, unless an earlier call did."""
    if not _may_be_in_checkpoint():
        return
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_globals is _CHECKPOINT_GLOBALS:
            owner, attribute = _stored_function(frame)
            function = getattr(owner, attribute, None)
            if isinstance(function, _InContext):
                return  # the same earlier call wrapped those further out
            if function is not None:
                setattr(owner, attribute, _InContext(function, context, argument))
        frame = frame.f_back
