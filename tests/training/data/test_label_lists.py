"""What a label list is taken to mean, and what is said about it. test_image_sources.py has the forms of its file."""

import logging
from pathlib import Path

import pytest
from widekernel.errors import InputError
from widekernel.training.data.catalogue import IMAGES, make_splits
from widekernel.training.data.label_checks import warn_of_odd_classes
from widekernel.training.data.label_lists import read_label_lists
from widekernel.training.data.video.stored_videos import VIDEOS
from widekernel.training.data.video.video_lists import VideoListParser

FILES = [f"{folder}{number}.png" for folder in ("", "red/", "blue/") for number in "123"]


@pytest.fixture
def read(tmp_path, caplog):
    caplog.set_level(logging.INFO)

    def run(label_column=None, path_column=None, files=FILES, **lists):
        for name, text in (dict.fromkeys(files, "x") | {f"{name}.txt": text for name, text in lists.items()}).items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
        medium, parse = (IMAGES, None) if files[0].endswith(".png") else (VIDEOS, VideoListParser(None, path_column))
        return read_label_lists(tmp_path, "train", None, label_column, medium, parse, path_column)

    return run


def labels(entries):
    return [(Path(entry.path).name, entry.label) for entry in entries]


@pytest.mark.parametrize("path_column", ["Image", "2"])
def test_a_key_chooses_among_columns_of_paths(read, caplog, path_column):
    text = "mask,image,kind\n1.png,2.png,cat\n"
    with pytest.raises(InputError, match=r"data.path_column.*column 1 \(mask\) or column 2 \(image\)"):
        read(all=text)
    assert labels(read(path_column=path_column, all=text).train) == [("2.png", "cat")]
    assert "paths from column 2 (image), labels from column 3 (kind)" in caplog.text


def test_videos_take_that_key_too(read):
    catalogue = read(path_column="2", files=["a.mp4", "b.mp4"], all="depth,colour,label\na.mp4,b.mp4,run\n")
    assert labels(catalogue.train) == [("b.mp4", "run")]


@pytest.mark.parametrize(
    ("text", "keys", "message"),
    [
        ("file,label,class\n1.png,0,cat\n", {}, r"data.label_column.*\(label\) or column 3 \(class\)"),
        ("file,kind,kind\n1.png,a,b\n", {"label_column": "kind"}, "column 2 .* or column 3"),
        ("file,label\n1.png,cat\n", {"path_column": "name"}, "no data.path_column 'name': its columns are file, label"),
        ("file,label\n1.png,cat\n", {"label_column": "file"}, "cannot hold both"),
        ("1.png,cat\n2.png;dog\n3.png,cat\n", {}, "line 2 has 1 cell"),
        ("file,age,label\n1.png,3,cat\n2.png,dog\n", {}, "line 3 has 2 cell"),
        ('1.png,cat\n2.png,"big" dog\n', {}, "line 2 has a quote"),
        ('1.png,cat\n2.png,"dog\n', {}, "line 2 has a quote"),
        ("file,label\nred/1.png,\nblue/2.png,\n", {}, "has no labels"),
        ("red/1.png\nred/2.png\n", {}, "has no labels"),
    ],
)
def test_what_would_be_a_guess_is_refused(read, text, keys, message):
    with pytest.raises(InputError, match=message):
        read(**keys, all=text)


def test_labels_stay_as_typed(read):
    for typed in (["1.0", "2.0", "1"], ["007", "7", "1.000"], ['5" nail', "NA", "1.10"]):
        text = "".join(f'"{number}.png" , {label}\n' for number, label in enumerate(typed, 1))
        assert [entry.label for entry in read(all=text).train] == typed


def test_a_whole_number_is_matched_across_lists_and_to_a_checkpoint(read):
    catalogue = read(train="1.png,1.0\n2.png,2.0\n", val="3.png,2\n")
    splits = make_splits(catalogue, "train", None)
    assert (splits.class_names, splits.validation.labels.tolist()) == (["1.0", "2.0"], [1])
    assert splits.spelt_as(["1", "2"]).class_names == ["1", "2"] != splits.spelt_as(["1", "3"]).class_names
    assert make_splits(catalogue, "validate", ["2", "1"]).validation.labels.tolist() == [0]


def test_food_101_gives_neither_labels_nor_suffixes(read, caplog):
    catalogue = read(train="red/1\nblue\\1\nred/9\n", test="blue/2\n", classes="red\nblue\n")
    assert labels(catalogue.train + catalogue.validation) == [("1.png", "red"), ("1.png", "blue"), ("2.png", "blue")]
    assert "taking the folder" in caplog.text and "line 3: there is no file red/9" in catalogue.problems[0]


def test_ucf101_numbers_only_its_training_list(read):
    files = ["red/1.avi", "blue/1.avi", "blue/2.avi"]
    catalogue = read(files=files, trainlist01="red/1.avi 1\r\nblue/1.avi 2\r\n", testlist01="blue/2.avi\r\n", other="")
    assert labels(catalogue.validation) == [("2.avi", "2")]


def test_folders_that_do_not_tell_the_class_are_not_scored(read, caplog):
    assert read(train="red/1.png,a\nred/2.png,b\n", test="red/3.png\n").validation is None
    assert "cannot be scored" in caplog.text


def test_a_name_without_its_suffix_must_fit_one_file(read):
    assert labels(read(all="id,breed\n1,cat\n2,dog\n").train) == [("1.png", "cat"), ("2.png", "dog")]
    with pytest.raises(InputError, match=r"line 3: 2 could be .*2\.jpg or .*2\.png"):
        read(files=[*FILES, "2.jpg"])


@pytest.mark.parametrize(
    ("names", "samples", "warning"),
    [
        *((["cat", "dog", mark], 99, "missing label") for mark in ("NA", "nan", "NULL", "#NV", "#NUM!", "#ZAHL!")),
        (["cat", "cat;dog"], 99, "several tags"),
        (["rust", "scab", "scab rust"], 99, "several tags"),
        (["['a']", "['a', 'b']"], 99, "several tags"),
        (["a,b", "a,c", "b,c", "a,b,c"], 99, "several tags"),
        ([f"{number / 7:.2f}" for number in range(20)], 999, "measurements"),
        *(([form.format(each / 7) for each in range(20)], 999, "measurements") for form in ("{:.1f} kg", "${:.2f}")),
        ([f"{number}{letter}" for number in range(9) for letter in "ab"], 999, None),
        ([str(number) for number in range(332)], 332, "332 classes for 332 samples"),
        ([f"name{number}" for number in range(20)], 30, "the right labels"),
        (["big dog", "small dog", "big cat", "Ford, Focus", "Ford, Fiesta", "T-shirt/top", "#1", "none"], 99, None),
        (["dog", "hot dog", "0.5", "1.5"], 4, None),
        ([f"{number}.0" for number in range(100)], 999, None),
    ],
)
def test_labels_that_are_probably_no_classes_get_a_warning(caplog, names, samples, warning):
    warn_of_odd_classes(names, samples)
    assert [warning in message for message in caplog.messages] == [True] * bool(warning)


def test_training_gives_those_warnings(read, caplog):
    make_splits(read(all="1.png,cat\n2.png,cat\n3.png,NA\n"), "train", None)
    assert "NA: taken for a class" in caplog.text


def test_a_space_may_stand_before_the_label(read):
    catalogue = read(files=[*FILES, "my 4.png"], all="red/1.png 007\r\n\r\nmy 4.png  1\r\n")
    assert labels(catalogue.train) == [("1.png", "007"), ("my 4.png", "1")]
    with pytest.raises(InputError, match="line 3 has 1 cell"):
        read(all="1.png 0\n2.png 1\n3.png\n")
