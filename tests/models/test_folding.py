import pytest
import timm
import torch
from accuracy import relative_error
from torch import nn
from widekernel import models
from widekernel.models.folding import count_norms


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
