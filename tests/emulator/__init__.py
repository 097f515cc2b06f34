"""Runs the real CUDA sources on a CPU, under their real launch plans."""

from .build import EmulatorError
from .gpu import CARDS, EmulatedGpu

__all__ = ["CARDS", "EmulatedGpu", "EmulatorError"]
