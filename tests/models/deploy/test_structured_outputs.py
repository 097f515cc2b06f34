"""Backbones, segmenters and detectors return lists and dicts."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torchvision.models import detection, segmentation
from widekernel import models
from widekernel.errors import InputError
from widekernel.models.deploy.folding import count_norms, difference


class Taps(nn.Module):
    """The second convolution's output is returned, so its norm is not its only reader."""

    def __init__(self):
        super().__init__()
        self.first, self.first_norm = nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4)
        self.second, self.second_norm = nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)

    def forward(self, x):
        raw = self.second(self.first_norm(self.first(x)))
        return {"maps": [raw, (self.second_norm(raw),)], "sign": x > 0, "count": 3, "absent": None}


def detector(threshold):
    backbone = models.create_model("replknet_nano", features_only=True, feature_cls="dict", out_indices=(1,))
    backbone.out_channels = 32
    anchors = detection.anchor_utils.AnchorGenerator(((16,),), ((1.0,),))
    settings = {"min_size": 64, "max_size": 64, "score_thresh": threshold, "detections_per_img": 3}
    model = detection.RetinaNet(backbone, 2, anchor_generator=anchors, **settings)
    nn.init.normal_(model.head.classification_head.cls_logits.weight, std=30)  # scores far from any tie
    return model.eval()


@pytest.mark.parametrize("feature_cls", ["getter", "dict", "hook", "fx"])
@pytest.mark.parametrize("name", ["replknet_nano", "test_resnet"])
def test_a_backbone_merges_and_runs_fast(name, feature_cls, randomised, images, device, caplog):
    model = randomised(models.create_model(name, features_only=True, feature_cls=feature_cls)).to(device)
    fast = models.FastInference(model, images.to(device), dtype=torch.float32)
    got, want = fast(images), model(images.to(device))
    assert type(got) is type(want) and difference(got, want) < (2e-5 if device == "cpu" else 5e-3)
    assert count_norms(fast.model) <= count_norms(model) / 2 and not caplog.records  # FX inlines depthwise layers


def test_nested_outputs_keep_their_form_and_count_as_readers(randomised, images, caplog):
    model = randomised(Taps())
    fast = models.FastInference(model, images, dtype=torch.bfloat16)
    assert isinstance(fast.model.first_norm, nn.Identity) and count_norms(fast.model) == 1 and not caplog.records
    torch.testing.assert_close(fast(images), model(images), rtol=0.05, atol=0.2)


def test_a_torchvision_segmenter_merges(randomised, images):
    model = segmentation.lraspp_mobilenet_v3_large(weights_backbone=None, num_classes=2).eval()
    merged = models.merge_for_inference(model, images)
    assert count_norms(merged) == 0 and difference(merged(images), model(images)) < 1e-4


def test_a_detector_merges_and_runs_fast(randomised, images, device):
    torch.manual_seed(0)
    model, images = detector(threshold=0.0).to(device), images.to(device)
    merged = models.merge_for_inference(model, list(images)) if device == "cpu" else model
    fast = models.FastInference(model, images, dtype=torch.float32)
    assert count_norms(fast.model) == 0
    for got in (merged(list(images)), fast(images)):
        assert [len(found["boxes"]) for found in got] == [3, 3] and got[0]["labels"].dtype == torch.int64
        assert device != "cpu" or difference(got, model(images)) < 1e-4


def test_outputs_that_check_nothing_are_reported(images, caplog):
    assert count_norms(models.merge_for_inference(detector(threshold=1.0), images)) == 0
    assert "finds nothing in the example" in caplog.text
    opaque = nn.Conv2d(3, 3, 1)
    opaque.register_forward_hook(lambda layer, inputs, output: SimpleNamespace(logits=output))
    with pytest.raises(InputError, match="got SimpleNamespace"):
        models.merge_for_inference(opaque, images)


def test_a_small_tensor_does_not_hide_behind_a_large_one():
    large = torch.full((100,), 1e6)
    assert difference([large, torch.tensor([3.0])], [large, torch.tensor([2.0])]) == 0.5
    assert difference([large], [large, large]) == torch.inf
