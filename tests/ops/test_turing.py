"""What a T4 runs, and what it leaves to PyTorch. Its kernels are tested with each operator's."""

import pytest
import torch
from depthwise_cases import Case
from torch import bfloat16, float16, float32
from trials import dcnv4_trials, norm_trials
from trials.dry_run import PASSES, launches
from trials.turing_trials import T4
from widekernel.cli.benchmarks import rows, suites
from widekernel.ops import dense
from widekernel.ops.dcnv4 import dispatch as dcnv4
from widekernel.ops.depthwise import dispatch as depthwise
from widekernel.ops.norm import operator
from widekernel.ops.runtime import gpu
from widekernel.ops.runtime.errors import KernelError
from widekernel.ops.sepconv import dispatch as sepconv
from widekernel.training.engine import trainer

DEVICE = torch.device("cuda", 0)


@pytest.fixture
def t4(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    monkeypatch.setattr(gpu, "_installation_unsupported_reason", lambda: None)
    monkeypatch.setattr(gpu, "_device_unsupported_reason", gpu._device_unsupported_reason.__wrapped__)
    monkeypatch.setattr(operator, "device_unsupported_reason", lambda _, *each: gpu.unsupported_reason(DEVICE, *each))


@pytest.mark.parametrize(
    ("dispatch", "sizes"),
    [
        (depthwise, Case("any", (8, 64, 32, 32), 13).geometry()),
        (dcnv4, dcnv4_trials.HALF.geometry),
        (sepconv, (1, 3, 70, 70)),
    ],
    ids=["depthwise", "dcnv4", "sepconv"],
)
def test_only_bf16_goes_to_pytorch(dispatch, sizes, t4):
    for dtype in (float16, float32, torch.float64):
        assert dispatch.decide("auto", sizes, dtype, DEVICE).backend == "custom"
    decision = dispatch.decide("auto", sizes, bfloat16, DEVICE)
    assert decision.backend == "torch" and "sm_75; use float16" in decision.reason
    with pytest.raises(KernelError, match="bfloat16 needs Ampere"):
        dispatch.decide("custom", sizes, bfloat16, DEVICE)


@pytest.mark.parametrize("trial", norm_trials.NORM, ids=str)
def test_norms_refuse_bf16_on_either_side(trial, t4):
    reason = trial.operator._any_unsupported_reason(trial.tensors("meta")[0], trial.options())
    assert "bfloat16 needs Ampere" in reason if bfloat16 in (trial.dtype, trial.output_dtype) else reason is None


def test_dense_layers_are_fused_only_in_fp16(t4):
    operands = torch.empty(4, 8), torch.empty(8, 8), None
    assert dense._bind(operands, (-1, float16)) and not dense._bind(operands, (-1, bfloat16))


@pytest.mark.parametrize("channels_last", [False, True])
def test_fp32_is_never_cut_into_bf16_parts(channels_last):
    geometry = Case("any", (8, 64, 32, 32), 13).geometry(channels_last)
    for properties, is_banded in ((T4, False), (T4._replace(architecture=80), True)):
        for name in PASSES:
            kernels = [each.variant.source.stem for each in launches(name, geometry, float32, properties)]
            assert any(kernel.startswith("banded") for kernel in kernels) == is_banded


@pytest.mark.parametrize(
    ("capability", "precision", "benched"),
    [((6, 0), "32-true", ["fp16", "fp32"]), ((7, 5), "16-mixed", ["fp16"]), ((8, 0), "bf16-mixed", ["fp16", "bf16"])],
)
def test_defaults_follow_the_gpu(capability, precision, benched, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert trainer._PRECISIONS[gpu.default_dtype(DEVICE)] == precision
    assert suites._dtypes(rows.GROUPS["replknet"][0], DEVICE) == benched
    assert gpu.default_dtype(torch.device("cpu")) == float32
