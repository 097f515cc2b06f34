"""The private names of PyTorch that we use, where it has no public one. Each is looked up on first use.

tests/ops/test_torch_internals.py names whichever a release of PyTorch has dropped.
"""

from operator import attrgetter
from typing import Any

import torch
from torch import nn

PATHS = {
    "DisableAutocast": "_C._DisableAutocast",
    "FunctionBase": "_C._FunctionBase",
    "CUDNN_TRANSPOSE": "_C._ConvBackend.CudnnTranspose",
    "addmm_activation": "_addmm_activation",
    "are_functorch_transforms_active": "_C._are_functorch_transforms_active",
    "backward_id": "_C._current_graph_task_id",
    "cudnn_enabled": "_C._get_cudnn_enabled",
    "dispatch_mode_count": "_C._len_torch_dispatch_stack",
    "dynamo_config": "_dynamo.config",
    "foreach_copy_": "_foreach_copy_",
    "foreach_lerp_": "_foreach_lerp_",
    "foreach_mul": "_foreach_mul",
    "has_storage": "_C._has_storage",
    "is_forward_ad_enabled": "_C._is_fwd_grad_enabled",
    "is_tracing": "_C._is_tracing",
    "is_view": "Tensor._is_view",
    "is_zero_tensor": "Tensor._is_zerotensor",
    "pytree": "utils._pytree",
    "saved_tensors_hooks": "_C._autograd._top_saved_tensors_default_hooks",
    "select_conv_backend": "_C._select_conv_backend",
}
# Only builds with CUDA have these.
CUDA_PATHS = {
    "clear_cublas_workspaces": "_C._cuda_clearCublasWorkspaces",
    "current_raw_stream": "_C._cuda_getCurrentRawStream",
    "end_allocating_to_pool": "_C._cuda_endAllocateToPool",
    "sleep_cycles": "cuda._sleep",
}


def __getattr__(name: str) -> Any:
    path = PATHS.get(name) or CUDA_PATHS.get(name)
    if path is None:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = found = attrgetter(path)(torch)
    return found


def is_in_forward_ad() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def is_exporting() -> bool:
    # In PyTorch 2.11, `torch.compiler.is_exporting()` is also true under `torch.compile`.
    return torch.compiler._is_exporting_flag


def run_while_tracing(function: Any) -> Any:
    """`torch.compiler.assume_constant_result`, without the seconds that it takes to import the compiler."""
    function._dynamo_marked_constant = True
    return function


def change_count(tensor: torch.Tensor) -> int:
    """How often `tensor` was changed in place."""
    return tensor._version


def has_hooks(layer: nn.Module) -> bool:
    """Whether a call of `layer` runs hooks of its own."""
    return bool(layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or layer._backward_pre_hooks)


def has_global_hooks() -> bool:
    return bool(nn.modules.module._has_any_global_hook())
