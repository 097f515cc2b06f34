import json

import numpy as np
import pytest
from volume_files import boxes, describe, save_cases, save_volume
from widekernel.errors import InputError
from widekernel.training.data.volume.dataset_json import read_dataset_json
from widekernel.training.data.volume.layouts import find_cases


def names(cases):
    return [case.name for case in cases]


@pytest.mark.parametrize(
    ("images", "labels", "splits"),
    [
        ("images{}/%s_0000.nii.gz", "labels{}/%s.nii.gz", ("Tr", "Ts")),
        ("{}/images/%s.nii", "{}/masks/%s_mask.NII.GZ", ("train", "val")),
        ("Images/{}/%s.nii.gz", "annotations/{}/%s_seg.nii", ("training", "validation")),
    ],
)
def test_splits_are_found(tmp_path, images, labels, splits):
    for first, split in zip((0, 2), splits, strict=True):
        save_cases(tmp_path, 2, *(each.format(split) % "{}" for each in (images, labels)), first=first)
    cases = find_cases(tmp_path, "train", 0.1)
    assert (names(cases.train), names(cases.validation)) == (["case0", "case1"], ["case2", "case3"])
    assert not cases.problems and find_cases(tmp_path, "score", 0.1).validation == cases.validation


def test_a_root_with_no_split_holds_some_out_and_is_scored_whole(tmp_path, caplog):
    caplog.set_level("INFO", "widekernel")
    save_cases(tmp_path, 4, "imagesTr/{}.nii.gz", "labelsTr/{}.nii.gz")
    for name in ("imagesTr/._case0.nii.gz", "labelsTr/._case0.nii.gz", "imagesTs/new.nii.gz", "imagesTr/lone.nii"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(b"\0\5\26\7")
    cases = find_cases(tmp_path, "train", 0.25)
    assert sorted(names(cases.train + cases.validation)) == names(find_cases(tmp_path, "score", 0.25).validation)
    assert find_cases(tmp_path, "validate", 0.25).validation == cases.validation
    assert "holding out 1 of 4" in caplog.text
    assert cases.problems == [f"{tmp_path}/imagesTr/lone.nii has no labels in {tmp_path}/labelsTr"]


def test_four_digits_are_channels_only_where_the_labels_lack_them(tmp_path):
    image, labels = boxes(0)
    for name in ("a_0000", "a_0001", "b_0000", "b_0001"):
        save_volume(tmp_path / f"images/{name}.nii", image)
    for name in ("a", "b_0000", "b_0001"):
        save_volume(tmp_path / f"labels/{name}.nii", labels)
    found = {case.name: [path.stem for path in case.images] for case in find_cases(tmp_path, "score", 0.1).validation}
    assert found == {"a": ["a_0000", "a_0001"], "b_0000": ["b_0000"], "b_0001": ["b_0001"]}


def test_a_list_may_name_the_files_as_they_were(tmp_path):
    save_cases(tmp_path, 3, "imagesTr/{}_0000.nii.gz", "labelsTr/{}.nii")
    listed = [
        {"image": f".\\imagesTr\\case{at}.nii.gz", "label": f"labelsTr/case{at}.nii.gz"} for at in (0, 1, 1, 7, 2)
    ]
    describe(tmp_path, training=listed[:4], validation=listed[4:], test=["./imagesTs/x.nii.gz"])
    cases = find_cases(tmp_path, "train", 0.1)
    assert (names(cases.train), names(cases.validation)) == (["case0", "case1"], ["case2"])
    assert len(cases.problems) == 1 and "case7.nii.gz is listed in dataset.json" in cases.problems[0]


@pytest.mark.parametrize("ending", ["", "Tr"])
def test_a_validation_list_takes_its_volumes_out_of_training(tmp_path, ending):
    save_cases(tmp_path, 3, f"images{ending}/é{{}}.nii", f"labels{ending}/e\u0301{{}}.nii")  # as macOS spells it
    describe(tmp_path, validation=[{"image": f"images{ending}/écase1.nii", "label": f"labels{ending}/écase1.nii"}])
    cases = find_cases(tmp_path, "train", 0.1)
    assert (names(cases.train), names(cases.validation)) == (["écase0", "écase2"], ["écase1"])


def test_volumes_that_the_list_lacks_are_named(tmp_path, caplog):
    save_cases(tmp_path, 3, "imagesTr/{}.nii", "labelsTr/{}.nii")
    describe(
        tmp_path, training=[{"image": f"./imagesTr/case{n}.nii", "label": f"./labelsTr/case{n}.nii"} for n in "01"]
    )
    find_cases(tmp_path, "train", 0.1)
    assert "dataset.json does not list: case2" in caplog.text


def test_a_root_with_too_little_says_what_it_needs(tmp_path):
    with pytest.raises(InputError, match="needs imagesTr/ beside labelsTr/"):
        find_cases(tmp_path, "train", 0.1)
    save_cases(tmp_path, 1)
    with pytest.raises(InputError, match="one labelled volume"):
        find_cases(tmp_path, "train", 0.1)
    save_volume(tmp_path / "other/images/a.nii", np.ones((2, 2, 2)))
    (tmp_path / "other/labels").mkdir()
    with pytest.raises(InputError, match=r"a\.nii has no labels"):
        find_cases(tmp_path / "other", "train", 0.1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "facts",
    [
        {"modality": {"1": "ADC", "0": "T2"}, "labels": {"0": "background", "2": "rein", "1": "côlon"}},
        {"channel_names": {"0": "T2", "1": "ADC"}, "labels": {"background": 0, "côlon": "1", "rein": [2], "ignore": 3}},
        {"Modality": ["T2", "ADC"], "Labels": ["background", " côlon ", "rein"], "file_ending": ".nii.gz"},
    ],
)
def test_every_kind_of_dataset_json(tmp_path, facts, encoding):
    (path := tmp_path / "dataset.json").write_text(json.dumps(facts, ensure_ascii=False), encoding)
    found = read_dataset_json(path)
    assert list(found.class_names.items()) == [(0, "background"), (1, "côlon"), (2, "rein")]
    assert found.modalities == ["T2", "ADC"] and found.ignored == facts.get("labels", {}).get("ignore")


def test_regions_fall_apart_into_their_labels(tmp_path, caplog):
    describe(tmp_path, labels={"background": 0, "whole": [1, 2, 3], "core": [2, 3], "enhancing": 3})
    found = read_dataset_json(tmp_path / "dataset.json").class_names
    assert list(found.values()) == ["background", "whole (1)", "core (2)", "enhancing"] and "regions" in caplog.text


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{\n"labels": {"0": "a",}}', "line 2 is not valid JSON"),
        ("[]", "must hold an object"),
        ("[" * 100_000, "nested too deeply"),
        ('{"labels": {"a": 1.5}}', "'a' needs a whole number"),
        ('{"labels": {"a": 1, "b": 1}}', "'b' has the value of 'a'"),
        ('{"labels": 3}', "must pair numbers with names"),
        ('{"training": [{"image": "a.nii"}]}', 'entry 1 of "training"'),
        ('{"file_ending": ".nrrd"}', "convert them to NIfTI"),
    ],
    ids=lambda value: value[:24],
)
def test_a_wrong_dataset_json_is_named(tmp_path, text, cause):
    (tmp_path / "dataset.json").write_text(text)
    with pytest.raises(InputError, match=f"dataset.json.* {cause}"):
        read_dataset_json(tmp_path / "dataset.json")
