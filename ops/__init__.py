"""Operators. Importing them compiles nothing and does not start CUDA."""

from .accelerate import accelerate
from .backends import BACKENDS, record_backends, use_backend
from .depthwise.functional import depthwise_conv2d
from .depthwise.module import DepthwiseConv2d

__all__ = ["BACKENDS", "DepthwiseConv2d", "accelerate", "depthwise_conv2d", "record_backends", "use_backend"]
