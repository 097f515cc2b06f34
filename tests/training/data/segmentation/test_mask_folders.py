"""Data sets as people have them give the same pairs and the same class numbers."""

import logging
from pathlib import Path

import numpy as np
import pytest
from mask_files import COLOURS, LABELS, read, save, write_pairs
from PIL import Image, ImageOps
from widekernel.errors import InputError
from widekernel.training import UnreadableSample

NAMES = ["ground", "red thing", "green"]
TABLE = "".join(f"{name} {r} {g} {b}\n" for name, (r, g, b) in zip(NAMES, COLOURS, strict=False))
TRUTH = LABELS.astype(int)


@pytest.fixture(autouse=True)
def hear_everything(caplog):
    caplog.set_level(logging.INFO, "widekernel")


def labels_of(splits):
    return splits.validation[0][1].tolist()


def with_palette(indices, colours):
    image = Image.fromarray(indices)
    image.putpalette(colours.tobytes())
    return image


def exif(orientation):
    tags = Image.Exif()
    tags[274] = orientation
    return tags


@pytest.mark.parametrize(
    ("images", "masks"),
    [
        ("images/{split}/{n}.JPG", "masks/{split}/{n}.png"),
        ("{split}/Images/{n}.jpg", "{split}/labels/{n}_mask.png"),
        ("set/images/{split}/a b/{n}.png", "set/annotations/{split}/a b/{n}.PNG"),
        ("img_dir/{split}/{n}.jpg", "ann_dir/{n}.jpg.png"),
        ("images/{split}/{n}_sat.jpg", "masks/{split}/{n}_mask.tif"),
    ],
)
def test_layouts(images, masks):
    write_pairs("d", LABELS, images, masks)
    Path("d/._junk.png").write_text("")
    splits = read("d")
    assert (len(splits.train), len(splits.validation), splits.unreadable) == (2, 1, [])
    assert "val0" in splits.validation.name(0) and labels_of(splits) == TRUTH.tolist()


def test_data_with_no_split_is_split_the_same_way_each_time(caplog):
    write_pairs("d", LABELS, "images/{n}.png", "masks/{n}.png", (10, 10))
    first, again = read("d"), read("d", "seed=5", "data.held_out=true", for_training=False)
    assert "holding out 2 of 20" in caplog.text and "counted 3 classes" in caplog.text
    assert [first.validation.name(at) for at in (0, 1)] == [again.validation.name(at) for at in (0, 1)]
    assert len(first.train) == 18 and len(read("d", for_training=False).validation) == 20


def test_a_test_split_with_no_masks_is_not_the_validation_split():
    write_pairs("d", counts=(4, 0))
    save("d/images/test/x.png", COLOURS[LABELS])
    assert len(read("d").train) == 3


def test_ade20k_counts_from_one():
    for split, short in (("training", "train"), ("validation", "val")):
        save(f"d/ADEChallengeData2016/images/{split}/ADE_{short}_00000001.jpg", COLOURS[LABELS])
        save(f"d/ADEChallengeData2016/annotations/{split}/ADE_{short}_00000001.png", LABELS)
    assert labels_of(read("d")) == (TRUTH - 1).tolist() and len(read("d").class_names) == 150
    rows = "Idx\tRatio\tTrain\tVal\tName\n1\t0.1\t9\t9\twall\n2\t0.1\t9\t9\tbuilding, edifice\n"
    Path("d/ADEChallengeData2016/objectInfo150.txt").write_text(rows)
    assert read("d").class_names == ["wall", "building"]


def test_cityscapes_ids_become_its_19_classes():
    images, masks = "leftImg8bit/{split}/ulm/{n}_leftImg8bit.png", "gtFine/{split}/ulm/{n}_gtFine_%s.png"
    write_pairs("d", np.uint8([4, 7, 26])[LABELS], images, masks % "labelIds")
    write_pairs("d", COLOURS[LABELS], images, masks % "color")
    splits = read("d")
    assert labels_of(splits) == np.array([-1, 0, 13])[LABELS].tolist()
    assert (len(splits.class_names), splits.class_names[13]) == (19, "car")


def test_voc_is_split_by_its_lists():
    root = Path("d/VOCdevkit/VOC2012")
    mask = with_palette(np.uint8([0, 15, 255])[LABELS], np.resize(COLOURS, (256, 3)))
    write_pairs(root, mask, "JPEGImages/{n}.jpg", "SegmentationClass/{n}.png")
    save(root / "JPEGImages/for_detection.jpg", COLOURS[LABELS])
    (root / "ImageSets/Segmentation").mkdir(parents=True)
    (root / "ImageSets/Segmentation/train.txt").write_text("train0\r\nval0\r\n")
    (root / "ImageSets/Segmentation/val.txt").write_text("train1\n")
    splits = read("d")
    assert (splits.validation.name(0), splits.class_names[15], splits.unreadable) == (
        "JPEGImages/train1.jpg",
        "person",
        [],
    )
    assert labels_of(splits) == np.array([0, 15, -1])[LABELS].tolist()


@pytest.mark.parametrize(
    "mask",
    [
        with_palette(LABELS, COLOURS),
        LABELS.astype(np.uint16),
        np.dstack([LABELS] * 3),
        np.dstack([LABELS, np.full_like(LABELS, 255)]),
    ],
    ids=["palette", "16 bits", "grey RGB", "alpha"],
)
def test_masks_give_numbers_and_never_luminance(mask):
    assert labels_of(read(write_pairs("d", mask))) == TRUTH.tolist()


def test_numbers_past_255():
    splits = read(write_pairs("d", np.uint16([0, 255, 300])[LABELS]))
    assert (len(splits.class_names), labels_of(splits)) == (301, np.array([0, 255, 300])[LABELS].tolist())


@pytest.mark.parametrize("names", [None, "road", "ground\nroad"])
@pytest.mark.parametrize("white", [np.uint8(255), np.uint16(65535), True])
def test_black_and_white_are_two_classes(white, names):
    write_pairs("d", (LABELS == 1) * white)
    if names:
        Path("d/classes.txt").write_text(names)
    splits = read("d")
    assert labels_of(splits) == (LABELS == 1).tolist() and splits.class_names[1:] == ["road" if names else "1"]


@pytest.mark.parametrize("file", ["classes.txt", "colors.txt"])
@pytest.mark.parametrize("mask", [COLOURS[LABELS], with_palette(2 - LABELS, COLOURS[2::-1])], ids=["RGB", "palette"])
def test_colours_go_through_their_table(mask, file):
    write_pairs("d", mask)
    Path("d/classes.txt").write_text("\n".join(NAMES))
    Path("d", file).write_text(TABLE if file == "classes.txt" else "".join(TABLE.splitlines(True)[::-1]))
    splits = read("d")
    assert (labels_of(splits), splits.class_names, splits.colours) == (TRUTH.tolist(), NAMES, COLOURS[:3].tolist())


def test_colours_with_no_table_are_listed():
    with pytest.raises(InputError, match=r"train0.png is in colour.*classes.txt.*\(250, 10, 10\)"):
        read(write_pairs("d", COLOURS[LABELS]))


@pytest.mark.parametrize("value", [2, 11, 255])
def test_one_value_past_the_last_class_is_ignored(value, caplog):
    (write_pairs("d", np.uint8([0, 1, value])[LABELS]) / "classes.txt").write_text("a\nb\n")
    assert labels_of(read("d")) == np.array([0, 1, -1])[LABELS].tolist()
    assert f"ignoring the mask value {value}, which is none of the 2 classes: 6.7%" in caplog.text


def test_255_is_not_counted_as_a_class():
    assert read(write_pairs("d", np.uint8([0, 1, 255])[LABELS])).class_names == ["0", "1"]


def test_several_values_past_the_last_class_are_listed():
    (write_pairs("d", np.uint8([0, 7, 255])[LABELS]) / "classes.txt").write_text("a\nb\n")
    with pytest.raises(InputError, match=r"7 \(in train0.png\), 255 \(in train0.png\)"):
        read("d")


@pytest.mark.parametrize(
    ("setting", "labels"),
    [("ignore_label=0", [-1, 1, 2]), ("ignore_label=green", [0, 1, -1]), ("first_label=1", [-1, 0, 1])],
)
def test_labels_that_the_user_ignores(setting, labels):
    (write_pairs("d") / "classes.txt").write_text("\n".join(NAMES))
    assert labels_of(read("d", f"data.{setting}")) == np.array(labels)[LABELS].tolist()


def test_smoothed_masks_are_refused():
    mask = (LABELS == 1) * np.uint8(255)
    mask[-1, :3] = 1, 128, 254
    with pytest.raises(InputError, match="without smoothing"):
        read(write_pairs("d", mask))


def test_unusable_pairs_are_named_and_left_out(caplog):
    write_pairs("d", counts=(8, 1))
    masks = Path("d/masks/train")
    for index in (0, 1, 2):
        (masks / f"train{index}.png").unlink()
    save(masks / "train1.jpg", LABELS)
    save(masks / "train2.tif", LABELS / np.float32(3))
    save(masks / "train3.png", LABELS[::2, ::2])
    save(masks / "train4.png", np.dstack([0 * LABELS, LABELS]))
    save(masks / "train5.bmp", LABELS)
    Path("d/images/train/train6.png").write_bytes(b"")
    splits = read("d")
    causes = ["has no mask", "is a JPEG", "fractions", "is 24x20, and its image train3.png is 48x40", "transparency"]
    for index, cause in enumerate([*causes, "several masks", "cannot be read"]):
        assert f"train{index}" in splits.unreadable[index] and cause in splits.unreadable[index]
    assert len(splits.train) == 1 and "leaving out 7" in caplog.text
    save(masks / "train7.png", LABELS + 9)
    with pytest.raises(UnreadableSample, match="has changed"):
        splits.train[0]


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
@pytest.mark.parametrize("drawn_on", ["upright", "stored", "tagged"])
def test_turned_images_stay_aligned_with_their_masks(drawn_on, suffix, caplog):
    write_pairs("d", counts=(0, 1))
    for turn in range(2, 9):
        save(
            f"d/images/train/{turn}.{suffix}",
            COLOURS[LABELS],
            exif=exif(turn),
            **{"quality": 99} if suffix == "jpg" else {},
        )
        save(mask := f"d/masks/train/{turn}.png", LABELS, exif=exif(turn))
        if drawn_on != "tagged":
            with Image.open(mask) as tagged:
                upright = np.asarray(ImageOps.exif_transpose(tagged))
            save(mask, LABELS if drawn_on == "stored" else upright)
    train = read("d").train
    assert len(train) == 7 and "7 image(s) are turned upright" in caplog.text
    for (image, labels), size in zip(map(train.__getitem__, range(7)), train.sizes, strict=True):
        assert labels.shape == size and np.abs(np.asarray(image, int) - COLOURS[labels]).mean() < 5


def test_folders_that_cannot_train():
    save("d/cats/a.png", LABELS)
    save("d/dogs/a.png", LABELS)
    with pytest.raises(InputError, match=r"needs images/ beside masks/.*it has cats, dogs"):
        read("d")
    with pytest.raises(InputError, match=r"no training image with a mask.*is a JPEG"):
        read(write_pairs("e", masks="masks/{split}/{n}.jpg"))
    with pytest.raises(InputError, match="every pixel of the training masks"):
        read(write_pairs("f", 0 * LABELS), "data.ignore_label=0")
