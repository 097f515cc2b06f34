"""Loads and launches kernels through the CUDA driver, in PyTorch's context and on its current stream."""

import functools
import os
import struct
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from ... import moves
from .. import torch_internals
from ..layout import dense_strides
from . import nvrtc
from .arguments import Arguments
from .errors import KernelError, KernelUnavailableError
from .plan import Gpu, GpuProperties, Launch, Variant

OLDEST_ARCHITECTURE = 75
_BOUND_LAUNCHES = 4096
_MOST_COMPILERS = 8  # threads


def gpu_for(device: torch.device) -> Gpu:
    """Raises KernelError if there is an `unsupported_reason`."""
    if device.type != "cuda":
        raise KernelUnavailableError(unsupported_reason(device))
    return _gpu_at(_index(device))


def unsupported_reason(device: torch.device, *dtypes: torch.dtype) -> str | None:
    """Why CUDA kernels cannot run on `device`, with tensors of `dtypes`."""
    if device.type != "cuda":
        return f"{device} is not a CUDA device"
    return _installation_unsupported_reason() or _device_unsupported_reason(_index(device), torch.bfloat16 in dtypes)


def default_dtype(device: torch.device) -> torch.dtype:
    """What autocast should compute in: bf16 on a GPU that has it, fp16 on Volta and Turing, and otherwise fp32."""
    if device.type != "cuda":
        return torch.float32
    major, _ = torch.cuda.get_device_capability(device)
    return torch.bfloat16 if major >= 8 else torch.float16 if major == 7 else torch.float32


@dataclass
class _Kernel:
    function: Any
    shared_limit: int = 0


class CudaGpu:
    """One GPU. `current_stream` gives the handle of the calling thread's stream for a device index."""

    def __init__(self, index: int, driver: Any, current_stream: Callable[[int], int]) -> None:
        self._index = index
        self._device = torch.device("cuda", index)
        self._driver = driver
        self._current_stream = current_stream
        self._call("cuInit", 0)
        handle = self._call("cuDeviceGet", index)

        def attribute(name: str) -> int:
            which = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return self._call("cuDeviceGetAttribute", which, handle)

        self.properties = GpuProperties(
            architecture=10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR"),
            multiprocessors=attribute("MULTIPROCESSOR_COUNT"),
            shared_bytes=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        )
        self._context = self._call("cuDevicePrimaryCtxRetain", handle)
        self._address = int(self._context)
        # Kernels stay loaded for good: a captured graph may still refer to them.
        self._kernels: dict[Variant, _Kernel] = {}
        self._loading = threading.Lock()
        self._compilers = ThreadPoolExecutor(min(_MOST_COMPILERS, 1 + (os.cpu_count() or 1)), "widekernel-nvrtc")
        self._images: dict[Variant, Future[bytes]] = {}  # not loaded yet
        self._bound = functools.lru_cache(_BOUND_LAUNCHES)(self.bind)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype, channels_last: bool = False) -> torch.Tensor:
        return self.allocator(shape, dtype, channels_last)()

    def allocator(
        self, shape: tuple[int, ...], dtype: torch.dtype, channels_last: bool = False
    ) -> Callable[[], torch.Tensor]:
        strides = dense_strides(shape, channels_last)
        return functools.partial(torch.empty_strided, shape, strides, dtype=dtype, device=self._device)

    def launch(self, launch: Launch, *tensors: torch.Tensor | None) -> None:
        self._bound(launch)(*tensors)

    def compile_ahead(self, *launches: Launch) -> None:
        with self._loading:
            for variant in (launch.variant for launch in launches):
                if variant not in self._kernels and variant not in self._images:
                    self._images[variant] = self._compilers.submit(
                        nvrtc.compile_cubin, variant, self.properties.architecture
                    )

    def bind(self, launch: Launch) -> Callable[..., None]:
        driver, own_context, current_stream, index = self._driver, self._address, self._current_stream, self._index
        prepared: Any = None

        def run(*tensors: torch.Tensor | None) -> None:
            nonlocal prepared
            status, context = driver.cuCtxGetCurrent()
            if status:
                raise self._failure("cuCtxGetCurrent", status)
            if int(context) != own_context:  # another device is current, or this thread has not used CUDA yet
                with self._in_context():
                    return run(*tensors)
            if prepared is None:
                prepared = self._prepare(launch, len(tensors))
            configuration, arguments = prepared
            staged = arguments.stage([0 if tensor is None else tensor.data_ptr() for tensor in tensors])
            (status,) = driver.cuLaunchKernel(*configuration, current_stream(index), staged, 0)
            if status:
                raise self._failure(f"launching {_describe(launch)}", status)

        return run

    @contextmanager
    def _in_context(self) -> Iterator[None]:
        self._call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            self._call("cuCtxPopCurrent")

    def _prepare(self, launch: Launch, tensor_count: int) -> tuple[tuple[Any, ...], Arguments]:
        try:
            arguments = Arguments(tensor_count, launch.sizes)
        except struct.error as error:
            raise KernelError(f"the sizes {launch.sizes} of {_describe(launch)} are not 32-bit integers") from error
        if launch.shared_bytes > self.properties.shared_bytes:
            raise KernelError(f"cannot launch {_describe(launch)}: {self._device} has {self.properties.shared_bytes}")
        kernel = self._kernels.get(launch.variant) or self._load(launch.variant)
        with self._loading:
            # The limit only rises, because earlier launches of this kernel are not prepared again.
            if launch.shared_bytes > kernel.shared_limit:
                limit = self._driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                self._call("cuFuncSetAttribute", kernel.function, limit, launch.shared_bytes, on=_describe(launch))
                kernel.shared_limit = launch.shared_bytes
        return (kernel.function, *launch.grid, launch.threads, 1, 1, launch.shared_bytes), arguments

    def _load(self, variant: Variant) -> _Kernel:
        ahead = self._images.pop(variant, None)
        is_started = ahead is not None and not ahead.cancel()  # one that still queues is sooner done here
        image = ahead.result() if ahead and is_started else nvrtc.compile_cubin(variant, self.properties.architecture)
        with self._loading:
            if variant not in self._kernels:
                name = variant.source.stem
                module = self._call("cuModuleLoadData", image, on=name)
                self._kernels[variant] = _Kernel(self._call("cuModuleGetFunction", module, name.encode(), on=name))
            return self._kernels[variant]

    def _call(self, function: str, *arguments: Any, on: str = "") -> Any:
        status, *values = getattr(self._driver, function)(*arguments)
        if int(status):
            raise self._failure(f"{function} for {on}" if on else function, status)
        return values[0] if values else None

    def _failure(self, action: str, status: Any) -> KernelError:
        return KernelError(f"{action} failed on {self._device} with {status.name}")


def _describe(launch: Launch) -> str:
    return (
        f"{launch.variant.source.stem} (grid {launch.grid}, {launch.threads} threads, "
        f"{launch.shared_bytes} bytes of shared memory)"
    )


def _index(device: torch.device) -> int:
    index = device.index
    return torch.cuda.current_device() if index is None else index


@functools.cache
def _gpu_at(index: int) -> CudaGpu:
    if reason := unsupported_reason(torch.device("cuda", index)):
        raise KernelUnavailableError(reason)
    from cuda.bindings import driver

    torch.cuda.init()
    return CudaGpu(index, driver, torch_internals.current_raw_stream)


@functools.cache
def _installation_unsupported_reason() -> str | None:
    if torch.version.hip:
        return "the kernels are written for NVIDIA GPUs, and this PyTorch is built for ROCm"
    if not torch.cuda.is_available():
        return "PyTorch finds no CUDA device"
    try:
        compiler_major, _ = nvrtc.version()
    except KernelError as error:
        return str(error)
    try:
        from cuda.bindings import driver

        status, driver_version = driver.cuDriverGetVersion()
    except (ImportError, RuntimeError, OSError) as error:
        return f"cuda-bindings cannot load the CUDA driver ({error})"
    if int(status):
        return f"cuDriverGetVersion failed with {status.name}"
    if driver_version // 1000 < compiler_major:
        return (
            f"the driver supports CUDA {driver_version // 1000} but NVRTC compiles for CUDA {compiler_major}; "
            f"install cuda-bindings {driver_version // 1000}.x"
        )
    return None


@functools.cache
def _device_unsupported_reason(index: int, needs_bf16: bool) -> str | None:
    if index >= torch.cuda.device_count():
        return f"there is no device cuda:{index}"
    major, minor = torch.cuda.get_device_capability(index)
    if 10 * major + minor < OLDEST_ARCHITECTURE:
        return f"the kernels need Turing (sm_{OLDEST_ARCHITECTURE}) or newer, and cuda:{index} is sm_{major}{minor}"
    if needs_bf16 and major < 8:
        return f"bfloat16 needs Ampere (sm_80) or newer, and cuda:{index} is sm_{major}{minor}; use float16 there"
    return None


__getattr__ = moves.attributes_of(__name__)
