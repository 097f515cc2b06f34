"""What docs/models.md says of operation counters and `torch.export`."""

import re
from pathlib import Path

import pytest
import thop
import timm
import torch
from accuracy import relative_error
from fvcore.nn import FlopCountAnalysis
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from widekernel import models
from widekernel.models.registry import is_ours
from widekernel.models.video.clips import takes_clips

SMALLEST = [name for name in timm.list_models(["*_nano", "*_mini"]) if is_ours(name)]
MANUAL = (Path(__file__).parents[2] / "docs" / "models.md").read_text("utf-8")


def multiply_adds(model, images):
    """Of convolutions and linear layers: each output value takes one for each weight of its filter."""
    counts = []
    hooks = [
        layer.register_forward_hook(lambda layer, _, output: counts.append(output.numel() * layer.weight[0].numel()))
        for layer in model.modules()
        if isinstance(layer, (nn.Conv2d, nn.Linear))
    ]
    model(images)
    for hook in hooks:
        hook.remove()
    return sum(counts)


@pytest.mark.parametrize("name", ["replknet_nano", "test_convnext"])
def test_the_counters_are_as_documented(name):
    model, images = models.create_model(name).eval(), torch.zeros(1, 3, 64, 64)
    want = multiply_adds(model, images)
    with FlopCounterMode(display=False) as counter:
        model(images)
    assert counter.get_total_flops() == 2 * want
    by_operator = FlopCountAnalysis(model, images).by_operator()
    assert by_operator["conv"] + by_operator["linear"] == want

    names = {"model": model}
    exec(re.search(r"```python\n(import ptflops.*?)```", MANUAL, re.DOTALL)[1], names)
    assert want <= names["by_ptflops"] < 1.06 * want and want <= names["by_thop"] < 1.06 * want
    assert thop.profile(models.create_model(name), (images,))[0] < 0.9 * want


@pytest.mark.parametrize("name", SMALLEST)
def test_every_family_exports_with_a_free_batch(name, randomised):
    sizes = {"kernel_sizes": (7, 5)} if "lk" in name or "slak" in name else {}
    model = randomised(models.create_model(name, widths=(8, 16), depths=(1, 1), **sizes))
    inputs = torch.randn(5, 3, *[2] * takes_clips(name), 32, 32)
    program = torch.export.export(model, (inputs[:2],), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    assert relative_error(program.module()(inputs[2:]), model(inputs[2:])) < 2e-5
