"""The emulator gives what a GPU gives for correct kernels, and catches planted faults."""

import itertools

import pytest
import torch
from widekernel.ops.runtime.plan import Launch, Variant

from emulator import GPUS, EmulatedGpu, EmulatorError, build

SOURCE = """#include <ptx.cuh>
struct Sizes {{ int count; }};
extern "C" __global__ void __launch_bounds__(256, 1) tiny({parameters}, const __grid_constant__ Sizes sizes) {{
  const int thread = threadIdx.x, lane = thread % 32, g = lane / 4, t = lane % 4;
  float* shared = reinterpret_cast<float*>(shared_memory());
  {body}
}}
"""
C_TYPES = {
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "float",
    torch.float64: "double",
    torch.int32: "u32",
}
HALVES = [torch.float16, torch.bfloat16]


class Runner:
    """Wraps a body in a kernel whose parameters are the keyword tensors, and launches it."""

    def __init__(self, gpu, folder, device="cpu"):
        self.gpu, self.folder, self.device = gpu, folder, device
        self.numbers = itertools.count()

    def plan(self, body, parameters, threads=32, grid=(1, 1, 1), shared_bytes=1024, count=0, settings=()):
        source = self.folder / str(next(self.numbers)) / "tiny.cu"
        source.parent.mkdir()
        source.write_text(SOURCE.format(parameters=parameters, body=body))
        return Launch(Variant(source, settings), grid, threads, shared_bytes, (count,))

    def __call__(self, body, shape, dtype=torch.float32, **arguments):
        """Returns the kernel's last tensor, `out`, which starts uninitialised."""
        tensors = {name: value.to(self.device) for name, value in arguments.items() if torch.is_tensor(value)}
        options = {name: value for name, value in arguments.items() if name not in tensors}
        tensors["out"] = self.gpu.empty(shape, dtype)
        parameters = ", ".join(f"{C_TYPES[tensor.dtype]}* __restrict__ {name}" for name, tensor in tensors.items())
        self.gpu.launch(self.plan(body, parameters, **options), *tensors.values())
        return tensors["out"].cpu()


@pytest.fixture(params=[False, True], ids=["rising", "falling"])
def emulate(request, tmp_path):
    return Runner(EmulatedGpu(GPUS[90], reverse=request.param), tmp_path)


@pytest.fixture(params=["rising", "falling", pytest.param("gpu", marks=pytest.mark.gpu)])
def run(request, tmp_path):
    if request.param != "gpu":
        return Runner(EmulatedGpu(GPUS[90], reverse=request.param == "falling"), tmp_path)
    from widekernel.ops.runtime.gpu import gpu_for

    device = torch.device("cuda", 0)
    return Runner(gpu_for(device), tmp_path, device)


def counting(count):
    return torch.arange(count, dtype=torch.float32)


def seeded():
    return torch.Generator().manual_seed(0)


# Correct kernels, in the emulator and on a GPU


def test_indices(run):
    body = """
      u32* mine = out + 3 * (((blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x) * blockDim.x + thread);
      mine[0] = 100 * blockIdx.z + 10 * blockIdx.y + blockIdx.x;
      mine[1] = thread + threadIdx.y + threadIdx.z;
      mine[2] = sizes.count + gridDim.z * blockDim.y * blockDim.z;"""
    out = run(body, (4 * 3 * 2 * 40, 3), torch.int32, grid=(2, 3, 4), threads=40, count=-9)
    places = itertools.product(range(4), range(3), range(2), range(40))
    assert out.tolist() == [[100 * z + 10 * y + x, thread, -5] for z, y, x, thread in places]


def product(run, a, b, c):
    """A (16x16) times B (16x8) plus C, by one MMA."""
    body = """
      const auto a_pair = [&](int row, int k) { return load<u32>(a + (g + row) * 16 + 2 * t + k); };
      const auto b_pair = [&](int k) { return load<u32>(b + g * 16 + 2 * t + k); };
      float sums[4];
      for (int i = 0; i < 4; i++) sums[i] = c[(g + i / 2 * 8) * 8 + 2 * t + i % 2];
      mma_k16<HALF>(sums, a_pair(0, 0), a_pair(8, 0), a_pair(0, 8), a_pair(8, 8), b_pair(0), b_pair(8));
      for (int i = 0; i < 4; i++) out[(g + i / 2 * 8) * 8 + 2 * t + i % 2] = sums[i];"""
    settings = (("HALF", C_TYPES[a.dtype]),)
    return run(body, (16, 8), a=a, b=b.T.contiguous(), c=c, settings=settings)


@pytest.mark.parametrize("dtype", HALVES)
def test_mma(run, dtype):
    random = seeded()
    a, b, c = (torch.randint(-99, 99, shape, generator=random) / 8 for shape in [(16, 16), (16, 8), (16, 8)])
    assert torch.equal(product(run, a.to(dtype), b.to(dtype), c), a @ b + c)  # every sum is exact


@pytest.mark.parametrize("dtype", HALVES)
def test_mma_truncates_and_spreads_nan(run, dtype):
    a, b, c = torch.zeros(16, 16), torch.zeros(16, 8), torch.zeros(16, 8)
    # Three quarters of the last place of 1.0: rounding to nearest would add a whole one.
    a[0, 0], a[1, 0], b[0] = 0.75 * 2**-11, -0.75 * 2**-11, 2**-12
    c[0], c[1] = 1.0, -1.0
    a[2, 5] = torch.nan  # meets only zeros
    expected = c.clone()
    expected[2] = torch.nan
    torch.testing.assert_close(product(run, a.to(dtype), b.to(dtype), c), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("count", [2, 4])
@pytest.mark.parametrize("transpose", [False, True])
def test_load_matrices(run, count, transpose):
    body = """
      store(shared + 4 * (31 - lane), load<Vector<u32, 4>>(x + 8 * lane));
      __syncwarp();
      u32 pairs[MATRICES];
      load_matrices<MATRICES, TRANSPOSED>(pairs, shared + 4 * (31 - lane));
      for (int i = 0; i < MATRICES; i++) store(out + 64 * i + 8 * g + 2 * t, pairs[i]);"""
    x = counting(256).half().view(4, 8, 8)
    out = run(body, (count, 8, 8), torch.float16, x=x, settings=(("MATRICES", count), ("TRANSPOSED", int(transpose))))
    assert torch.equal(out, x[:count].mT if transpose else x[:count])


@pytest.mark.parametrize("floats", [1, 2, 4])
def test_copies_by_group(run, floats):
    body = """
      const int first = FLOATS * lane, second = FLOATS * (lane + 32);
      start_copy<4 * FLOATS>(shared + first, x + first);
      commit_copies();
      start_copy<4 * FLOATS>(shared + second, x + second, lane < 16);
      commit_copies();
      await_copies<1>();
      store(out + first, load<Vector<float, FLOATS>>(shared + first));
      await_copies();
      store(out + second, load<Vector<float, FLOATS>>(shared + second));"""
    x = counting(64 * floats)
    assert torch.equal(run(body, x.shape, x=x, settings=(("FLOATS", floats),)), x * (x < 48 * floats))


@pytest.mark.parametrize("dtype", HALVES)
def test_conversions_of_every_number(run, dtype):
    exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
    numbers = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    body = "for (int i = thread; i < sizes.count; i += 32) out[i] = widen(x[i]);"
    wide = run(body, numbers.shape, x=numbers, count=len(numbers))
    torch.testing.assert_close(wide, numbers.float(), **exactly)

    ties = (wide[:-1] / 2 + wide[1:] / 2).view(torch.int32)
    x = torch.cat(
        [wide, *((ties + step).view(torch.float32) for step in (-1, 0, 1)), torch.tensor([65519.9, 65520, 1e9])]
    )
    body = "for (int i = 2 * thread; i < sizes.count; i += 64) store(out + i, pack<HALF>(x[i], x[i + 1]));"
    narrow = run(body, x.shape, dtype, x=x, count=len(x), settings=(("HALF", C_TYPES[dtype]),))
    torch.testing.assert_close(narrow, x.to(dtype), **exactly)


def test_shuffles(run):
    body = "out[thread] = shuffle_xor(float(thread), 5); out[64 + thread] = shuffle(thread, 3 * lane + 1);"
    assert run(body, (2, 64), threads=64).tolist() == [
        [thread ^ 5 for thread in range(64)],
        [thread // 32 * 32 + (3 * thread + 1) % 32 for thread in range(64)],
    ]


def test_atomics_return_the_old_value(run):
    body = """
      if (thread == 0) shared[0] = 0;
      __syncthreads();
      const u32 ticket = atomic_add(counter, 1u);
      out[ticket] = atomic_add(shared, 0.5f);"""
    out = run(body, (192,), counter=torch.zeros(1, dtype=torch.int32), grid=(3, 1, 1), threads=64)
    assert torch.equal(out.sort().values, counting(64).repeat_interleave(3) / 2)


def test_barriers_and_votes(run):
    body = """
      if (thread >= 96) return;
      shared[thread] = thread;
      const bool one = __syncthreads_or(thread == 70), none = __syncthreads_or(false);
      const bool all = __syncthreads_and(true), most = __syncthreads_and(thread != 3);
      out[thread] = shared[95 - thread] + 100 * one + 200 * none + 400 * all + 800 * most;"""
    assert torch.equal(run(body, (96,), threads=160), 595 - counting(96))


def test_integer_functions(run):
    body = """
      const u32 a = x[lane], b = x[32 + lane], c = x[64 + lane];
      const u32 results[] = {__byte_perm(a, b, c & 0x7777), __funnelshift_r(a, b, c), __umulhi(a, b), min(a, b),
                             u32(max(int(a), int(b))), __float_as_uint(-__uint_as_float(a >> 2))};
      for (int i = 0; i < 6; i++) out[6 * lane + i] = results[i];"""
    x = torch.randint(2**32, (3, 32), generator=seeded())
    out = run(body, (32, 6), torch.int32, x=x.int()).long() % 2**32
    for (a, b, c), results in zip(x.T.tolist(), out.tolist(), strict=True):
        both = b << 32 | a
        picked = bytes(both.to_bytes(8, "little")[c >> 4 * i & 7] for i in range(4))
        signed_max = max(a, b, key=lambda word: word ^ 2**31)
        shifted = (both >> c % 32) % 2**32
        assert results == [
            int.from_bytes(picked, "little"),
            shifted,
            a * b >> 32,
            min(a, b),
            signed_max,
            a >> 2 | 2**31,
        ]


@pytest.mark.parametrize(("dtype", "step"), [(torch.float32, 2**-20), (torch.float64, 2**-40)])
def test_fma_rounds_once(run, dtype, step):
    x = torch.tensor([1 + step, 1 - step, -1], dtype=dtype)
    assert run("out[0] = fma(x[0], x[1], x[2]);", (1,), dtype, x=x, threads=1).item() == -(step**2)


def test_null_and_aliased_tensors(run):
    x = counting(48).to(run.device)
    body = "if (!absent) { second[lane] = 7; __syncwarp(); first[lane] += 1; }"
    run.gpu.launch(run.plan(body, "float* first, const float* absent, float* second"), x[:32], None, x[16:])
    assert x.tolist() == [*range(1, 17), *[8] * 16, *[7] * 16]


# Planted faults that show in the results


@pytest.mark.parametrize(
    "wait",
    ["commit_copies();", "await_copies();", "commit_copies(); await_copies<1>();"],
    ids=["wait", "commit", "late"],
)
def test_missing_wait(emulate, wait):
    body = f"shared[lane] = 0; start_copy<4>(shared + lane, x + lane); {wait} out[lane] = shared[lane];"
    assert emulate(body, (32,), x=counting(32)).isnan().all()


def test_missing_barrier_before_a_read(emulate):
    body = "shared[thread] = 1; __syncwarp(); out[thread] = shared[thread ^ 32];"
    out = emulate(body, (2, 32), threads=64)
    assert out.isnan().all(1).tolist() == [not emulate.gpu.reverse, emulate.gpu.reverse]


def test_missing_barrier_before_a_write(emulate):
    body = "shared[thread] = 1; __syncthreads(); out[thread] = shared[thread ^ 32]; __syncwarp(); shared[thread] = 2;"
    assert (emulate(body, (64,), threads=64) == 2).sum() == 32


def test_missing_warp_barrier(emulate):
    assert emulate("shared[lane] = 1; out[lane] = shared[lane ^ 1];", (32,)).isnan().sum() == 16


def test_shared_memory_is_poisoned_for_every_block(emulate):
    assert emulate("out[blockIdx.x] = shared[5]; shared[5] = 1;", (3,), grid=(3, 1, 1), threads=1).isnan().all()


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32, torch.float64])
def test_unwritten_output(emulate, dtype):
    assert emulate("if (lane < 31) out[lane] = {};", (32,), dtype).isnan().tolist() == [False] * 31 + [True]


def test_read_of_guard_bytes(emulate):
    assert emulate("out[0] = x[3];", (1,), x=counting(3)).isnan().all()


# Planted faults that raise

FAULTS = {
    "copy source": ("start_copy<16>(shared, x + 2);", "misaligned copy source of 16 bytes at byte 8 of tensor 0"),
    "copy target": ("start_copy<8>(shared + 1, x);", "misaligned copy target of 8 bytes at byte 4 of shared"),
    "unread source": ("start_copy<16>(shared, x + 1, false);", "misaligned copy source"),
    "vector load": (
        "store(out, load<Vector<float, 4>>(x + 2));",
        "misaligned access of 16 bytes at byte 8 of tensor 0",
    ),
    "vector store": ("store(shared + 1, Vector<float, 2>{});", "misaligned access of 8 bytes at byte 4 of shared"),
    "matrix row": ("u32 to[4]; load_matrices<4>(to, shared + 2);", "misaligned matrix row"),
    "global matrix": ("u32 to[4]; load_matrices<4>(to, x);", "not in shared memory"),
    "write after": ("out[lane + 1] = 0;", "out-of-bounds .* byte 128 of tensor 1"),
    "write before": ("out[lane - 1] = 0;", "out-of-bounds .* byte -4 of tensor 1"),
    "write of poison": ("out[32] = out[0]; out[-1] = out[0];", "out-of-bounds"),
    "shared write": ("shared[256] = 0;", "out-of-bounds .* byte 1024 of shared"),
    "far read": ("out[0] = x[1 << 20];", "out-of-bounds access at byte 4194304 of tensor 0"),
    "copy past the end": ("start_copy<4>(shared, x + 32);", "out-of-bounds copy source"),
    "atomic": ("atomic_add(out + 32, 1.0f);", "out-of-bounds atomic"),
    "array": ("float own[31] = {}; own[lane] = 1; out[lane] = own[0];", "array index 31"),
    "shift": ("out[lane] = 1u << (lane + 1);", "shift by 32"),
    "overwritten copy": ("start_copy<4>(shared, x); shared[0] = 5; commit_copies(); await_copies();", "race"),
    "split barriers": ("if (lane < 16) __syncthreads(); else __syncwarp();", "deadlock"),
    "split operations": ("if (lane < 16) shuffle(0, 0); else __syncwarp();", "deadlock"),
    "partial MMA": ("float sums[4] = {}; if (lane < 16) mma_k16<f16>(sums, 0, 0, 0, 0, 0, 0);", "needs all 32 lanes"),
    "syntax": ("out[0] = undeclared;", "undeclared"),
}


@pytest.mark.parametrize(("body", "message"), FAULTS.values(), ids=FAULTS)
def test_fault_raises_and_the_next_launch_works(emulate, body, message):
    with pytest.raises(EmulatorError, match=message):
        emulate(body, (32,), x=counting(32))
    assert torch.equal(emulate("__syncthreads(); out[lane] = shuffle(lane, lane);", (32,)), counting(32))


def test_read_just_outside_names_its_line(emulate):
    index = -1 if emulate.gpu.reverse else 32
    with pytest.raises(EmulatorError, match=rf"byte {4 * index} of tensor 0.*\n.*tiny\.cu:\d"):
        emulate(f"out[0] = x[{index}];", (1,), x=counting(32))


def test_tensor_keeps_its_misalignment(emulate):
    with pytest.raises(EmulatorError, match="misaligned access of 16 bytes at byte 0"):
        emulate("store(out, load<Vector<float, 4>>(x));", (4,), x=counting(9)[1:])


@pytest.mark.parametrize(
    ("change", "tensors", "message"),
    [
        ({"shared_bytes": 100 * 1024}, 1, "sm_86 has 101376"),
        ({"threads": 1056}, 1, "1 to 1024"),
        ({"threads": 288}, 1, "__launch_bounds__ allows 256"),
        ({"grid": (1, 65536, 1)}, 1, "grid"),
        ({"grid": (0, 1, 1)}, 1, "grid"),
        ({"sizes": (1, 2)}, 1, "struct of 4 bytes"),
        ({"sizes": (2**31,)}, 1, "32-bit"),
        ({}, 2, "takes 1 tensors"),
    ],
)
def test_bad_launch(tmp_path, change, tensors, message):
    gpu = EmulatedGpu(GPUS[86])
    launch = Runner(gpu, tmp_path).plan("", "float* out")._replace(**change)
    with pytest.raises(EmulatorError, match=message):
        gpu.launch(launch, *[None] * tensors)


# The rest of the emulator


@pytest.mark.parametrize(("pitch", "conflicts"), [(4, 0), (0, 0), (8, 4), (32, 28), (36, 0)])
def test_counts_bank_conflicts(emulate, pitch, conflicts):
    emulate("u32 to[4]; load_matrices<4>(to, shared + lane * sizes.count);", (1,), count=pitch, shared_bytes=8192)
    assert emulate.gpu.bank_conflicts == conflicts


@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (2, 3, 4, 5, 6)])
def test_empty_channels_last(shape):
    tensor = EmulatedGpu(GPUS[80]).empty(shape, torch.bfloat16, channels_last=True)
    assert tensor.movedim(1, -1).is_contiguous() and tensor.isnan().all()


def test_changed_header_is_rebuilt(tmp_path):
    source = tmp_path / "tiny.cu"
    source.write_text('#include "value.cuh"\nextern "C" __global__ void tiny(float* out) { *out = value; }')
    out = torch.zeros(1)
    for value in (1, 2):
        (tmp_path / "value.cuh").write_text(f"constexpr int value = {value};")
        build.kernel_library.cache_clear()
        EmulatedGpu(GPUS[80]).launch(Launch(Variant(source, ()), (1, 1, 1), 1, 0, ()), out)
        assert out.item() == value
