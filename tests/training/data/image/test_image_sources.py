"""Class folders, label lists, ImageNet's layout and shards. An image's shade of grey says which one it is."""

import io
import json
import logging
import shutil
import tarfile
import tracemalloc
from pathlib import Path

import pytest
import timm
import torch
import yaml
from PIL import Image
from widekernel.cli.main import main
from widekernel.models import read_checkpoint
from widekernel.training.config.overrides import compose
from widekernel.training.config.schema import TrainConfig
from widekernel.training.data.image import shards
from widekernel.training.data.image.images import PreprocessedImages, read_splits
from widekernel.training.data.image.preprocessing import Preprocess, resolve_preprocessing
from widekernel.training.evaluate import evaluate
from widekernel.training.train import train

SOURCES = ("folder", "csv", "imagenet", "webdataset")


@pytest.fixture(scope="module")
def configs():
    return {name: compose("train", TrainConfig, {"data": name}).data for name in SOURCES}


@pytest.fixture
def read(configs, caplog):
    caplog.set_level(logging.INFO)

    def run(name, root, class_names=None, for_training=True, **keys):
        config = type(configs[name])(**vars(configs[name]) | {"root": str(root)} | keys)
        return read_splits(config, class_names, for_training)

    return run


def png(shade):
    content = io.BytesIO()
    Image.new("L", (8, 8), shade).save(content, "PNG")
    return content.getvalue()


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(png(content) if isinstance(content, int) else content)
    return root


def contents(splits, split="validation"):
    images = getattr(splits, split)
    return [(image.getpixel((0, 0))[0], splits.class_names[label]) for image, label in images]


def write_shard(path, files):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as archive:
        for name, content in files.items():
            content = png(content) if isinstance(content, int) else content
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def samples(shades):
    return {name: value for i in shades for name, value in ((f"{i}.cls", b"%d" % (i % 2)), (f"{i}.png", png(i)))}


@pytest.mark.parametrize("name", ["val", "valid", "validation", "test", "Val"])
@pytest.mark.parametrize("source", ["folder", "imagenet"])
def test_one_class_map_serves_both_splits(read, tmp_path, source, name):
    files = {"train/1/a.png": 1, "train/2/a.png": 2, "train/10/a.png": 3, f"{name}/1/a.png": 4, f"{name}/10/a.PNG": 5}
    litter = ["train/1/.DS_Store", "train/1/._a.png", "train/2/Thumbs.db", "train/.ipynb_checkpoints/a.png"]
    write(tmp_path, files | dict.fromkeys(litter, b"litter"))
    (tmp_path / "train" / "empty").mkdir()
    splits = read(source, tmp_path)
    assert splits.class_names == ["1", "2", "10"]
    assert contents(splits, "train") == [(1, "1"), (2, "2"), (3, "10")]
    assert contents(splits) == [(4, "1"), (5, "10")]
    assert not splits.unreadable


def test_a_folder_with_no_split(read, tmp_path, caplog):
    root = write(tmp_path / "data", {f"{'valid' if i < 20 else 'invalid'}/deep/{i}.png": i for i in range(50)})
    splits = read("folder", root)
    assert "holding out a tenth of each class (5 of 50 images), with a fixed seed" in caplog.text
    held = contents(splits)
    assert [label for _, label in held] == ["invalid"] * 3 + ["valid"] * 2
    assert sorted(shade for shade, _ in held + contents(splits, "train")) == list(range(50))
    moved = root.rename(tmp_path / "moved")
    assert contents(read("folder", moved, for_training=False, held_out=True)) == held
    assert len(read("folder", moved, for_training=False).validation) == 50


def test_an_unlabelled_test_folder_is_not_the_validation_split(read, tmp_path, caplog):
    write(tmp_path, {f"train/{i % 2}/{i}.png": i for i in range(4)} | {"test/9.png": 9})
    assert len(read("folder", tmp_path).validation) == 2
    assert "test has no class folders" in caplog.text


def test_a_run_inside_the_data_is_no_class(quick, read, tmp_path):
    write(tmp_path, {f"{name}/{i}.png": i for name in "ab" for i in range(3)})
    train([*quick, "data=folder", "data.root=.", "data.num_workers=0"])
    assert list(tmp_path.glob("outputs/*/confusion.png"))
    assert read("folder", tmp_path).class_names == ["a", "b"]


def test_a_class_may_be_called_train(read, tmp_path):
    write(tmp_path, {f"{name}/{i}.png": i for name in ("bus", "train") for i in range(2)})
    assert read("folder", tmp_path).class_names == ["bus", "train"]
    (tmp_path / "bus").rename(tmp_path / "test1")
    with pytest.raises(ValueError, match="no class folders"):
        read("folder", tmp_path)


def test_splits_under_other_names_get_a_warning(read, tmp_path, caplog):
    write(tmp_path, {f"{split}/{name}/1.png": 1 for split in ("seg_train", "seg_test") for name in "ab"})
    read("folder", tmp_path)
    assert "taking seg_test, seg_train for classes" in caplog.text


def test_evaluation_matches_classes_by_name(read, tmp_path):
    write(tmp_path, {"cafe\u0301/1.png": 1})
    assert read("folder", tmp_path, ["bar", "caf\u00e9"], for_training=False).validation.labels.tolist() == [1]
    with pytest.raises(ValueError, match="does not know: café; it knows bar, pub"):
        read("folder", tmp_path, ["bar", "pub"], for_training=False)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a/1.png": b"", "b/1.png": b""}, r"no labelled images.*2 file\(s\) cannot be read.*1\.png is empty"),
        ({"1.png": 1}, "no class folders.*data=csv"),
        ({"a/1.png": 1, "a/2.png": 2}, "two classes or more"),
        ({"a/1.png": 1, "b/2.png": 2}, "no class with two images"),
        ({"val/a/1.png": 1}, "no train/"),
        ({"train/a/1.png": 1, "train/b/1.png": 1, "val/c/1.png": 1}, "none of the validation classes"),
    ],
)
def test_folders_that_cannot_train_say_why(read, tmp_path, files, message):
    with pytest.raises(ValueError, match=message):
        read("folder", write(tmp_path, files))


def test_imagenet_with_unsorted_validation_images_is_refused(read, tmp_path):
    with pytest.raises(ValueError, match="a folder per synset"):
        read("imagenet", write(tmp_path, {"train/n01/1.png": 1, "val/2.png": 2}))


IMAGES = {"my pets/1.png": 1, "my pets/é, 2.png": 2}


@pytest.mark.parametrize(
    "text",
    [
        'path,label\nmy pets/1.png,cat\n"my pets/é, 2.png",big dog\n',
        'my pets/1.png,cat\n"my pets/é, 2.png",big dog',
        "\ufeffpath;label\r\nmy pets/1.png;cat\r\nmy pets/é, 2.png;big dog\r\n;\r\n",
        "\ufeffmy pets\\1.png;cat\r\nmy pets\\e\u0301, 2.png;big dog\r\n",
        "cat\tmy pets/1.png\rbig dog\t./my pets/é, 2.png\r",
        'file, breed\n my pets/1.png , cat \n\n"my pets/é, 2.png", "big dog"\n',
        "sep=;\nMy pets;;\n;;\n;Bild;Tier\n0;my pets/1.png;cat\n1;my pets/é, 2.png;big dog\n",
        "id;Class Name;image;note\n7;cat;my pets/1.png;a, b\n8;big dog;my pets/é, 2.png\n7;cat;my pets/1.png\n",
    ],
)
def test_label_lists_as_spreadsheets_save_them(read, tmp_path, text):
    write(tmp_path, IMAGES | {"labels.csv": text.encode()})
    splits = read("csv", tmp_path / "labels.csv", for_training=False)
    assert (contents(splits), splits.unreadable) == ([(1, "cat"), (2, "big dog")], [])


def test_labels_that_look_alike_get_a_warning(read, tmp_path, caplog):
    write(tmp_path, {f"{i}.png": i for i in range(3)} | {"a.csv": b"0.png,cat\n1.png,cat\n2.png,Cat.\n"})
    assert read("csv", tmp_path).class_names == ["cat", "Cat."]
    assert "look alike are kept apart: Cat. and cat" in caplog.text


def test_bad_rows_are_named_by_line(read, tmp_path):
    text = b"0.pdf,1\n1.png,1.0\ngone.png,2\n2.png,\n,2\n3.png,#N/A\n"
    splits = read("csv", write(tmp_path, {"1.png": 1, "2.png": 2, "3.png": 3, "a.csv": text}), for_training=False)
    assert contents(splits) == [(1, "1.0")]
    causes = ["1: there is no file 0.pdf", "3: there is no file gone.png", "4: 2.png has no label", "5: no file", "6: "]
    assert all(f"line {cause}" in problem for cause, problem in zip(causes, splits.unreadable, strict=True))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"", "names no images"),
        (b"1.png\n2.png\n", "has no labels"),
        (b"id,file\n0,1.png\n1,2.png\n", "has no labels"),
        (b"1.png,caf\xe9\n", "line 1 is not UTF-8"),
        (b"file,kind,age\n1.png,cat,3\n", r"data.label_column.*\(kind\) or column 3 \(age\)"),
        (b"1.png,cat\n2.png,dog, big\n", "line 2 has 3 cells"),
        (b'1.png,"cat\n2.png,dog\n', "line 1 opens a quote"),
        (b"1.png,cat\n1.png,dog\n", "line 2 labels 1.png 'dog', but line 1 'cat'"),
        (b"path,label,split\n1.png,cat,trian\n", "line 2: the split must be"),
        (b"3.png,cat\n", "data.images=DIR"),
    ],
)
def test_lists_that_could_be_misread_are_refused(read, tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read("csv", write(tmp_path, {"1.png": 1, "2.png": 2, "a.csv": text}))


@pytest.mark.parametrize(
    "lists",
    [
        {"train.csv": b"f,age,kind\n1.png,3,a\n2.png,4,b\n", "valid.csv": b"f,age,kind\n3.png,5,b\n"},
        {"all.csv": b"f,age,kind,Split\n1.png,3,a,train\n3.png,5,b,Val\n2.png,4,b,train\n4.png,6,a,test\n"},
    ],
)
def test_splits_of_label_lists(read, tmp_path, lists):
    write(tmp_path, {f"images/{i}.png": i for i in range(5)} | lists)
    splits = read("csv", tmp_path, images=str(tmp_path / "images"), label_column="kind")
    assert (contents(splits, "train"), contents(splits)) == ([(1, "a"), (2, "b")], [(3, "b")])


@pytest.mark.parametrize(
    "names",
    [("pets-train-0.tar", "pets-train-1.tar", "pets-validation-0.tar"), ("train/0.tar", "train/1.tar", "val/0.tar")],
)
def test_shards_are_found_by_name(read, tmp_path, names):
    for name, shades in zip(names, ([0, 1], [2], [3, 4]), strict=True):
        write_shard(tmp_path / name, samples(shades) | {"._9.png": b"litter"})
    splits = read("webdataset", tmp_path)
    assert (contents(splits, "train"), contents(splits)) == ([(0, "0"), (1, "1"), (2, "0")], [(3, "1"), (4, "0")])


@pytest.mark.parametrize("alt_label", ["", "other"])
@pytest.mark.parametrize("info", ["_info.json", "_info.yaml"])
def test_shards_give_what_timm_reads_from_them(read, tmp_path, info, alt_label):
    pytest.importorskip("webdataset")
    files = {}
    for i, label in enumerate([b"0", b"001", b"1\n", b"+7", b"7"]):
        others = {"seg.png": 99, "tif": 98, "png": i, "cls": label, "json": b'{"other": %d.0}' % (i + 3)}
        files |= {f"../{i}.{suffix}": content for suffix, content in others.items()}
    write_shard(tmp_path / "a.tar", files)
    split = {"name": "val", "filenames": ["a.tar"], "shard_lengths": [5], "num_samples": 5, "alt_label": alt_label}
    (tmp_path / "_info.json").write_text(json.dumps({"splits": {"val": split}}))
    expected = list(timm.data.create_dataset("wds/", str(tmp_path), "val"))
    assert len(expected) == 5
    if info == "_info.yaml":
        (tmp_path / "_info.json").unlink()
        (tmp_path / info).write_text(yaml.safe_dump({"splits": {"val": split}}))
    ours = contents(read("webdataset", tmp_path, for_training=False))
    assert ours == [(image.getpixel((0, 0))[0], str(label)) for image, label in expected]


def test_a_label_in_a_nested_field(read, tmp_path):
    records = [b'{"a": {"b": 4}}', b'{"a/b": 5}', b'{"a": {"b": -2}}', b'{"a": 1}']
    files = {f"{i}.{kind}": content for i in range(4) for kind, content in (("png", i), ("json", records[i]))}
    write_shard(tmp_path / "a.tar", files)
    (tmp_path / "_info.json").write_text(json.dumps({"splits": {"val": {"filenames": ["a.tar"], "alt_label": "a/b"}}}))
    splits = read("webdataset", tmp_path, for_training=False)
    assert (contents(splits), len(splits.unreadable)) == ([(0, "4"), (1, "5")], 2)


@pytest.mark.parametrize("damage", ["in an image", "between samples", "header"])
def test_a_damaged_shard_is_named(read, tmp_path, damage):
    path = write_shard(tmp_path / "a.tar", samples(range(4)))
    whole, third = path.read_bytes(), 2 * 2048
    cuts = {"in an image": whole[: third + 1540], "between samples": whole[:third]}
    path.write_bytes(cuts.get(damage, whole[:third] + b"x" * 512 + whole[third + 512 :]))
    splits = read("webdataset", tmp_path, for_training=False)
    assert contents(splits) == [(0, "0"), (1, "1")]
    assert "a.tar is truncated, damaged or no tar file: it ends after 2 sample(s)" in splits.unreadable[-1]


def test_json_labels_and_samples_without_a_label(read, tmp_path):
    path = write_shard(tmp_path / "a.tar", {"1.png": 1, "1.json": b'{"label": "cat"}', "2.png": 2, "3.cls": b"1"})
    splits = read("webdataset", path, for_training=False)
    assert contents(splits) == [(1, "cat")]
    assert [problem.split()[0] for problem in splits.unreadable] == ["2.png", "3.cls"]


def test_the_index_of_a_large_shard_is_kept_until_it_changes(read, tmp_path, monkeypatch):
    monkeypatch.setenv("WIDEKERNEL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(shards, "_CACHED_FROM", 0)
    indexed, index = [], shards._index
    monkeypatch.setattr(shards, "_index", lambda *arguments: indexed.append(arguments) or index(*arguments))
    path = write_shard(tmp_path / "a.tar", samples(range(2)))
    for _ in range(2):
        assert contents(read("webdataset", path, for_training=False)) == [(0, "0"), (1, "1")]
    assert len(indexed) == 1
    write_shard(path, samples(range(9)))
    assert len(read("webdataset", path, for_training=False).validation) == 9


def test_the_index_holds_no_python_object_per_image(read, tmp_path):
    write_shard(tmp_path / "a.tar", {f"{i}.{kind}": b"%d" % (i % 2) for i in range(500) for kind in ("cls", "png")})
    read("webdataset", tmp_path)
    tracemalloc.start()
    try:
        splits = read("webdataset", tmp_path)
        blocks = len(tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/data/*.py")]).traces)
    finally:
        tracemalloc.stop()
    assert blocks < len(splits.train) / 2


@pytest.mark.parametrize(
    "name",
    ["resnet18.a1_in1k", "convnext_tiny.fb_in22k_ft_in1k_384", "mobilevit_xxs.cvnets_in1k", "xception41.tf_in1k"],
)
def test_evaluation_preprocesses_as_timm_does(configs, name):
    with torch.device("meta"):
        model = timm.create_model(name)
    image = Image.merge("RGB", [Image.effect_noise((150, 97), 60) for _ in range(3)])
    expected = timm.data.create_transform(**timm.data.resolve_model_data_config(model))(image)
    assert torch.equal(Preprocess(resolve_preprocessing(model, configs["folder"], None))(image), expected)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("keys", [{"auto_augment": "rand-m9-mstd0.5-inc1"}, {"color_jitter": 0.4}])
def test_augmentation_keys_take_effect(read, configs, tmp_path, channels, keys):
    images = read("folder", write(tmp_path, {"a/1.png": 100}), for_training=False).validation
    settings = {"input_size": [channels, 8, 8], "mean": [0.5] * channels, "std": [0.5] * channels}

    def outcomes(config):
        data = PreprocessedImages(images, Preprocess(settings | {"interpolation": "bicubic"}, config))
        return {data[0][0].sum().item() for _ in range(200)}

    plain = configs["folder"]
    assert len(outcomes(plain)) == 1
    assert len(outcomes(type(plain)(**vars(plain) | keys))) > 5


def test_a_misspelt_policy_names_its_key(refusal):
    assert "data.auto_augment" in refusal("train", "data=folder", "data.auto_augment=randaugment-9")


def test_a_messy_folder_trains_and_is_scored_again(quick, tmp_path, capsys):
    files = {f"{label}/{i}.png": 60 * number + i for number, label in enumerate("abc") for i in range(10)}
    root = write(tmp_path / "my data [é]=1", files | {"a/empty.png": b"", "b/cut.png": png(7)[:45]})
    settings = [*quick, "data=folder", f"data.root={root}", "data.num_workers=0"]
    trained = train([*settings, "output_dir=run"])
    output = capsys.readouterr().out
    assert trained["unreadable"] == 2
    assert "empty.png is empty" in output and "cut.png" in output
    assert read_checkpoint("run/checkpoints/best.ckpt").description.class_names == ["a", "b", "c"]

    scoring = ["checkpoint=run/checkpoints/best.ckpt", "trainer.accelerator=cpu", "data.num_workers=0"]
    again = evaluate(scoring)
    assert (again["samples"], again["top1"]) == (trained["samples"], trained["top1"])
    shutil.copytree(root / "b", tmp_path / "some" / "b")
    some = evaluate([*scoring, "data=folder", "data.root=some"])
    assert (some["samples"], some["unreadable"]) == (10, 1)


def test_names_stay_text_in_the_terminal_and_the_log(quick, tmp_path, capsys):
    files = {f"{name}/{i}.png": i for name in ("red\x1b[31m\nx", "猫\u3000é") for i in range(6)}
    root = write(tmp_path / "data", files | {"猫\u3000é/\x1b[2J\udce9.png": b"junk", "猫\u3000é/a\rb.png": b""})
    train([*quick, "data=folder", f"data.root={root}", "data.num_workers=0", "output_dir=run"])
    assert main(["predict", "run/checkpoints/best.ckpt", str(root), "--device", "cpu"]) == 0
    printed = capsys.readouterr()
    for text in (printed.out, printed.err, Path("run/run.log").read_bytes().decode()):
        assert all(name in text for name in ("猫\u3000é/\\x1b[2J\\udce9.png", "a\\rb.png"))
        assert not any(control in text for control in ("\x1b", "\r", "Traceback"))
    assert "\nred\\x1b[31m\\nx  " in printed.out


def test_unreadable_files_from_before_a_resume_still_count(quick, tmp_path):
    files = {f"{split}/{name}/{i}.png": i for split in ("train", "val") for name in "ab" for i in range(2)}
    root = write(tmp_path / "data", files | {"train/a/bad.png": b"junk", "train/b/empty.png": b""})
    settings = [*quick, "data=folder", f"data.root={root}", "data.num_workers=0", "output_dir=run", "resume=true"]
    assert [train(settings)["unreadable"] for _ in range(2)] == [2, 2]
    moved = root.rename(tmp_path / "moved")
    assert train([*settings, f"data.root={moved}", "trainer.max_epochs=2"])["unreadable"] == 2
