from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
from widekernel.ops.runtime import nvrtc
from widekernel.ops.runtime.errors import KernelError
from widekernel.ops.runtime.plan import Variant

pytestmark = pytest.mark.usefixtures("nvrtc_installed")

SOURCE = """
#include <ptx.cuh>
#include "base.cuh"
extern "C" __global__ void answer(TYPE* out) { *out = BASE + EXTRA; }
"""


def write_variant(folder, extra=2):
    (folder / "answer.cu").write_text(SOURCE)
    (folder / "base.cuh").write_text("constexpr int BASE = 40;\n")
    return Variant(folder / "answer.cu", (("TYPE", "u32"), ("EXTRA", extra)))


def test_a_warm_cache_compiles_nothing(tmp_path, monkeypatch):
    variant = write_variant(tmp_path)
    cubin = nvrtc.compile_cubin(variant, 90)
    assert cubin.startswith(b"\x7fELF") and b"answer" in cubin
    monkeypatch.setattr(nvrtc, "_compile", Mock(side_effect=AssertionError))
    assert nvrtc.compile_cubin(variant, 90) == cubin


def test_target_settings_headers_and_compiler_are_in_the_key(tmp_path, cache_folder, monkeypatch):
    variant = write_variant(tmp_path)
    cubins = [nvrtc.compile_cubin(variant, 90), nvrtc.compile_cubin(variant, 80)]
    cubins.append(nvrtc.compile_cubin(write_variant(tmp_path, extra=3), 90))
    (tmp_path / "base.cuh").write_text("constexpr int BASE = 50;\n")
    cubins.append(nvrtc.compile_cubin(variant, 90))
    assert len(set(cubins)) == 4
    monkeypatch.setattr(nvrtc, "version", lambda: (99, 0))
    nvrtc.compile_cubin(variant, 90)
    assert len(list(cache_folder.iterdir())) == 5


def test_a_compile_error_carries_the_log(tmp_path):
    with pytest.raises(KernelError, match=r"(?s)answer\.cu.*\"nonsense\" is undefined"):
        nvrtc.compile_cubin(write_variant(tmp_path, extra="nonsense"), 90)


def test_a_missing_source_is_named(tmp_path):
    with pytest.raises(KernelError, match=r"absent\.cu"):
        nvrtc.compile_cubin(Variant(tmp_path / "absent.cu", ()), 90)


def test_unknown_gpus(tmp_path):
    variant = write_variant(tmp_path)
    assert nvrtc.compile_cubin(variant, 99) == nvrtc.compile_cubin(variant, 90)
    ptx = nvrtc.compile_cubin(variant, 990)
    assert b".entry answer" in ptx and ptx.endswith(b"\0")
    with pytest.raises(KernelError, match="sm_20"):
        nvrtc.compile_cubin(variant, 20)


KNOWN_TO = {
    "12.6": [50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90],
    "12.8": [50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90, 100, 101, 120],
    "13.0": [75, 80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121],
    "without Ada": [75, 80, 86, 87],
}


@pytest.mark.parametrize(
    ("release", "architecture", "target"),
    [
        ("12.8", 103, "sm_100"),
        ("12.8", 121, "sm_120"),
        ("12.8", 101, "sm_101"),
        ("12.8", 110, "compute_100"),
        ("12.8", 88, "compute_86"),
        ("12.6", 120, "compute_90"),
        ("13.0", 101, "compute_100"),
        ("13.0", 107, "sm_103"),
        ("13.0", 87, "sm_87"),
        ("13.0", 130, "compute_121"),
        ("without Ada", 89, "sm_86"),
        ("without Ada", 90, "compute_86"),
    ],
)
def test_no_cubin_crosses_a_major_version_or_the_border_of_tegra(release, architecture, target, monkeypatch):
    monkeypatch.setattr(nvrtc, "_bindings", lambda: Mock(nvrtcGetSupportedArchs=lambda: (0, KNOWN_TO[release])))
    assert nvrtc._target(architecture) == target


def test_odd_characters_in_the_source_folder(odd_folder):
    assert nvrtc.compile_cubin(write_variant(odd_folder), 90).startswith(b"\x7fELF")


def test_threads_compile_at_once(tmp_path):
    variants = [write_variant(tmp_path, extra) for extra in (0, 1, 2, 0, 1, 2)]
    with ThreadPoolExecutor(6) as pool:
        cubins = list(pool.map(lambda variant: nvrtc.compile_cubin(variant, 80), variants))
    assert cubins[:3] == cubins[3:] and len(set(cubins)) == 3
