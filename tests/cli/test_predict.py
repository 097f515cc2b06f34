import csv
import json

import pytest
import timm
import torch
from classifier_files import PREPROCESSING, TWO_STAGES, save_image, save_run_checkpoint, save_timm_weights
from PIL import Image
from widekernel import models
from widekernel.cli.main import main
from widekernel.media.files.spreadsheet import as_text
from widekernel.training.predict import predict


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = ["photos/1.png", "photos/2.JPG", "photos/10.webp", "photos/more [é]/a b.png"]
    for seed, name in enumerate(names):
        save_image(tmp_path / name, seed, (70 + 9 * seed, 90 - 9 * seed))
    (tmp_path / "photos/.DS_Store").write_text("x")
    (tmp_path / "photos/notes.txt").write_text("x")
    return names


@pytest.fixture
def model(tmp_path):
    return save_run_checkpoint(tmp_path / "best.ckpt", **TWO_STAGES)


def run_json(capsys, *arguments):
    assert main(["predict", *arguments, "--format", "json"]) == 0
    return json.loads(capsys.readouterr().out)


def assert_as_timm(entries, model, preprocessing, names, mode="RGB"):
    transform = timm.data.create_transform(**preprocessing)
    for entry in entries:
        want = model(transform(Image.open(entry["file"]).convert(mode))[None])[0].softmax(0).topk(min(5, len(names)))
        assert [guess["class"] for guess in entry["predictions"]] == [names[index] for index in want.indices]
        assert [guess["probability"] for guess in entry["predictions"]] == pytest.approx(want.values.tolist(), rel=1e-4)


@pytest.mark.parametrize("backend", ["auto", "custom"])
def test_our_checkpoint_brings_its_classes_and_preprocessing(model, files, device, backend, capsys):
    entries = run_json(capsys, "best.ckpt", "photos", "--batch-size", "3", "--device", device, "--backend", backend)
    assert [entry["file"] for entry in entries] == files
    assert_as_timm(entries, model, PREPROCESSING, ["cat", "dog", "émeu"])


@pytest.mark.parametrize("name", ["test_convnext.r160_in1k", "test_efficientnet.r160_in1k"])
def test_a_timm_file_gives_timms_predictions(name, device, capsys):
    model = save_timm_weights("weights.pth", name)
    entries = run_json(capsys, "weights.pth", "photos", "--model", name, "--device", device)
    imagenet = timm.data.ImageNetInfo()
    names = [imagenet.index_to_description(index) for index in range(1000)]
    assert len(entries) == 4
    assert_as_timm(entries, model, timm.data.resolve_model_data_config(model), names)


def test_a_grey_model_with_its_own_classes_and_size(tmp_path, capsys):
    model = save_timm_weights("weights.pth", "test_resnet", num_classes=2, in_chans=1)
    arguments = ["weights.pth", "photos/1.png", "--model", "test_resnet", "--image-size", "48"]
    grey = timm.data.resolve_model_data_config(model) | {"input_size": (1, 48, 48), "mean": [0.5], "std": [0.5]}
    assert_as_timm(run_json(capsys, *arguments), model, grey, ["0", "1"], "L")
    (tmp_path / "names.txt").write_bytes("\ufeffthé\r\ncafé noir\r\n\r\n".encode())
    assert_as_timm(run_json(capsys, *arguments, "--class-names", "names.txt"), model, grey, ["thé", "café noir"], "L")


def test_the_table_and_python_agree(model, capsys):
    (want,) = predict(models.load_classifier("best.ckpt"), "photos/1.png", top=2, device="cpu")
    assert main(["predict", "best.ckpt", "photos/1.png", "--top", "2", "--device", "cpu"]) == 0
    assert [line.split() for line in capsys.readouterr().out.splitlines()] == [
        ["file", "probability", "class"],
        ["photos/1.png", f"{want.probabilities[0]:.4f}", want.classes[0]],
        [f"{want.probabilities[1]:.4f}", want.classes[1]],
    ]


def test_names_stay_text_in_csv_and_exact_in_json(tmp_path, capsys):
    names = ["=1+1", "007", 'é, "b";\nc', "10"]
    save_run_checkpoint("best.ckpt", class_names=names, **TWO_STAGES)
    save_image(tmp_path / "@SUM(1).png", 0)
    assert main(["predict", "best.ckpt", "@SUM(1).png", "-o", "out.csv"]) == 0
    assert (tmp_path / "out.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    with open("out.csv", encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert {row["file"] for row in rows} == {"'@SUM(1).png"}
    assert {row["class"] for row in rows} == {"'=1+1", "'007", 'é, "b";\nc', "10"}
    assert [row["rank"] for row in rows] == ["1", "2", "3", "4"]
    assert sum(float(row["probability"]) for row in rows) == pytest.approx(1)
    assert {guess["class"] for guess in run_json(capsys, "best.ckpt", "@SUM(1).png")[0]["predictions"]} == set(names)


def test_which_names_a_spreadsheet_would_change():
    changed = ["=A1", " +x", "-1", "@a", "\tx", "'x", "007", "1e5", "1.10", "1-2", "3:30", "50%", "TRUE", "MARCH1"]
    assert [as_text(name) for name in [*changed, "1" * 16]] == [f"'{name}" for name in [*changed, "1" * 16]]
    kept = ["cat", "0", "10", "1.png", "2024-01-02.jpg", "n01440764", "a=b", "marmot", "T-shirt/top"]
    assert [as_text(name) for name in kept] == kept


def test_unreadable_images_are_named_and_counted(model, tmp_path, capsys):
    (tmp_path / "photos/0.jpg").touch()
    (tmp_path / "photos/3.png").write_bytes((tmp_path / "photos/1.png").read_bytes()[:500])
    assert main(["predict", "best.ckpt", "photos", "--format", "json", "--batch-size", "1"]) == 0
    out, err = capsys.readouterr()
    assert "0.jpg" in err and "3.png" in err and "4, unreadable: 2" in err
    assert [entry["file"] for entry in json.loads(out) if "error" in entry] == ["photos/0.jpg", "photos/3.png"]
    entries = run_json(capsys, "best.ckpt", "photos")
    assert_as_timm([entry for entry in entries if "error" not in entry], model, PREPROCESSING, ["cat", "dog", "émeu"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("best.ckpt nowhere", "nowhere does not exist"),
        ("best.ckpt empty", "holds no images"),
        ("best.ckpt photos/notes.txt", "no image could be read"),
        ("missing.ckpt photos", "missing.ckpt does not exist"),
        ("resnet-18 photos", "no model has that name"),
        ("replknet_nano photos", "no pretrained weights"),
        ("bare.pth photos", "--model"),
        ("bare.pth photos --model test_vit", "does not fit test_vit"),
        ("headless.pth photos --model test_resnet", "no classifier layer"),
        ("best.ckpt photos --model test_resnet", "holds replknet_nano, not test_resnet"),
        ("best.ckpt photos --class-names photos/notes.txt", "1 class names for the 3 classes"),
        ("best.ckpt photos --device cuda:99", "no device"),
        ("best.ckpt photos --top 0", "--top"),
        ("best.ckpt photos --image-size 99999", "at most 4096"),
        ("best.ckpt photos -o photos/notes.txt", "exists"),
        ("best.ckpt photos -o best.ckpt --overwrite", "is the input"),
        ("diverged.ckpt photos", "NaN"),
        ("interpolator.ckpt photos", "sepconv, which is a frame interpolator"),
        ("sepconv_plus photos", "is a frame interpolator"),
    ],
)
def test_refusals_name_the_cause_and_write_nothing(model, tmp_path, capsys, arguments, message):
    (tmp_path / "empty").mkdir()
    source = arguments.split()[0]
    if source.endswith(".pth"):
        save_timm_weights(source, "test_resnet", num_classes=0 if source == "headless.pth" else 5)
    elif source in ("diverged.ckpt", "interpolator.ckpt"):
        content = torch.load("best.ckpt")
        content["state_dict"]["norm.weight"][0] = torch.nan
        if source == "interpolator.ckpt":
            content["widekernel"] |= {"task": "interpolation", "model_name": "sepconv"}
        torch.save(content, source)
    before = set(tmp_path.rglob("*"))
    assert main(["predict", "-o", "out.csv", *arguments.split()]) != 0
    assert message in capsys.readouterr().err
    assert set(tmp_path.rglob("*")) == before
