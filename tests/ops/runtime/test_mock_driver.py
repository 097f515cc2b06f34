"""What the runtime asks of the CUDA driver, and when it declines to, checked without a GPU."""

import ctypes
import enum
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from widekernel.errors import UserError
from widekernel.ops.runtime import gpu, nvrtc
from widekernel.ops.runtime.errors import KernelError
from widekernel.ops.runtime.plan import GpuProperties, Launch, Variant

Status = enum.IntEnum("Status", {"CUDA_SUCCESS": 0, "CUDA_ERROR_INVALID_VALUE": 1})
OK = Status.CUDA_SUCCESS
INDEX, CONTEXT, STREAM = 3, 0x1003, 0x7003
LAUNCH = Launch(Variant(Path("scale.cu"), (("ROWS", 4),)), (5, 6, 7), 128, 1024, (1, -2, 2**31 - 1))


class Driver:
    """A kernel of two pointers and three sizes, on device INDEX."""

    CUdevice_attribute = SimpleNamespace(
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR=8,
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR=6,
        CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT=84,
        CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN=101376,
    )
    CUfunction_attribute = SimpleNamespace(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES="shared")

    def __init__(self):
        self.thread = threading.local()
        self.modules, self.launches, self.limits = [], [], {}
        self.before_reading = lambda: None

    @property
    def contexts(self):
        return vars(self.thread).setdefault("contexts", [0])

    def cuInit(self, flags):
        return (OK,)

    def cuDeviceGet(self, index):
        return OK, index

    def cuDeviceGetAttribute(self, attribute, device):
        return OK, attribute

    def cuDevicePrimaryCtxRetain(self, device):
        return OK, 0x1000 + device

    def cuCtxGetCurrent(self):
        return OK, self.contexts[-1]

    def cuCtxPushCurrent(self, context):
        self.contexts.append(context)
        return (OK,)

    def cuCtxPopCurrent(self):
        return OK, self.contexts.pop()

    def cuModuleLoadData(self, image):
        assert self.contexts[-1] == CONTEXT
        self.modules.append(image)
        return OK, len(self.modules)

    def cuModuleGetFunction(self, module, name):
        return OK, (module, name)

    def cuFuncSetAttribute(self, function, attribute, value):
        self.limits[function] = value
        return (OK,)

    def cuLaunchKernel(self, function, *configuration):
        *shape, shared_bytes, stream, arguments, extra = configuration
        assert self.contexts[-1] == CONTEXT and extra == 0 and shared_bytes <= self.limits.get(function, 48 << 10)
        self.before_reading()
        first, second, sizes = (ctypes.c_void_p * 3).from_address(arguments)
        values = [ctypes.c_uint64.from_address(address).value for address in (first, second)]
        values += (ctypes.c_int32 * 3).from_address(sizes)
        self.launches.append((function[1], *shape, shared_bytes, stream, values))
        return (OK,)


@pytest.fixture
def driver():
    return Driver()


@pytest.fixture
def cuda_gpu(driver, monkeypatch):
    monkeypatch.setattr(nvrtc, "compile_cubin", lambda variant, architecture: (variant, architecture))
    return gpu.CudaGpu(INDEX, driver, lambda index: 0x7000 + index)


def test_gpu_properties(cuda_gpu):
    assert cuda_gpu.properties == GpuProperties(architecture=86, multiprocessors=84, shared_bytes=101376)


def test_kernels_compile_ahead_side_by_side_and_once(cuda_gpu, driver, monkeypatch):
    other, compiled = LAUNCH._replace(variant=Variant(Path("other.cu"), ())), []
    both_under_way = threading.Barrier(2, timeout=60)

    def compile_cubin(variant, architecture):
        compiled.append(variant)
        both_under_way.wait()
        if variant == other.variant:
            raise KernelError("planted")
        return b"image"

    monkeypatch.setattr(nvrtc, "compile_cubin", compile_cubin)
    cuda_gpu.compile_ahead(LAUNCH, other, LAUNCH)
    cuda_gpu.launch(LAUNCH, None, None)
    cuda_gpu.compile_ahead(LAUNCH)
    with pytest.raises(KernelError, match="planted"):
        cuda_gpu.launch(other, None, None)
    assert sorted(compiled) == [other.variant, LAUNCH.variant] and driver.modules == [b"image"]


def test_pointers_come_first_and_sizes_as_one_struct(cuda_gpu, driver):
    tensor = torch.ones(8)
    cuda_gpu.launch(LAUNCH, tensor, None)
    cuda_gpu.launch(LAUNCH, None, tensor[1:])
    assert driver.launches == [
        (b"scale", 5, 6, 7, 128, 1, 1, 1024, STREAM, [*pointers, 1, -2, 2**31 - 1])
        for pointers in ((tensor.data_ptr(), 0), (0, tensor.data_ptr() + 4))
    ]


@pytest.mark.parametrize("current", [0, 0x1000, CONTEXT], ids=["none", "another device", "own"])
def test_any_current_context_works_and_is_kept(current, cuda_gpu, driver):
    driver.contexts[:] = [current]
    cuda_gpu.launch(LAUNCH, None, None)
    assert len(driver.launches) == 1 and driver.contexts == [current]


def test_a_variant_loads_once_and_its_shared_limit_covers_every_launch(cuda_gpu, driver):
    for shared_bytes in (60_000, 100_000, 50_000, 100_000):
        cuda_gpu.launch(LAUNCH._replace(shared_bytes=shared_bytes), None, None)
    assert driver.modules == [(LAUNCH.variant, 86)] and len(driver.launches) == 4


def test_threads_do_not_share_arguments(cuda_gpu, driver):
    driver.before_reading = threading.Barrier(4, timeout=60).wait
    tensors = [torch.ones(1) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda tensor: cuda_gpu.launch(LAUNCH, tensor, None), tensors))
    assert {launch[-1][0] for launch in driver.launches} == {tensor.data_ptr() for tensor in tensors}
    assert len(driver.modules) == 1


@pytest.mark.parametrize("call", ["cuModuleLoadData", "cuModuleGetFunction", "cuFuncSetAttribute", "cuLaunchKernel"])
def test_a_driver_error_names_the_kernel_and_the_next_launch_works(call, cuda_gpu, driver):
    status = Status.CUDA_ERROR_INVALID_VALUE
    setattr(driver, call, Mock(return_value=(status, None) if "Module" in call else (status,)))
    with pytest.raises(KernelError, match=r"scale.*cuda:3.*CUDA_ERROR_INVALID_VALUE") as caught:
        cuda_gpu.launch(LAUNCH, None, None)
    assert not isinstance(caught.value, UserError)
    assert driver.contexts == [0]
    delattr(driver, call)
    cuda_gpu.launch(LAUNCH, None, None)
    assert len(driver.launches) == 1


@pytest.mark.parametrize("change, cause", [({"sizes": (0, 0, 2**31)}, "32-bit"), ({"shared_bytes": 200_000}, "101376")])
def test_an_impossible_launch_is_refused(change, cause, cuda_gpu, driver):
    with pytest.raises(KernelError, match=cause):
        cuda_gpu.launch(LAUNCH._replace(**change), None, None)
    assert not driver.launches


def test_unsupported_reasons_name_their_cause(monkeypatch):
    assert "not a CUDA device" in gpu.unsupported_reason(torch.device("cpu"))
    with pytest.raises(UserError, match="not a CUDA device"):
        gpu.gpu_for(torch.device("meta"))

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_capability", [(7, 0), (7, 5)].__getitem__)
    device_reason, installation_reason = (
        gpu._device_unsupported_reason.__wrapped__,
        gpu._installation_unsupported_reason.__wrapped__,
    )
    assert "sm_70" in device_reason(0, False) and "cuda:2" in device_reason(2, False)
    assert device_reason(1, False) is None and "bfloat16 needs Ampere" in device_reason(1, True)

    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(nvrtc, "version", Mock(side_effect=KernelError("no NVRTC")))
    assert installation_reason() == "no NVRTC"
    monkeypatch.setattr(torch.version, "hip", "6.2")
    assert "ROCm" in installation_reason()
