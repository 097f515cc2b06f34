"""Runs the real CUDA sources on a CPU, under their real launch plans."""

from .build import EmulatorError
from .gpu import GPUS, EmulatedGpu

__all__ = ["GPUS", "EmulatedGpu", "EmulatorError"]
