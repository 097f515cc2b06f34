"""Classes, the plan, the cache and the patches."""

import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from volume_files import boxes, describe, save_cases, save_volume
from widekernel.errors import InputError
from widekernel.training.data.volume import prepared, survey
from widekernel.training.data.volume.planning import choose_patch, choose_spacing
from widekernel.training.data.volume.reading import read_volumes
from widekernel.training.engine.seeding import seed_host
from widekernel.training.train import configure_training

STILL = {"warp_probability": 0.0, "intensity_jitter": 0.0, "mirror_axes": []}


@pytest.fixture(scope="module")
def defaults():
    return configure_training({"experiment": "segment_volumes"}).data


@pytest.fixture
def read(defaults, caplog):
    caplog.set_level("INFO", "widekernel")
    return lambda **keys: read_volumes(replace(defaults, root="data", cache_dir="cache", **keys), "train", None, False)


def save_all(pairs, **options):
    for index, pair in enumerate(pairs):
        for folder, array in zip(("images", "labels"), pair, strict=True):
            save_volume(f"data/{folder}/{index}.nii", array, **options)


def draw(patches, count):
    for seed in range(count):
        seed_host(seed)
        yield patches[0]


@pytest.mark.parametrize(
    ("values", "listed", "classes"),
    [
        ((1, 2), None, {1: "1", 2: "2"}),
        ((255,), None, {255: "255"}),
        ((1, 2), "background\nliver\ntumour\n", {1: "liver", 2: "tumour"}),
        ((1, 2), "liver\r\ntumour", {1: "liver", 2: "tumour"}),
        ((1, 4), "background\ncore\nrim", {1: "core", 4: "rim"}),
        ((205, 500), "205 muscle\n500 blood", {205: "muscle", 500: "blood"}),
        ((1, 255), "background\nliver\ntumour\nvessel", {1: "liver", 2: "tumour", 3: "vessel"}),
        ((255,), "0 background\n255 liver", {255: "liver"}),
        ((1, 3), "0 background\n1 liver\n2 tumour", {1: "liver", 2: "tumour"}),
        ((1, 2, 255), "liver\ntumour", {1: "liver", 2: "tumour"}),
    ],
)
def test_classes_come_from_a_list_or_from_the_labels(read, values, listed, classes):
    save_cases("data", values=values)
    if listed:
        Path("data/classes.txt").write_text(listed)
    volumes = read()
    assert dict(zip(volumes.plan.label_values, volumes.class_names, strict=True)) == {0: "background"} | classes


def test_other_data_must_number_its_classes_and_channels_alike(read, defaults):
    for channel in "01":
        describe(save_cases("data", images="images/{}_000" + channel + ".nii"), channel_names=["T1", "T2"])
    for case in "02":  # most volumes lack a file
        Path(f"data/images/case{case}_0001.nii").rename(f"{case}.nii")
    with pytest.raises(InputError, match=r"has 1 channel.*takes 2"):
        read()
    for case in "02":
        Path(f"{case}.nii").rename(f"data/images/case{case}_0001.nii")
    Path("data/classes.txt").write_text("liver\ntumour")
    volumes = read()
    trained = SimpleNamespace(class_names=volumes.class_names, preprocessing=volumes.plan.to_dict())
    config = replace(defaults, root="data", cache_dir="cache")
    describe("data", channel_names=["t2", "t1"])
    with pytest.raises(InputError, match=r"the model takes \['T1', 'T2'\]"):
        read_volumes(config, "score", trained, False)
    Path("data/classes.txt").write_text("tumour\nliver")
    with pytest.raises(InputError, match="'tumour' is 1 in the data, and 2 to the model"):
        read_volumes(config, "score", trained, False)


def test_one_stray_value_is_ignored_and_two_are_an_error(read, caplog):
    describe(save_cases("data", values=(1, -1)), labels={"0": "background", "1": "liver"})
    assert next(draw(read(**STILL).train, 1))[1].unique().tolist() == [-1, 0, 1]
    assert "voxels labelled -1" in caplog.text
    save_cases("data", 1, values=(9,))
    with pytest.raises(InputError, match="the labels hold -1, 9"):
        read()


def test_unusable_volumes_are_named_and_left_out(read, caplog):
    save_cases("data", 6, "train/images/{}.nii", "train/labels/{}.nii")
    save_cases("data", 1, "val/images/{}.nii", "val/labels/{}.nii")
    image, labels = boxes(0)
    Path("data/train/images/case0.nii").write_bytes(b"no volume")
    save_volume("data/train/images/case1.nii", np.stack([image] * 2, -1))
    save_volume("data/train/labels/case2.nii", labels[1:])
    save_volume("data/train/images/case3.nii", image, spacing=(1e3, 1e3, 1e3))
    volumes = read()
    assert len(volumes.train.entries) == 2 and len(volumes.unreadable) == 4
    assert all(f"case{at}.nii" in caplog.text for at in range(4))


def test_spacing_and_patch():
    assert choose_spacing(np.array([[1, 1, 1], [0.8, 0.8, 2], [0.7, 0.7, 1.5]])) == [0.8, 0.8, 1.5]
    assert choose_spacing(np.array([[0.7, 0.7, 2.5]] * 3 + [[0.7, 0.7, 5]] * 7)) == [0.7, 0.7, 2.5]
    assert choose_patch([35, 50, 36], [1, 1, 1], 80**3) == [48, 64, 48]
    assert choose_patch([512, 512, 600], [1, 1, 1], 128**3) == [128, 128, 128]
    assert choose_patch([320, 320, 20], [0.6, 0.6, 3.6], 128**3) == [256, 256, 32]
    assert choose_patch([9, 9, 1], [1, 1, 1], 1) == [16, 16, 16]


@pytest.mark.parametrize("scale", [1e-4, 1e6])
def test_each_volume_is_standardised_whatever_its_range(read, caplog, scale):
    pairs = [boxes(seed) for seed in range(3)]
    for image, _ in pairs:
        image[0, 0, :2] = np.nan, np.inf
    save_all(((image + 5) * scale, labels) for image, labels in pairs)
    std, mean = torch.std_mean(read().validation.read(0)[0].float())
    assert (std, mean) == pytest.approx((1, 0), abs=0.01) and "data.intensity    standard" in caplog.text


@pytest.mark.parametrize(("name", "air"), [("ct_arterial", 0), ("scan", -1000), (None, -1000)])
def test_ct_is_clipped_and_scaled_alike_in_all_volumes(read, name, air):
    save_all((np.where(labels, 100 * image, air).astype(np.int16), labels) for image, labels in map(boxes, range(4)))
    if name:
        describe("data", channel_names={"0": name})
    volumes = read()
    (scaling,), (image, truth) = volumes.plan.intensity, volumes.validation.read(0)
    assert scaling["method"] == "ct" and 80 < scaling["low"] < 100 < scaling["mean"] < 200 < scaling["high"] < 230
    assert image[0, truth == 0].unique().item() == pytest.approx(
        (scaling["low"] - scaling["mean"]) / scaling["std"], 1e-3
    )


def test_each_channel_has_its_own_scaling(read):
    save_all((np.stack([image, (image + 3) * (labels > 0)], -1), labels) for image, labels in map(boxes, range(3)))
    volumes = read()
    image, truth = volumes.validation.read(0)
    assert [each["method"] for each in volumes.plan.intensity] == ["standard", "nonzero"]
    assert not image[1, truth == 0].any() and image[1, truth > 0].float().mean().abs() < 0.01


@pytest.mark.parametrize(("places", "axes"), [([(1, 9)] * 4, []), ([(1,)] * 4, []), ([(1, 9), (9, 1)] * 2, [0])])
def test_classes_that_keep_to_one_side_are_not_mirrored(read, places, axes):
    labels = np.zeros((4, 12, 4, 4), np.uint8)
    for volume, starts in zip(labels, places, strict=True):
        for value, start in enumerate(starts, 1):
            volume[start : start + 2] = value
    save_all(zip(labels, labels, strict=True), codes="SLP")
    assert read().plan.mirror_axes == axes


def test_the_cache_is_made_once_and_follows_the_files_and_the_settings(read, monkeypatch):
    save_cases("data")
    first = read().validation
    with monkeypatch.context() as patch:
        for module in (survey, prepared):
            patch.setattr(module, "read_image", None)
        assert read(patch_size=[8, 8, 8]).validation.entries == first.entries
    assert read(spacing=[2, 2, 2]).validation.read(0)[0].shape == (1, 6, 7, 5)
    save_volume(first.cases[0].images[0], -boxes(9)[0])
    assert not torch.equal(read().validation.read(0)[0], first.read(0)[0])


class Planted:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize("damage", [lambda whole: b"", lambda whole: whole[:-9], lambda whole: pickle.dumps(Planted())])
def test_damaged_entries_are_made_again_by_any_number_at_once(read, damage):
    save_cases("data")
    read()
    before = {path: path.read_bytes() for path in Path("cache").glob("*/*")}
    for path, whole in before.items():
        path.write_bytes(damage(whole))
    (abandoned := path.with_name(".killed.partial")).touch()
    os.utime(abandoned, (0, 0))
    with ThreadPoolExecutor(3) as ranks:
        list(ranks.map(lambda rank: read(), range(3)))
    assert {path: path.read_bytes() for path in Path("cache").glob("*/*")} == before and not Path("ran").exists()


def test_a_cache_that_cannot_be_made_names_its_key(read):
    save_cases("data")
    Path("cache").touch()
    with pytest.raises(OSError, match=r"data\.cache_dir"):
        read()


def test_a_small_volume_lies_whole_in_each_patch(read):
    save_all([boxes(0)] * 2)
    volumes = read(**STILL, foreground_share=0.5)
    image, truth = volumes.validation.read(0)
    corners = set()
    for patch, classes in draw(volumes.train, 12):
        corners.add(corner := tuple(patch[0].nonzero().amin(0).tolist()))
        box = [slice(start, start + side) for start, side in zip(corner, truth.shape, strict=True)]
        assert patch.shape == (1, 16, 16, 16) and torch.equal(patch[:, *box], image.float())
        assert torch.equal(classes[*box], truth.short()) and classes.sum() == truth.sum()
    assert len(corners) > 6


@pytest.mark.parametrize("size", [[8, 6, 4], [16, 8, 24]])
def test_a_warp_that_moves_nothing_equals_the_plain_cut(read, size):
    save_cases("data")
    settings = STILL | {"patch_size": size, "rotation": 0.0, "zoom": 0.0, "elastic": 0.0}
    plain, warped = (list(draw(read(**settings | {"warp_probability": share}).train, 6)) for share in (0.0, 1.0))
    torch.testing.assert_close(warped, plain, atol=1e-4, rtol=0)


def test_a_rotated_ball_stays_round_and_under_its_labels(read):
    spacing = np.array([1, 2, 1.5])
    distance = np.linalg.norm((np.indices((31, 15, 21)).T - [15, 7, 10]) * spacing, axis=-1).T
    save_all([(distance.astype(np.float32) + 1, (distance < 8).astype(np.uint8))] * 2, spacing=spacing)
    settings = {"warp_probability": 1.0, "rotation": 90.0, "zoom": 0.0, "elastic": 0.0, "mirror_axes": [0, 1, 2]}
    for patch, classes in draw(read(**STILL | settings).train, 5):
        ball = classes.nonzero() * torch.from_numpy(spacing)
        assert ball.std(0).tolist() == pytest.approx([8 / 5**0.5] * 3, rel=0.06)
        assert patch[0, classes == 1].max() < (10.5 - distance.mean()) / distance.std()


@pytest.mark.parametrize(("share", "least", "most"), [(0.0, 0, 2), (0.5, 12, 28), (1.0, 40, 40)])
def test_a_share_of_the_patches_holds_foreground_and_rare_classes_get_theirs(read, share, least, most):
    labels = np.zeros((40, 40, 40), np.uint8)
    labels[:4, :4, :4], labels[30, 39, 20] = 1, 2
    save_all([(labels, labels)] * 2)
    held = [
        int(classes.max()) for _, classes in draw(read(**STILL, patch_size=[6] * 3, foreground_share=share).train, 40)
    ]
    assert least <= 40 - held.count(0) <= most and held.count(2) >= least / 3
