import contextlib
import os
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from emulator import GPUS, EmulatedGpu, EmulatorError, build
from widekernel.ops import torch_internals
from widekernel.ops.runtime import nvrtc
from widekernel.ops.runtime.errors import KernelError
from widekernel.ops.runtime.gpu import CudaGpu, gpu_for
from widekernel.ops.runtime.plan import Gpu


class PoisonedGpu(Gpu):
    """A real GPU that takes plans made for another one.

    New tensors start as NaN, because PyTorch would hand out memory that still holds the last run's right answer.
    """

    def __init__(self, properties, gpu=None):
        self.properties = properties
        self._gpu = gpu or gpu_for(torch.device("cuda"))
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
    if "PYTEST_XDIST_WORKER" not in os.environ:  # workers fill the cores, and each runs only some of the trials
        precompile(request.session, "emulated", build.kernel_library)
    return EmulatedGpu


@pytest.fixture(scope="session")
def real(request):
    """Gives `real(properties)`."""
    architecture = gpu_for(torch.device("cuda")).properties.architecture
    precompile(request.session, "real", lambda variant: nvrtc.compile_cubin(variant, architecture))
    return PoisonedGpu


def as_ptx_for_turing():
    return mock.patch.object(nvrtc, "_target", return_value="compute_75")


@pytest.fixture(scope="session")
def _second_gpu(request):
    """The same device, with loaded kernels of its own."""
    from cuda.bindings import driver

    with as_ptx_for_turing():
        precompile(request.session, "turing", lambda variant: nvrtc.compile_cubin(variant, 75))
    torch.cuda.init()
    return CudaGpu(torch.cuda.current_device(), driver, torch_internals.current_raw_stream)


@pytest.fixture
def turing(_second_gpu):
    """A real GPU that runs a T4's code: the driver compiles it from PTX."""
    with as_ptx_for_turing() as target:
        yield PoisonedGpu(GPUS[75], _second_gpu)
    assert target.called
