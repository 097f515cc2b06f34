import gzip

import nibabel
import numpy as np
import pytest
from volume_files import boxes, save_volume
from widekernel.media.volume.nifti import UnreadableVolume, read_image, read_labels, write_mask
from widekernel.media.volume.overlays import draw_slices

IMAGE, LABELS = boxes(0)
OBLIQUE = np.array([[0.9, -0.3, 0, 5], [0.2, 1.8, 0.1, -70], [0, -0.1, 3, 9], [0, 0, 0, 1]])


@pytest.mark.parametrize("codes", ["RAS", "LPS", "SRA", "PIL"])
def test_every_orientation_reads_alike_and_a_mask_goes_back_to_it(tmp_path, codes):
    source = save_volume(tmp_path / "image.nii.gz", IMAGE, codes=codes, affine=OBLIQUE)
    truth = save_volume(tmp_path / "labels.nii", LABELS, codes=codes, affine=OBLIQUE)
    image, grid = read_image([source])
    assert np.array_equal(image[0], IMAGE) and np.allclose(grid.affine, OBLIQUE, atol=1e-5)
    write_mask(tmp_path / "mask.nii.gz", LABELS.astype(np.uint8), grid)
    mask = nibabel.load(tmp_path / "mask.nii.gz")
    assert np.array_equal(mask.dataobj, nibabel.load(truth).dataobj)
    assert np.array_equal(mask.affine, nibabel.load(source).affine)


@pytest.mark.parametrize("kind", [nibabel.Nifti1Image, nibabel.Nifti2Image])
@pytest.mark.parametrize(("qform", "sform"), [(0, 0), (1, 0), (1, 4)])
def test_a_mask_keeps_the_geometry_of_the_header_and_nothing_else(tmp_path, kind, qform, sform):
    source = kind(np.stack([IMAGE, -IMAGE], -1), None, dtype=np.int16)
    source.set_qform(np.diag([-500, 250, 1000, 1.0]), qform)
    source.set_sform(np.diag([500, -250, 1000, 1.0]), sform)
    source.header.set_xyzt_units("micron")
    source.header["descrip"], source.header["cal_max"] = "Jane Doe", 900
    nibabel.save(source, tmp_path / "image.nii")
    image, grid = read_image([tmp_path / "image.nii"])
    assert grid.spacing == (0.5, 0.25, 1.0) and np.allclose(image[0], -image[1], atol=1e-3)
    write_mask(tmp_path / "mask.nii.gz", (image[0] > 0.5).astype(np.uint8), grid)
    source, mask = (nibabel.load(tmp_path / name) for name in ("image.nii", "mask.nii.gz"))
    assert np.array_equal(mask.dataobj, LABELS > 0) and np.array_equal(mask.affine, source.affine)
    assert np.array_equal(mask.get_qform(), source.get_qform())
    assert [mask.header[key] for key in ("qform_code", "sform_code", "descrip", "cal_max")] == [qform, sform, b"", 0]


def test_labels_pair_up_by_position_or_else_as_stored(tmp_path):
    grid = read_image([save_volume(tmp_path / "image.nii", IMAGE, (1, 2, 3), "LPS")])[1]
    turned = save_volume(tmp_path / "turned.nii", LABELS.astype(np.float32), (1, 2, 3), "SRA")
    no_header = save_volume(tmp_path / "plain.nii", LABELS[::-1, ::-1, :, None])
    assert all(np.array_equal(read_labels(path, grid), LABELS) for path in (turned, no_header))


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        (LABELS / 2, "holds fractions"),
        (LABELS * np.nan, "no class numbers"),
        (LABELS * 1e6, "no class numbers"),
        (LABELS[1:], "is 11x14x10, and its image 12x14x10"),
        (np.stack([LABELS] * 2, -1), "has 2 channels"),
        (LABELS.astype(np.complex64), "not a number for each voxel"),
    ],
)
def test_bad_labels_are_named(tmp_path, labels, cause):
    grid = read_image([save_volume(tmp_path / "image.nii", IMAGE)])[1]
    with pytest.raises(UnreadableVolume, match=f"bad.nii .*{cause}"):
        read_labels(save_volume(tmp_path / "bad.nii", labels), grid)


def with_header(whole, **fields):
    header = nibabel.Nifti1Header(whole[:348])
    for key, value in fields.items():
        header[key] = value
    return gzip.compress(header.binaryblock + whole[348:])


@pytest.mark.parametrize(
    "damage",
    [
        lambda whole: b"",
        lambda whole: whole,
        lambda whole: gzip.compress(whole)[:-900],
        lambda whole: gzip.compress(whole[:-900]),
        lambda whole: gzip.compress(b"<html>" * 99),
        lambda whole: with_header(whole, dim=[3, 30000, 30000, 30000, 1, 1, 1, 1]),
        lambda whole: with_header(whole, dim=[3, 12, -14, 10, 1, 1, 1, 1]),
        lambda whole: with_header(whole, datatype=999),
        lambda whole: with_header(whole, srow_x=0),
        lambda whole: with_header(whole, srow_x=np.nan),
    ],
)
def test_a_damaged_file_is_named(tmp_path, damage):
    (bad := tmp_path / "bad.nii.gz").write_bytes(damage(save_volume(tmp_path / "good.nii", IMAGE).read_bytes()))
    with pytest.raises(UnreadableVolume, match=r"bad\.nii\.gz"):
        read_image([bad])


def test_slices_show_the_right_on_the_right_and_the_top_up():
    mask = np.zeros((8, 8, 4), np.uint8)
    mask[6:, 6:, 3:] = 1
    sheet = np.asarray(draw_slices(np.zeros((5, 5, 5)), {"mask": mask}, [8, 8, 8], 2, "")).any(-1)[22:-4]
    for panel in np.split(sheet, 3, axis=1):
        assert panel[:64, 192:256].all() and panel.sum() == 64 * 64
