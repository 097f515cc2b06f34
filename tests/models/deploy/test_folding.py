import pytest
import timm
import torch
from accuracy import relative_error
from timm.utils import reparameterize_model
from torch import nn
from torch.nn.utils import prune
from torch.nn.utils.parametrizations import weight_norm
from widekernel import models, ops
from widekernel.models.deploy.folding import count_norms


class Awkward(nn.Module):
    """Only `plain` can take in its norm."""

    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleDict({name: nn.Conv2d(3, 3, 1) for name in ("plain", "forked", "twice", "changed")})
        self.convs["standardised"] = timm.layers.StdConv2d(3, 3, 3)
        self.norms = nn.ModuleDict({name: nn.BatchNorm2d(3) for name in self.convs})

    def forward(self, x):
        x = self.norms.plain(self.convs.plain(x))
        x = self.convs.forked(x)
        x = x + self.norms.forked(x)
        x = self.norms.twice(self.convs.twice(self.convs.twice(x)))
        x = self.norms.changed(self.convs.changed(x).relu_())
        return self.norms.standardised(self.convs.standardised(x))


def test_only_a_convolutions_sole_reader_is_folded(randomised, images, caplog):
    model = randomised(Awkward())
    merged = models.merge_for_inference(model, images)
    assert [name for name, norm in merged.norms.items() if isinstance(norm, nn.Identity)] == ["plain"]
    assert relative_error(merged(images), model(images)) < 2e-5
    assert count_norms(model) == 5 and not caplog.records


@pytest.mark.parametrize("convert", [lambda model: model, timm.layers.convert_sync_batchnorm], ids=["plain", "sync_bn"])
def test_timms_norms_keep_their_activation_and_eps(randomised, images, convert):
    model = convert(randomised(models.create_model("test_efficientnet", bn_eps=0.3))).eval()
    merged = models.merge_for_inference(models.merge_for_inference(model, images), images)
    assert count_norms(merged) == 0 and relative_error(merged(images), model(images)) < 2e-5


@pytest.mark.parametrize("factor", [2, "raise"])
def test_a_merge_that_goes_wrong_is_left_out_and_reported(randomised, images, caplog, factor):
    class Faulty(nn.Conv2d):
        def reparameterize(self):
            self.weight.data *= torch.ones(7) if factor == "raise" else factor

    model = randomised(nn.Sequential(Faulty(3, 3, 3), nn.BatchNorm2d(3)))
    merged = models.merge_for_inference(model, images)
    assert count_norms(merged) == 0 and relative_error(merged(images), model(images)) < 2e-5
    assert "merge branches" in caplog.text


@pytest.mark.parametrize("name", ["replknet_nano", "slak_nano", "unireplknet_mini", "x3d_nano"])
@pytest.mark.parametrize(
    "recompute", [lambda layer: prune.l1_unstructured(layer, "weight", 0.4), weight_norm], ids=["pruned", "normed"]
)
@torch.no_grad()
def test_a_weight_that_is_made_on_every_call_is_not_merged_into(name, recompute, randomised):
    model = randomised(models.create_model(name)).eval()
    recompute([layer for layer in model.modules() if isinstance(layer, (ops.DepthwiseConv2d, ops.DepthwiseConv3d))][-1])
    images = torch.randn(1, 3, *[2] * name.startswith("x3d"), 32, 32)
    want, keys = model(images), list(model.state_dict())
    with pytest.raises(ValueError, match="pruned, parametrized"):
        model.reparameterize()
    assert list(model.state_dict()) == keys
    with pytest.raises(ValueError, match="pruned, parametrized"):
        reparameterize_model(model, inplace=True)  # goes layer by layer
    for each in (model, models.merge_for_inference(model, images)):
        torch.testing.assert_close(each(images), want, rtol=1e-4, atol=1e-5)
