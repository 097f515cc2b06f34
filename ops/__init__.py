"""Operators. Importing them compiles nothing and does not start CUDA."""

from . import compat
from .accelerate import accelerate
from .backends import BACKENDS, record_backends, use_backend
from .dcnv4.functional import dcnv4
from .dcnv4.module import DCNv4, DeformableConv2d
from .depthwise.functional import (
    depthwise_conv1d,
    depthwise_conv2d,
    depthwise_conv3d,
    depthwise_conv_transpose1d,
    depthwise_conv_transpose2d,
    depthwise_conv_transpose3d,
)
from .depthwise.module import (
    DepthwiseConv1d,
    DepthwiseConv2d,
    DepthwiseConv3d,
    DepthwiseConvTranspose1d,
    DepthwiseConvTranspose2d,
    DepthwiseConvTranspose3d,
)
from .norm.functional import (
    Branch,
    batch_norm,
    depthwise_branches,
    global_response_norm,
    group_norm,
    layer_norm,
    squeeze_excite,
)
from .norm.module import BatchNorm2d, BatchNorm3d, GroupNorm, LayerNorm, SyncBatchNorm
from .runtime.errors import KernelError
from .sepconv.functional import sepconv

__all__ = [
    "BACKENDS",
    "BatchNorm2d",
    "BatchNorm3d",
    "Branch",
    "DCNv4",
    "DeformableConv2d",
    "DepthwiseConv1d",
    "DepthwiseConv2d",
    "DepthwiseConv3d",
    "DepthwiseConvTranspose1d",
    "DepthwiseConvTranspose2d",
    "DepthwiseConvTranspose3d",
    "GroupNorm",
    "KernelError",
    "LayerNorm",
    "SyncBatchNorm",
    "accelerate",
    "batch_norm",
    "compat",
    "dcnv4",
    "depthwise_branches",
    "depthwise_conv1d",
    "depthwise_conv2d",
    "depthwise_conv3d",
    "depthwise_conv_transpose1d",
    "depthwise_conv_transpose2d",
    "depthwise_conv_transpose3d",
    "global_response_norm",
    "group_norm",
    "layer_norm",
    "record_backends",
    "sepconv",
    "squeeze_excite",
    "use_backend",
]
