import pytest
import timm
from accuracy import relative_error
from timm.models import group_parameters
from timm.utils import reparameterize_model
from widekernel import models


def test_weight_records_keep_the_authors_preprocessing():
    assert timm.get_pretrained_cfg("replknet_xl").mean == timm.get_pretrained_cfg("replknet_xl").std == (0.5,) * 3
    record = timm.get_pretrained_cfg("replknet_31b.in1k_384")
    assert (record.input_size, record.crop_pct, record.crop_mode) == ((3, 384, 384), 1.0, "squash")


def test_merging_leaves_only_the_last_norm(nano):
    nano.reparameterize()
    assert [key for key in nano.state_dict() if "running_mean" in key] == ["norm.running_mean"]
    assert not any("small_conv" in key or "lkb_origin" in key for key in nano.state_dict())


def test_merging_the_xl_form(randomised, images):
    model = randomised(models.create_model("replknet_xl", widths=(8, 8, 8, 8), depths=(1, 1, 1, 1)))
    assert relative_error(reparameterize_model(model)(images), model(images)) < 2e-5


def test_the_small_image_form_halves_once_before_each_stage_and_merges(randomised, images):
    shape = {"widths": (8, 16), "depths": (1, 1), "kernel_sizes": (27, 13)}
    model = randomised(models.create_model("replknet_nano", small_images=True, **shape))
    images = images[..., :28, :27]
    assert [stage.shape[2:] for stage in model.forward_intermediates(images)[1]] == [(14, 14), (7, 7)]
    assert [info["reduction"] for info in model.feature_info] == [2, 4]
    assert relative_error(reparameterize_model(model)(images), model(images)) < 2e-5


def test_stochastic_depth_rises_linearly_and_is_shared_by_a_pair():
    model = models.create_model("replknet_nano", drop_path_rate=0.3)
    rates = [block.drop_path.drop_prob for stage in model.stages for block in stage.blocks]
    assert rates == pytest.approx([0, 0, 0.1, 0.1, 0.2, 0.2, 0.3, 0.3])


@pytest.mark.parametrize(("coarse", "count"), [(False, 10), (True, 6)])
def test_layer_groups_run_from_stem_to_head(nano, coarse, count):
    groups = group_parameters(nano, nano.group_matcher(coarse), reverse=True)
    assert (groups["stem.0.conv.weight"], groups["head.weight"]) == (0, count - 1)
    assert groups["transitions.0.0.conv.weight"] == groups["stages.0.blocks.1.pw1.conv.weight"]
    assert groups["norm.weight"] == count - 2


@pytest.mark.parametrize(
    ("arguments", "named"),
    [({"kernel_sizes": (31, 30, 27, 13)}, "odd"), ({"small_kernel": 15}, "small_kernel"), ({"depths": (1,)}, "depths")],
)
def test_impossible_shapes_are_refused(arguments, named):
    with pytest.raises(ValueError, match=named):
        models.create_model("replknet_nano", **arguments)
