import csv
import json
import math
import shutil
import sys
from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch
from training_runs import QUIET, weights
from volume_files import boxes, describe, save_cases, save_volume
from widekernel.cli.main import main
from widekernel.training.evaluate import evaluate
from widekernel.training.tasks.volume_segmentation import dice_scores
from widekernel.training.train import train

LAYOUTS = [((1, 1, 1), "RAS"), ((0.8, 1.3, 1), "LPS"), ((1, 1, 2), "SRA")]


@pytest.fixture(scope="module", autouse=True)
def cache(tmp_path_factory):
    return f"data.cache_dir={tmp_path_factory.mktemp('cache')}"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """nnU-Net's layout, with two channels and the labels 1 and 4."""
    root = tmp_path_factory.mktemp("data")
    for seed in range(6):
        (spacing, codes), split = LAYOUTS[seed % 3], "Tr" if seed < 3 else "Ts"
        image, labels = boxes(seed, (12 + seed, 14, 10), (1, 4))
        for channel, values in enumerate((image * 1e6, -image)):
            save_volume(root / f"images{split}/case{seed}_000{channel}.nii.gz", values, spacing, codes)
        save_volume(root / f"labels{split}/case{seed}.nii.gz", labels.astype(np.float32), spacing, codes)
    describe(root, channel_names={"0": "T1", "1": "T2"}, labels={"background": 0, "=dim": 1, "bright": 4})
    return root


@pytest.fixture(scope="module")
def quick(data, cache):
    model = ["model.name=mednext_nano", "model.arguments.kernel_size=3", "+model.arguments.init_filters=6"]
    sizes = ["data.batch_size=2", "data.samples_per_epoch=40", "data.num_workers=0", "trainer.max_epochs=2"]
    return ["experiment=segment_volumes", f"data.root={data}", "optimizer.lr=0.03", cache, *model, *sizes, *QUIET]


@pytest.fixture(scope="module")
def run(quick, tmp_path_factory):
    train([*quick, f"output_dir={(folder := tmp_path_factory.mktemp('run'))}"])
    return folder


@pytest.fixture(scope="module")
def best(run):
    return str(run / "checkpoints/best.ckpt")


def dice_of(run):
    return json.loads(Path(run, "metrics.json").read_text())["dice"]


def voxels(path):
    return np.asarray(nibabel.load(path).dataobj)


def test_absent_classes_are_left_out_and_false_ones_count():
    both, predicted, labelled = (
        [[9, 1, 0], [9, 0, 0], [9, 0, 0]],
        [[9, 2, 5], [9, 0, 0], [9, 3, 0]],
        [[9, 2, 0], [9, 0, 0], [9, 0, 0]],
    )
    scores = dice_scores(torch.tensor([both, predicted, labelled]).transpose(0, 1))
    torch.testing.assert_close(
        scores.float(), torch.tensor([[0.5, math.nan], [math.nan] * 2, [0, math.nan]]), equal_nan=True
    )


def test_the_scores_are_those_of_the_predicted_files(data, run, best):
    assert main(["predict", best, str(data / "imagesTs"), "-o", "masks", "--overlay", "--device", "cpu"]) == 0
    header, *rows = csv.reader((run / "predictions.csv").read_text().splitlines())
    assert header == ["volume", "'=dim", "bright"] and len(rows) == 3
    for name, *scores in rows:
        mask, truth = (folder / f"{name}.nii.gz" for folder in (Path("masks"), data / "labelsTs"))
        assert np.array_equal(nibabel.load(mask).affine, nibabel.load(truth).affine)
        pairs = [(voxels(mask) == value, voxels(truth) == value) for value in (1, 4)]
        own = [2 * (a & b).sum() / (a.sum() + b.sum()) for a, b in pairs]
        assert list(map(float, scores)) == pytest.approx(own, abs=1e-6)
        assert Path(f"masks/overlays/{name}.png").exists()
    assert dice_of(run) == pytest.approx(np.array(rows)[:, 1:].astype(float).mean(), abs=1e-6) and dice_of(run) > 0.5
    assert [each["class"] for each in json.loads((run / "classes.json").read_text())] == ["=dim", "bright"]
    assert (run / "overlays.png").exists()


def test_a_resumed_run_equals_an_unbroken_one(quick, run):
    train([*quick, "output_dir=again", "trainer.max_steps=27"])
    train([*quick, "output_dir=again", "resume=true", "data.num_workers=1"])
    torch.testing.assert_close(weights("again"), weights(run), rtol=0, atol=0)


def test_two_ranks_share_a_new_cache_and_score_as_one(quick, cache):
    train(
        [
            *(each for each in quick if each != cache),
            "data.cache_dir=new",
            "trainer.devices=2",
            "trainer.max_steps=4",
            "output_dir=two",
        ]
    )
    alone = evaluate(["checkpoint=two/checkpoints/best.ckpt", cache, *QUIET])
    assert (alone["dice"], alone["samples"]) == (pytest.approx(dice_of("two"), abs=1e-12), 3)


@pytest.mark.parametrize("resize", [False, True])
def test_kernels_grow_from_a_checkpoint(quick, best, cache, resize):
    settings = [each.replace("kernel_size=3", "kernel_size=5") for each in quick] + [f"model.checkpoint={best}"]
    settings += [f"+model.arguments.resize_kernels={resize}", "trainer.max_steps=1", "backend=torch", "output_dir=five"]
    assert train(settings)["backends"] == ["torch"]
    assert weights("five")["enc_stages.0.0.conv1.weight"].shape[2:] == (5, 5, 5)
    again = evaluate(["checkpoint=five/checkpoints/best.ckpt", "backend=torch", cache, *QUIET])
    assert again["dice"] == dice_of("five")


def test_other_data_is_scored_whole_and_must_mean_the_same(data, run, best, cache, refusal):
    for kind in ("images", "labels"):
        shutil.copytree(data / f"{kind}Ts", f"other/{kind}")
    scoring = [f"checkpoint={best}", "data.root=other", cache, *QUIET]
    assert evaluate(scoring)["dice"] == dice_of(run)
    assert evaluate([*scoring, "data.held_out=true"])["samples"] == 1
    assert "the checkpoint records" in refusal("eval", *scoring, "data.spacing=[2,2,2]")
    describe("other", labels={"background": 0, "bright": 1, "=dim": 4})
    assert "'bright' is 1 in the data, and 4 to the model" in refusal("eval", *scoring)
    assert "has 1 channel(s), and the model takes 2" in refusal(
        "eval", *scoring[:1], f"data.root={save_cases('one')}", cache
    )


def test_weights_that_are_not_ours(data, run, cache, refusal):
    torch.save(weights(run), "monai.pt")
    named = ["checkpoint=monai.pt", "model.name=mednext_nano", "data=folder", cache, *QUIET]
    assert evaluate([*named, f"data.root={data}"])["samples"] == 3
    assert main(["eval", *named, f"data.root={save_cases('one')}"]) == 1
    predicting = ["predict", "monai.pt", "--model", "mednext_nano", "one/images", "-o", "masks"]
    assert "do not record the spacing" in refusal(*predicting)


def test_predict_takes_channels_in_any_form_and_skips_what_it_cannot_read(data, best, capsys, caplog):
    files = sorted(data.glob("imagesTs/case4_*"))
    joined = nibabel.concat_images(files)
    Path("in/deep").mkdir(parents=True)
    nibabel.save(joined, "in/deep/joined.nii")
    shutil.copy(files[0], "in/half_0000.nii.gz")
    Path("in/cut.nii.gz").write_bytes(files[0].read_bytes()[:500])
    assert main(["export", best, "-o", "model.safetensors"]) == 0
    assert main(["predict", "model.safetensors", "in", "-o", "masks", "--window", "8", "--overlap", "0.25"]) == 0
    assert main(["predict", best, *map(str, files), "-o", "masks", "--window", "8x8x8", "--overlap", "0.25"]) == 0
    assert sorted(map(str, Path("masks").rglob("*.gz"))) == ["masks/case4.nii.gz", "masks/deep/joined.nii.gz"]
    assert np.array_equal(voxels("masks/case4.nii.gz"), voxels("masks/deep/joined.nii.gz"))
    errors = capsys.readouterr().err
    assert "half_0000.nii.gz has 1 channel(s)" in errors and "unreadable volumes: 2" in errors
    nibabel.save(nibabel.Nifti1Image(voxels(files[1]), np.diag([9, 9, 9, 1])), "in/half_0001.nii.gz")
    assert main(["predict", best, "in/half_0000.nii.gz", "-o", "masks"]) == 0
    assert "disagree on position" in caplog.text
    assert main(["predict", best, "in/half_0000.nii.gz", "-o", "mask.nii"]) == 1


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("model.name=replknet_nano", "does not segment volumes"),
        ("data.patch_size=[64,64]", "data.patch_size must be three sides"),
        ("data.intensity=mri", "ct, standard, nonzero or null"),
        ("augmentation=mixing", "are for classifiers"),
        ("data.root=.", "add data=volumes"),
    ],
)
def test_refusals(refusal, setting, cause):
    assert cause in refusal("train", "model=mednext", setting)


@pytest.mark.parametrize("library", ["monai", "nibabel"])
def test_a_missing_extra_gets_its_install_command(refusal, monkeypatch, best, data, library):
    monkeypatch.setitem(sys.modules, library, None)
    for name in [name for name in sys.modules if name.startswith("widekernel.") and "volume" in name]:
        if not name.endswith(".config"):
            monkeypatch.delitem(sys.modules, name)
    monkeypatch.setattr("widekernel.training.tasks.task.DEFINED", {})
    for command in (["train", "model=mednext"], ["predict", best, str(data / "imagesTs"), "-o", "masks"]):
        assert refusal(*command).endswith("pip install 'widekernel[medical]'")


@pytest.mark.parametrize("source", ["generated_volumes", "synthetic"])
def test_the_generated_volumes_need_no_files(cache, source):
    small = ["data.patch_size=[16,16,16]", "data.spacing=[2.5,2.5,2.5]", "data.overlap=0", "trainer.max_steps=2"]
    assert train(["model=mednext", f"data={source}", cache, *small, *QUIET, "output_dir=run"])["samples"] == 4
    assert evaluate(["checkpoint=run/checkpoints/best.ckpt", cache, *QUIET])["dice"] == dice_of("run")


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:the model runs without a CUDA graph")
def test_a_gpu_learns_the_shapes_in_a_graph_and_predicts_them(cache):
    model = ["+model.arguments.deep_supervision=true", "optimizer.ema_decay=0.99"]
    metrics = train(["model=mednext", *model, cache, "trainer.enable_progress_bar=false", "output_dir=run"])
    assert metrics["dice"] > 0.8 and "cuda_graph" in metrics["step_settings"]
    root = Path(cache.partition("=")[2], "generated-1")
    assert main(["predict", "run/checkpoints/best.ckpt", str(root / "imagesTr/shapes_12_0000.nii.gz"), "-o", "."]) == 0
    assert (voxels("shapes_12.nii.gz") == voxels(root / "labelsTr/shapes_12.nii.gz")).mean() > 0.97
