import contextlib
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from emulator import EmulatedGpu, EmulatorError, build
from widekernel.ops.runtime import nvrtc
from widekernel.ops.runtime.errors import KernelError
from widekernel.ops.runtime.gpu import gpu_for
from widekernel.ops.runtime.plan import Gpu


class PoisonedGpu(Gpu):
    """A real GPU that takes plans made for another one.

    New tensors start as NaN, because PyTorch would hand out memory that still holds the last run's right answer.
    """

    def __init__(self, properties):
        self.properties = properties
        self._gpu = gpu_for(torch.device("cuda"))
        self.launch = self._gpu.launch

    def empty(self, shape, dtype, channels_last=False):
        return self._gpu.empty(shape, dtype, channels_last).fill_(float("nan"))


def precompile(session, fixture, compile):
    """Compiles for all selected trials that use `fixture`, on every core. Compiling takes longer than running."""

    def attempt(variant):
        with contextlib.suppress(EmulatorError, KernelError):  # the tests that need it will say so
            compile(variant)

    trials = {item.callspec.params["trial"] for item in session.items if fixture in item.fixturenames}
    with ThreadPoolExecutor(min(16, os.cpu_count())) as pool:
        list(pool.map(attempt, set().union(*(trial.variants() for trial in trials))))


@pytest.fixture(scope="session")
def emulated(request):
    """Gives `emulated(properties, reverse)`."""
    build.runtime_library()
    precompile(request.session, "emulated", build.kernel_library)
    return EmulatedGpu


@pytest.fixture(scope="session")
def real(request):
    """Gives `real(properties)`."""
    architecture = gpu_for(torch.device("cuda")).properties.architecture
    precompile(request.session, "real", lambda variant: nvrtc.compile_cubin(variant, architecture))
    return PoisonedGpu
