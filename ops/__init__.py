"""Operators. Importing them compiles nothing and does not start CUDA."""

from . import compat
from .accelerate import accelerate
from .backends import BACKENDS, record_backends, use_backend
from .dcnv4.functional import dcnv4
from .dcnv4.module import DCNv4, DeformableConv2d
from .depthwise.functional import depthwise_conv2d, depthwise_conv3d
from .depthwise.module import DepthwiseConv2d, DepthwiseConv3d
from .runtime.errors import KernelError
from .sepconv.functional import sepconv

__all__ = [
    "BACKENDS",
    "DCNv4",
    "DeformableConv2d",
    "DepthwiseConv2d",
    "DepthwiseConv3d",
    "KernelError",
    "accelerate",
    "compat",
    "dcnv4",
    "depthwise_conv2d",
    "depthwise_conv3d",
    "record_backends",
    "sepconv",
    "use_backend",
]
