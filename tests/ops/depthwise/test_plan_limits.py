"""Every launch is one that its GPU accepts, whatever the shapes."""

import math
import random

import pytest
import torch
from depthwise_cases import DTYPES, Case
from emulator import GPUS
from emulator.gpu import limit_exceeded
from trials.dry_run import PASSES, launches
from widekernel.cli.benchmarks.rows import GROUPS, Row
from widekernel.ops.depthwise import cuda
from widekernel.ops.runtime import gpu as runtime
from widekernel.ops.runtime.plan import divisor

ROWS = [row for group, rows in GROUPS.items() if group != "CPU" for row in rows if isinstance(row, Row)]
ROW_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}

EXTREMES = [
    Case("over-2^31-elements", (10_800, 64, 56, 56), 13),
    Case("over-2^31-elements-strided", (10_800, 64, 56, 56), 3, stride=2),
    Case("over-2^31-elements-in-one-image", (1, 2100, 1024, 1024), 7),
    Case("over-2^31-elements-3d", (40, 64, 96, 96, 96), 5),
    Case("nearly-2^31-images", (2**31 - 2**20, 2, 1, 1), 5),
    Case("nearly-2^31-pixels", (1, 1, 46_000, 46_000), 7),
    Case("65536-channels", (2, 65_536, 7, 7), 13),
    Case("millions-of-channels", (1, 5_000_011, 3, 3), 7, multiplier=3),
    Case("101x101", (4, 32, 128, 128), 101),
    Case("101x101-strided", (4, 32, 128, 128), 101, stride=2),
    Case("1001x1001", (1, 3, 64, 64), 1001),
    Case("31x31x31", (2, 16, 40, 40, 40), 31),
    Case("31x31x31-multiplied", (2, 16, 40, 40, 40), 31, multiplier=4),
    Case("long-filter", (8, 16, 1, 65_536), (1, 4097)),
    Case("tall-filter", (8, 16, 65_536, 1), (4097, 1)),
    Case("very-wide", (1, 2, 1, 2**30), 7),
    Case("very-tall", (1, 2, 2**30, 1), 7),
    Case("very-long-video", (1, 2, 2**28, 2, 2), 5),
    Case("huge-padding", (2, 3, 5, 5), 7, padding=10_000),
    Case("huge-padding-above", (2, 3, 5, 5), 7, padding=(10**7, 3)),
    Case("huge-padding-beside", (2, 3, 5, 5), 7, padding=(3, 10**7)),
    Case("huge-stride", (2, 3, 50, 50), 7, stride=10**6),
    Case("huge-dilation", (2, 3, 50, 50), 7, dilation=10**6),
    Case("a-million-signals", (10**6, 64, 50), 31),
    Case("a-million-images-strided", (10**6, 8, 35, 35), 9, stride=2),
    Case("a-million-images", (10**6, 32, 14, 14), 7),
    Case("very-long-signal", (1, 3, 2**31 - 2**21), 255, padding="causal"),
    Case("very-long-kernel", (2, 3, 10**6), 100_001),
    Case("huge-padding-of-a-signal", (2, 8, 50), 31, padding=2**20),
    Case("huge-padding-strided", (2, 8, 50, 50), 9, stride=2, padding=(2**20, 3)),
    Case("over-2^31-elements-dilated", (600, 64, 256, 256), 7, dilation=3),
    Case("many-kernel-frames", (2, 8, 2000, 12, 40), (1001, 5, 5)),
    Case("huge-multiplier", (2, 3, 9, 9), 7, multiplier=10**5),
]


@pytest.fixture(autouse=True)
def _with_a_gpu(monkeypatch):
    monkeypatch.setattr(runtime, "unsupported_reason", lambda *_: None)


def unsupported_reason(geometry, dtype):
    return cuda.unsupported_reason(geometry, dtype, torch.device("cuda", 0))


def assert_within_limits(geometry, dtype, properties):
    assert unsupported_reason(geometry, dtype) is None
    for name in PASSES:
        for launch in launches(name, geometry, dtype, properties):
            context = (name, geometry, dtype, properties, launch)
            assert limit_exceeded(launch, properties) is None, context
            assert launch.threads % 32 == 0, context
            assert launch.threads <= dict(launch.variant.settings).get("MAX_THREADS", 1024), context


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
def test_benchmark_rows(row):
    """On one GPU of each shared-memory size. The rows of the sweep take turns at them."""
    gpus = list({properties.shared_bytes: properties for properties in GPUS.values()}.values())
    for properties in [gpus[ROWS.index(row) % len(gpus)]] if row in GROUPS["sweep"] else gpus:
        for channels_last in (False, True) if len(row.kernel) > 1 else (False,):
            assert_within_limits(row.geometry(channels_last), ROW_DTYPES[row.dtypes[0]], properties)


@pytest.mark.parametrize("case", EXTREMES, ids=lambda case: case.name)
def test_extremes(case):
    for properties in (GPUS[75], GPUS[90]):  # the least and the most shared memory
        for dtype in (torch.float16, torch.float32, torch.float64):
            for channels_last in (False, True) if len(case.shape) > 3 else (False,):
                assert_within_limits(case.geometry(channels_last), dtype, properties)


def random_large_case(draw):
    def up_to(most):
        return round(most ** draw.random())

    axes, plain = draw.choice((2, 2, 3)), draw.random() < 0.6
    kernel = tuple(up_to(101 if axes == 2 else 31) for _ in range(axes))
    stride, dilation = (tuple(1 if plain else up_to(9) for _ in range(axes)) for _ in range(2))
    padding = draw.choice([None, None, "valid", tuple(up_to(3000) for _ in range(axes))])
    shape = (up_to(2000), up_to(100_000), *(up_to(5000 if axes == 2 else 300) for _ in range(axes)))
    case = Case("random", shape, kernel, stride, padding, dilation, 1 if plain else up_to(8))
    least = (reach + 1 - sum(zeros) for reach, zeros in zip(case.reach(), case.zeros(), strict=True))
    return case._replace(shape=(*shape[:2], *map(max, shape[2:], least)))


def fits_a_gpu(geometry, dtype):
    return max(math.prod(geometry.input_shape), math.prod(geometry.output_shape)) * dtype.itemsize < 2**37


@pytest.mark.parametrize("architecture", GPUS)
def test_random_geometries(architecture):
    draw, planned = random.Random(architecture), 0
    while planned < 60:
        geometry, dtype = random_large_case(draw).geometry(draw.random() < 0.5), draw.choice(DTYPES)
        if fits_a_gpu(geometry, dtype) and not unsupported_reason(geometry, dtype):
            assert_within_limits(geometry, dtype, GPUS[architecture])
            planned += 1


@pytest.mark.parametrize(
    "case",
    [
        Case("dilation", (1, 1, 5, 5), 3, dilation=(2**30 + 5, 1)),
        Case("stride", (1, 1, 5, 5), 3, stride=2**31),
        Case("padding", (1, 1, 5, 5), 3, padding=(2**30, 0), stride=2**20),
        Case("input", (2**11, 1, 2**10, 2**10), 3, stride=2),
        Case("output", (1, 1, 5, 5), 3, padding=2**15),
        Case("weight", (1, 2**21, 1, 1), 33),
    ],
    ids=lambda case: case.name,
)
def test_what_32_bits_cannot_count_is_refused(case):
    assert "at most" in unsupported_reason(case.geometry(), torch.float16)


@pytest.mark.parametrize("dtype", DTYPES)
def test_auto_leaves_only_tiny_bf16_inputs_to_pytorch(dtype):
    def preferred(shape, kernel):
        return cuda.preferred(Case("any", shape, kernel).geometry(), dtype, torch.device("cuda", 0))

    assert preferred((2, 64, 7, 7), 3) == (dtype != torch.bfloat16)
    assert preferred((2, 64, 7, 7), 13) and preferred((32, 64, 7, 7), 3) and preferred((1, 64, 56, 56), 3)


def test_divisor_is_exact():
    """As `Divisor::split` computes it. An error would show first beside a multiple, and among the largest numbers."""
    draw, largest = random.Random(0), 2**31 - 1
    values = [*range(1, 2000), *(draw.randint(1, 2 ** draw.randint(1, 31) - 1) for _ in range(2000))]
    values += [2**power + offset for power in range(2, 31) for offset in (-1, 0, 1)] + [largest]
    for value in values:
        fields = stored, multiplier, shift = divisor(value)
        assert stored == value and shift < 32 and all(-(2**31) <= field < 2**31 for field in fields)
        multiples = (value, largest // value * value, draw.randint(1, largest // value) * value)
        for number in (0, largest, *multiples, *(multiple - 1 for multiple in multiples)):
            assert ((number * (multiplier % 2**32) >> 32) + number) % 2**32 >> shift == number // value, (number, value)
