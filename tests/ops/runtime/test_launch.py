"""Launches on a real GPU."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from widekernel.ops.runtime import gpu
from widekernel.ops.runtime.plan import Launch, Variant

pytestmark = pytest.mark.gpu

SOURCE = """
#include <ptx.cuh>
struct Sizes { int factor, offset, last_word; };
extern "C" __global__ void affine(const int* in, const int* absent, int* out, Sizes sizes) {
  volatile int* slot = reinterpret_cast<int*>(shared_memory()) + sizes.last_word - threadIdx.x;
  *slot = in[threadIdx.x] * sizes.factor + sizes.offset;
  out[threadIdx.x] = absent ? 0 : *slot;
}
"""


@pytest.fixture
def affine(tmp_path):
    """3x - 7, through the far end of all the shared memory that a block can have. Loaded by its first call."""
    (tmp_path / "affine.cu").write_text(SOURCE)

    def run(x):
        cuda_gpu = gpu.gpu_for(x.device)
        shared_bytes = cuda_gpu.properties.shared_bytes
        launch = Launch(
            Variant(tmp_path / "affine.cu", ()), (1, 1, 1), 32, shared_bytes, (3, -7, shared_bytes // 4 - 1)
        )
        out = cuda_gpu.empty((32,), torch.int32)
        cuda_gpu.launch(launch, x, None, out)
        return out

    return run


def numbers(device="cuda"):
    return torch.arange(32, dtype=torch.int32, device=device)


def test_every_device(affine):
    for index in range(torch.cuda.device_count()):
        x = numbers(f"cuda:{index}")
        assert torch.equal(affine(x), 3 * x - 7)
    assert torch.cuda.current_device() == 0


def test_a_thread_that_never_used_cuda(affine):
    x = numbers()
    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(affine, x).result(), 3 * x - 7)


def test_a_side_stream(affine):
    x = numbers()
    affine(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)  # a launch on any other stream would overtake the addition
        out = affine(x.add_(1))
    torch.cuda.synchronize()
    assert torch.equal(out, 3 * x - 7)


@pytest.mark.parametrize("loaded_before", [True, False])
def test_graph_capture(affine, loaded_before):
    x = numbers()
    if loaded_before:
        affine(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = affine(x)
    x += 5
    graph.replay()
    assert torch.equal(out, 3 * x - 7)
