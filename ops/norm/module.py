"""PyTorch's norm layers on our kernels. They add no state, so either can take the other's place.

Whenever the kernels cannot run or would not be faster, a layer runs the code of the class that it extends.
"""

from typing import Any

import torch
from torch import Tensor, fx, nn

from ... import moves
from .. import backends, modes
from ..runtime import capture
from ..subclassing import Mixin
from . import fusion, per_sample

# With fewer values, ours save the GPU too little to make up for the longer time that the host needs to launch them.
FEWEST_VALUES = 3 * 2**23


def is_worth_fusing(x: Any) -> bool:
    """Under `auto`, host time counts unless a compiler or a CUDA graph takes it away."""
    if not (isinstance(x, Tensor) and fusion.is_on_gpu(x)):
        return False
    is_worth = torch.compiler.is_compiling() or x.numel() >= FEWEST_VALUES or backends.requested(None) == "custom"
    return (is_worth or capture.is_under_way()) and fusion.uses_kernels(x)


class FusedLayer(Mixin):
    def attempt(self, input: Tensor) -> Tensor | None:
        """The result of the kernels, or `None` if they cannot give it."""
        raise NotImplementedError

    def forward(self, input: Tensor) -> Tensor:
        output = self.attempt(input) if is_worth_fusing(input) else None
        return super().forward(input) if output is None else output  # type: ignore[misc]


class FusedBatchNorm(FusedLayer):
    def attempt(self: Any, input: Tensor) -> Tensor | None:
        self._check_input_dim(input)
        return fusion.attempt_batch_norm(self, input, "none")


class FusedLayerNorm(FusedLayer):
    def attempt(self, input: Tensor) -> Tensor | None:
        return fusion.attempt_layer_norm(self, input, modes.float32_under_autocast(input))


class FusedGroupNorm(FusedLayer):
    def attempt(self: Any, input: Tensor, activation: str = "none") -> Tensor | None:
        # PyTorch's layer refuses the last case, and on a GPU gives a contiguous result.
        if self.__dict__.get("_fast_norm") or input.dim() < 2 or input.numel() == self.num_groups:
            return None
        options = per_sample.Options(self.num_groups, self.eps, activation, modes.float32_under_autocast(input), False)
        return per_sample.GROUP_NORM.attempt((input.contiguous(), self.weight, self.bias), options)


class FusedSequential(Mixin):
    """Fuses each BatchNorm with the activation that follows it."""

    def forward(self: Any, input: Any) -> Any:
        layers, index = list(self), 0
        while index < len(layers):
            if is_norm_before_activation(layers, index) and is_worth_fusing(input):
                input, index = fusion.norm_act(layers[index], input, layers[index + 1]), index + 2
            else:
                input, index = layers[index](input), index + 1
        return input


def is_norm_before_activation(layers: list[Any], index: int) -> bool:
    if type(layers[index]) not in fusion.BATCH_NORM_AXES or index + 1 == len(layers):
        return False
    return type(layers[index + 1]) in fusion.ACTIVATIONS


class _Leaf(Mixin):
    """`torch.fx` keeps the layers of `torch.nn` whole, and could not trace their code."""

    def forward(self: Any, input: Any) -> Any:
        if isinstance(input, fx.Proxy) and (path := input.tracer.path_of_module(self)):  # type: ignore[attr-defined]
            return input.tracer.create_proxy("call_module", path, (input,), {})
        return super().forward(input)  # type: ignore[misc]


class BatchNorm2d(_Leaf, FusedBatchNorm, nn.BatchNorm2d):
    """`nn.BatchNorm2d`, on the backend that `use_backend` names."""


class BatchNorm3d(_Leaf, FusedBatchNorm, nn.BatchNorm3d):
    """`nn.BatchNorm3d`, on the backend that `use_backend` names."""


class SyncBatchNorm(_Leaf, FusedBatchNorm, nn.SyncBatchNorm):
    """`nn.SyncBatchNorm`, on the backend that `use_backend` names."""


class LayerNorm(_Leaf, FusedLayerNorm, nn.LayerNorm):
    """`nn.LayerNorm`, on the backend that `use_backend` names."""


class GroupNorm(_Leaf, FusedGroupNorm, nn.GroupNorm):
    """`nn.GroupNorm`, on the backend that `use_backend` names."""


IN_PLACE_OF: dict[type, type] = {
    ours.__bases__[-1]: ours for ours in (BatchNorm2d, BatchNorm3d, SyncBatchNorm, LayerNorm, GroupNorm)
}

fusion.BATCH_NORM_AXES |= {BatchNorm2d: 4, BatchNorm3d: 5, SyncBatchNorm: None}
fusion.LAYER_NORMS.add(LayerNorm)

__getattr__ = moves.attributes_of(__name__)
