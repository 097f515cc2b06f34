"""What the contract test and the reference outputs leave open about FlashInternImage."""

import pytest
import timm
import torch
import torch.nn.functional as F
from accuracy import relative_error
from widekernel import models, ops


@pytest.mark.parametrize(
    ("variant", "offset_scale", "biases"), [("s", 1.0, False), ("b", 0.5, False), ("l", 2.0, True)]
)
def test_the_larger_variants_norm_and_scale_after_each_branch(variant, offset_scale, biases, randomised):
    model = models.create_model(f"flash_internimage_{variant}", widths=(32,), depths=(1,))
    level = model.levels[0]
    (block,) = level.blocks
    assert block.dcn.offset_scale == offset_scale and torch.equal(block.gamma2, torch.full((32,), 1e-5))
    layers = ("norm1.0", "norm2.0", "dcn.offset_mask_dw", "dcn.offset_mask", "dcn.value_proj", "mlp.fc1")
    keys = {f"{layer}.{kind}" for layer in layers for kind in ("weight", "bias")} | {"gamma1", "gamma2"}
    keys |= {f"{layer}.{kind}" for layer in ("dcn.output_proj", "mlp.fc2") for kind in ("weight", "bias")[: 1 + biases]}
    assert set(level.state_dict()) == {f"blocks.0.{key}" for key in keys}

    randomised(model)
    x = torch.randn(2, 5 * 7, 32)
    y = x + block.gamma1 * block.norm1(block.dcn(x, (5, 7)))
    y = y + block.gamma2 * block.norm2(block.mlp(y))
    assert relative_error(level(x.mT.unflatten(2, (5, 7))), y.mT.unflatten(2, (5, 7))) < 1e-6


def test_the_large_variant_crops_its_384_pixels_from_the_centre():
    record = timm.get_pretrained_cfg("flash_internimage_l")
    assert (record.input_size, record.crop_pct, record.crop_mode) == ((3, 384, 384), 1.0, "center")


@pytest.mark.gpu
@pytest.mark.parametrize("variant", ["nano", "t", "s", "b", "l"])
def test_every_variant_takes_a_training_step(variant):
    torch.manual_seed(0)
    model = models.create_model(f"flash_internimage_{variant}", num_classes=4, device="cuda")
    samplers = [layer for layer in model.modules() if isinstance(layer, ops.DCNv4)]
    for layer in samplers:  # a fresh one weights every point by zero
        torch.nn.init.normal_(layer.offset_mask.bias, std=0.3)
    images, labels = torch.randn(4, *model.pretrained_cfg["input_size"], device="cuda"), torch.arange(4, device="cuda")

    def loss():
        with torch.autocast("cuda", torch.bfloat16):
            return F.cross_entropy(model(images), labels)

    with ops.use_backend("custom"), ops.record_backends() as ran:
        (before := loss()).backward()
        assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
        assert all(layer.offset_mask.weight.grad.any() and layer.value_proj.weight.grad.any() for layer in samplers)
        torch.optim.AdamW(model.parameters(), lr=1e-5).step()
        assert loss() < before
    assert ran == {"custom"}
