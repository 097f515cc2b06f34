"""Masks whose stored numbers are not their classes' numbers."""

import unicodedata
from pathlib import Path

import numpy as np
import pytest
from mask_files import COLOURS, LABELS, read, save, write_pairs
from PIL import Image
from widekernel.errors import InputError

GREYS = np.uint8([[0] * 3, [1] * 3, [2] * 3])


def optimised(labels, colours):
    """With only the colours that it shows in its palette."""
    used, indices = np.unique(labels, return_inverse=True)
    image = Image.fromarray(indices.reshape(labels.shape).astype(np.uint8))
    image.putpalette(colours[used].tobytes())
    return image


@pytest.mark.parametrize(
    ("colours", "others"),
    [(COLOURS, optimised(LABELS, COLOURS)), (GREYS, optimised(LABELS, GREYS)), (GREYS, LABELS)],
    ids=["colours", "greys", "beside grey files"],
)
def test_palettes_that_differ_between_masks_need_a_colour_table(colours, others):
    fewer = np.where(LABELS == 1, 0, LABELS)
    save(write_pairs("d", others) / "masks/val/val0.png", optimised(fewer, colours))
    with pytest.raises(InputError, match=r"palettes differ.*val0\.png.*classes\.txt"):
        read("d")
    Path("d/classes.txt").write_text("".join(f"c{g} {r} {g} {b}\n" for r, g, b in colours[:3]))
    splits = read("d")
    assert (splits.validation[0][1] == fewer).all() and (splits.train[0][1] == LABELS).all()


@pytest.mark.parametrize(
    ("values", "listed", "names"),
    [
        (np.uint8([0, 255, 255]), "road 255 255 255\nground 0 0 0", "ground road road"),
        (np.array([False, True, True]), "road 255 255 255\nground 0 0 0", "ground road road"),
        (np.uint8([0, 128, 255]), "a 0 0 0\nb 128 128 128\nc 255 255 255", "a b c"),
        (np.uint8([0, 128, 255]), "0 a\n128 b\n255 c", "a b c"),
        (np.uint8([0, 1, 255]), "1 b\n255 c", "background b c"),
        (np.uint8([0, 255, 255]), "0 ground\n255 road", "ground road road"),
        (np.uint8([0, 1, 2]), "a 255 255 255\nb 0 0 0\nc 9 9 9", "a b c"),
    ],
)
def test_levels_of_grey_go_through_the_class_list(values, listed, names):
    (write_pairs("d", values[LABELS]) / "classes.txt").write_text(listed)
    splits = read("d")
    assert sorted(splits.class_names) == sorted(set(names.split())) and splits.colours is None
    assert (np.array(splits.class_names)[splits.validation[0][1]] == np.array(names.split())[LABELS]).all()


@pytest.mark.parametrize(("suffix", "options"), [("webp", {}), ("tif", {"compression": "jpeg"})])
def test_lossy_masks_are_left_out(suffix, options):
    save(write_pairs("d") / "images/train/x.png", COLOURS[LABELS])
    save(f"d/masks/train/x.{suffix}", LABELS, **options)
    assert ["compression changes class numbers" in each for each in read("d").unreadable] == [True]


@pytest.mark.parametrize(("page", "usable"), [(LABELS, 1), (LABELS[::2, ::2], 2)], ids=["stack", "preview"])
def test_a_stack_is_not_taken_for_its_first_page(page, usable):
    write_pairs("d", masks="masks/{split}/{n}.tif")
    save("d/masks/train/train0.tif", LABELS, save_all=True, append_images=[Image.fromarray(page)])
    splits = read("d")
    assert len(splits.train) == usable and (splits.train[0][1] == LABELS).all()


def test_a_mask_goes_to_its_own_image_however_the_name_is_spelt(caplog):
    write_pairs("d")
    for name in ("train/eye", "train/eye_L", "train/café", "loose"):
        save(f"d/images/{name}.png", COLOURS[LABELS])
    for name in ("eye_L", unicodedata.normalize("NFD", "café")):
        save(f"d/masks/train/{name}.png", LABELS)
    assert [Path(each).name for each in read("d").unreadable] == ["eye.png has no mask"]
    assert "in no split's folder: images/loose.png" in caplog.text
