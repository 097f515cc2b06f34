"""Rules for the CUDA sources as a whole."""

import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from trials.alignment_trials import ALIGNMENT
from trials.dcnv4_trials import DCNV4
from trials.norm_trials import NORM, SUMS
from trials.sepconv_trials import SEPCONV
from trials.table_trials import TABLE
from trials.tuned_trials import TUNED
from trials.turing_trials import TURING
from widekernel import ops
from widekernel.ops.runtime import nvrtc

OPS = Path(ops.__file__).parent
ON_BOTH = TUNED + SEPCONV + DCNV4 + NORM + SUMS + ALIGNMENT
ARCHITECTURES = (80, 90, 100, 120)


@pytest.fixture(scope="module")
def variants():
    """By source, the first variant of each element type, layout and rank."""
    found = {}
    for variant in (variant for trial in ON_BOTH + TABLE for variant in sorted(trial.variants(), key=str)):
        settings = dict(variant.settings)
        kind = tuple(settings.get(name) for name in ("ELEMENT", "CHANNELS_LAST", "VOLUME"))
        found.setdefault(variant.source, {}).setdefault(kind, variant)
    return {source: list(kinds.values()) for source, kinds in found.items()}


def test_every_kernel_runs_in_the_emulator_and_on_a_gpu():
    """These trials run on both."""
    assert {variant.source for trial in ON_BOTH for variant in trial.variants()} == set(OPS.rglob("*.cu"))


def test_all_inline_ptx_is_in_one_header():
    """The emulator replaces that header, and could not run PTX anywhere else."""
    sources = [*OPS.rglob("*.cu"), *OPS.rglob("*.cuh")]
    with_ptx = [path for path in sources if re.search(r"\b(asm|__asm|__asm__)\b", path.read_text())]
    assert with_ptx == [nvrtc.INCLUDE / "ptx.cuh"]


@pytest.mark.skipif(sys.platform != "linux", reason="NVRTC comes with PyTorch's Linux wheels only")
@pytest.mark.parametrize("source", sorted(OPS.rglob("*.cu")), ids=lambda source: source.stem)
def test_nvrtc_compiles_for_every_architecture(source, variants):
    """The architectures take turns at the kinds of variant, and each gets at least one. Turing has its own."""
    kinds = variants[source]
    turns = range(max(len(kinds), len(ARCHITECTURES)))
    jobs = [(kinds[turn % len(kinds)], ARCHITECTURES[turn % len(ARCHITECTURES)]) for turn in turns]
    of_turing = [variant for trial in TURING for variant in trial.variants() if variant.source == source]
    assert of_turing
    jobs += [(variant, 75) for variant in set(of_turing)]

    with ThreadPoolExecutor(min(16, os.cpu_count())) as pool:
        for image in pool.map(lambda job: nvrtc.compile_cubin(*job), jobs):
            assert image.startswith(b"\x7fELF") and source.stem.encode() in image
