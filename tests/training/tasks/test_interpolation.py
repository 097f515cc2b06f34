import json
import math

import pytest
import torch
from torchvision.transforms.functional import to_pil_image
from widekernel import models
from widekernel.models.interpolation.motion import offsets_to_frames, warp
from widekernel.training.data.interpolation.generated_motion import RandomTensors, generate
from widekernel.training.data.interpolation.textures import make_textures
from widekernel.training.evaluate import evaluate
from widekernel.training.tasks.interpolation import Objective, frame_scores
from widekernel.training.tasks.interpolation_objective import psnr_loss
from widekernel.training.train import train

QUIET = ["trainer.accelerator=cpu", "trainer.enable_progress_bar=false"]
SHORT = [
    "model=sepconv",
    "data.image_size=32",
    "data.batch_size=2",
    "data.num_workers=0",
    "trainer.max_epochs=1",
    *QUIET,
]


def rng(seed=0):
    return RandomTensors(torch.device("cpu"), torch.Generator().manual_seed(seed))


@pytest.fixture(scope="module")
def textures():
    return make_textures([], 8, 128, rng())


def write_pan(files, texture, height=40, width=56):
    for index, file in enumerate(files):
        file.parent.mkdir(parents=True, exist_ok=True)
        to_pil_image(texture[:, :height, 2 * index : 2 * index + width]).save(file)


@pytest.fixture(scope="module")
def footage(tmp_path_factory, textures):
    """Each layout, with frames of mixed sizes."""
    root = tmp_path_factory.mktemp("footage")
    for index, (split, height) in enumerate([("train", 40), ("train", 24), ("val", 40), ("val", 33)]):
        write_pan([root / f"videos/{split}/{index}/{frame}.png" for frame in range(4)], textures[index], height)
        write_pan([root / f"vimeo90k/sequences/0000{index}/0001/im{n}.png" for n in (1, 2, 3)], textures[index], height)
        names = ("other-data/{}/frame10.png", "other-gt-interp/{}/frame10i11.png", "other-data/{}/frame11.png")
        write_pan([root / "middlebury" / name.format(index) for name in names], textures[index], height)
    (root / "vimeo90k/tri_trainlist.txt").write_text("00000/0001\n00001/0001\n")
    (root / "vimeo90k/tri_testlist.txt").write_text("00002/0001\n00003/0001\n")
    return root


def test_generated_motion_leads_from_the_middle_frame_to_both_others(textures):
    samples = generate(textures, 16, 96, rng())
    assert samples.time.min() < 0.45 and samples.time.max() > 0.55 and samples.motion.abs().max() > 20
    ends = samples.frames[:, ::2].flatten(0, 1)
    middles = samples.frames[:, 1].repeat_interleave(2, 0)
    offsets = offsets_to_frames(samples.motion, samples.time.view(-1, 1, 1, 1))
    errors = {scale: (warp(ends, scale * offsets, "bicubic")[0] - middles).abs().median() for scale in (0.9, 1, 1.1)}
    assert errors[1] < min(1.5 / 255, errors[0.9], errors[1.1])


def test_generated_samples_follow_from_the_seed(textures):
    first, again, other = (generate(textures, 2, 32, rng(seed), midpoints=True) for seed in (1, 1, 2))
    assert first.frames.equal(again.frames) and not first.frames.equal(other.frames)
    assert first.time.tolist() == [0.5, 0.5]


def test_textures_are_cut_from_images_of_any_size():
    images = [torch.full((3, *size), 77, dtype=torch.uint8) for size in ((1, 1), (20, 300), (300, 200))]
    textures = make_textures(images, 20, 42, rng())
    assert textures.shape == (20, 3, 42, 42) and (textures == 77).flatten(1).all(1).sum() == 17


def test_psnr_is_of_each_frame_rounded_to_8_bits():
    truth = torch.full((3, 3, 4, 20), 100 / 255)
    scores = frame_scores(truth + torch.tensor([0.4, 1.2, 10]).view(3, 1, 1, 1) / 255, truth)
    assert scores["psnr"].tolist() == pytest.approx([58.92, 20 * math.log10(255), 20 * math.log10(25.5)], abs=0.01)
    assert scores["ssim"].tolist() == pytest.approx([1, 1, 22006.5 / 22106.5], abs=1e-3)


def test_the_psnr_loss_counts_a_decibel_the_same_in_each_sample():
    def loss(*levels):
        return float(psnr_loss(torch.tensor(levels).view(-1, 1, 1, 1) / 255, torch.zeros(len(levels), 1, 1, 1)))

    assert loss(0) == 0 and loss(1) == pytest.approx(0.02 * math.log(2))
    assert loss(20, 200) - loss(10, 200) == pytest.approx(loss(20, 200) - loss(20, 100), rel=0.01)


@pytest.mark.parametrize(("hard_cases", "fraction"), [(0, 0), (0.2, 0.4), (0.8, 1)])
def test_hard_cases_shake_twice_their_fraction_of_the_footage(textures, hard_cases, fraction):
    torch.manual_seed(0)
    objective = Objective(torch.nn.Identity(), textures, extra_generated=0, hard_cases=hard_cases)
    objective.loss = lambda frames, time, motion: frames
    still = textures[0, :, :32, :32].expand(400, 1, 3, 3, 32, 32)
    moved = (objective(still) != still[:, 0] / 255).flatten(1).any(1)
    assert moved.float().mean() == pytest.approx(fraction, abs=0.07)


def test_the_losses_settings_reach_the_step(monkeypatch):
    monkeypatch.setattr("widekernel.training.data.interpolation.samples._VALIDATION_SAMPLES", 2)
    monkeypatch.setattr("widekernel.training.tasks.interpolation_objective._motion_loss", lambda *_: 100)
    steps, loss = [], Objective.loss
    monkeypatch.setattr(Objective, "loss", lambda self, *some: steps.append((self, loss(self, *some))) or steps[-1][1])
    train([*SHORT, "data.samples_per_epoch=2", "optimizer.pixel_loss=psnr", "optimizer.motion_weight=3"])
    ((objective, value),) = steps
    assert objective.pixel_loss is psnr_loss and 300 < value < 300.3


@pytest.mark.parametrize("name", ["sepconv_lite", "sepconv_base"])
def test_a_few_steps_lower_the_loss(textures, name):
    torch.manual_seed(0)
    objective = Objective(models.create_model(name), textures, extra_generated=1)
    optimizer, losses = torch.optim.Adam(objective.parameters(), 3e-4), []
    for _ in range(8):
        torch.manual_seed(0)
        optimizer.zero_grad()
        losses.append(objective(torch.empty(1, 0, 3, 3, 32, 32, dtype=torch.uint8)))
        losses[-1].backward()
        optimizer.step()
    assert all(parameter.grad.any() for parameter in objective.parameters())
    assert losses[-1] < 0.9 * losses[0]


def test_trains_on_generated_motion_and_the_checkpoint_interpolates(tmp_path, monkeypatch):
    monkeypatch.setattr("widekernel.training.data.interpolation.samples._VALIDATION_SAMPLES", 4)
    train([*SHORT, "data.samples_per_epoch=4", "output_dir=run"])
    metrics = json.loads((tmp_path / "run/metrics.json").read_text())
    assert metrics["samples"] == 4 and metrics["backends"] == ["custom"] and 15 < metrics["psnr"] < 58
    assert models.FrameInterpolator(checkpoint="run/checkpoints/best.ckpt").name == "sepconv_lite"


@pytest.mark.parametrize(("layout", "samples"), [("videos", 4), ("vimeo90k", 2)])
def test_trains_on_footage_and_eval_gives_the_same_figures(footage, layout, samples):
    mixed = ["data.extra_generated=1", f"data.pictures={footage / 'middlebury'}"] if layout == "videos" else []
    trained = train([*SHORT, f"data={layout}", f"data.root={footage / layout}", *mixed, "output_dir=run"])
    scored = evaluate(["checkpoint=run/checkpoints/best.ckpt", "data.num_workers=0", *QUIET])
    assert trained["samples"] == scored["samples"] == samples
    assert (trained["psnr"], trained["ssim"]) == (scored["psnr"], scored["ssim"])


def test_a_recipe_in_two_pieces_equals_one_run(footage):
    data = [
        f"data.root={footage / 'videos'}",
        "data.samples_per_epoch=4",
        "data.extra_generated=1",
        "data.hard_cases=0.5",
    ]
    arguments = ["experiment=sepconv_lite_finetune", *SHORT[1:], *data]
    whole = train([*arguments, "output_dir=whole"])
    train([*arguments, "trainer.max_steps=1", "output_dir=pieces"])
    train([*arguments, "resume=true", "output_dir=pieces"])
    saved = [models.read_checkpoint(f"{run}/checkpoints/last.ckpt").state_dict for run in ("whole", "pieces")]
    torch.testing.assert_close(*saved)
    assert whole["psnr"] > 30  # from the bundled weights


def test_scores_the_bundled_weights_on_middlebury(footage):
    data = ["data=middlebury", f"data.root={footage / 'middlebury'}", "data.num_workers=0"]
    metrics = evaluate(["model=sepconv", "model.pretrained=true", *data, *QUIET])
    assert metrics["samples"] == 4 and metrics["psnr"] > 38 and 0.97 < metrics["ssim"] <= 1


def test_a_model_that_makes_only_midpoints_trains_too(textures):
    objective = Objective(models.create_model("sepconv_plus"), textures, extra_generated=0)
    objective(torch.empty(1, 0, 3, 3, 32, 32, dtype=torch.uint8)).backward()
    assert all(parameter.grad.any() for parameter in objective.parameters())


@pytest.mark.parametrize(
    ("argument", "cause"),
    [
        ("data.image_size=50", "data.image_size must be a multiple of 32"),
        ("data.hard_cases=2", "data.hard_cases must be"),
        ("optimizer.pixel_loss=l2", "optimizer.pixel_loss must be error or psnr"),
        ("optimizer.motion_weight=-1", "optimizer.motion_weight must be 0 or more"),
        ("data.root=.", "reads no data.root"),
        ("data.pictures=.", "holds no images"),
        ("data.samples_per_epoch=null", "data.samples_per_epoch must be"),
        ("model.name=replknet_nano", "is no frame interpolator"),
    ],
)
def test_refuses(refusal, argument, cause):
    assert cause in refusal("train", *SHORT, argument)


def test_large_samples_get_fewer_textures(monkeypatch):
    def refuse(images, count, side, rng):
        raise MemoryError(count * side**2)

    monkeypatch.setattr("widekernel.training.data.interpolation.samples._VALIDATION_SAMPLES", 2)
    monkeypatch.setattr("widekernel.training.tasks.interpolation.make_textures", refuse)
    with pytest.raises(MemoryError) as raised:
        train([*SHORT, "data.image_size=1024", "output_dir=run"])
    assert 2**26 < raised.value.args[0] <= 2**27
