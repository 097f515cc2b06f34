from pathlib import Path

import pytest
import timm
import torch
from timm.layers import BatchNormAct2d, SyncBatchNormAct
from training_runs import assert_same_run, logged, saved, train_until_saving_step, train_until_step, weights
from widekernel import models
from widekernel.models.checkpoints.checkpoint import write_safetensors
from widekernel.training.engine.optimization import prepare_model
from widekernel.training.tasks.classification import Classification
from widekernel.training.train import configure_training, train


@pytest.fixture
def tiny(quick):
    """`quick`, for any model."""
    return [setting for setting in quick if "widths" not in setting]


@pytest.fixture
def from_timm(tiny):
    """Saves a timm model, and returns its weights and the arguments that fine-tune them."""

    def save(name):
        state = timm.create_model(name, num_classes=10).state_dict()
        torch.save(state, "start.pth")
        return state, [*tiny, "model=timm", f"model.name={name}", "model.checkpoint=start.pth", "output_dir=run"]

    return save


@pytest.mark.parametrize("family", ["unireplknet", "slak"])
def test_each_family_trains_on_the_bundled_sample(family):
    settings = ["trainer.max_steps=2", "data.image_size=32", "trainer.enable_progress_bar=false", "output_dir=run"]
    assert train([f"model={family}", *settings])["samples"] == 1000
    assert saved("run")["widekernel"]["model_name"].startswith(family)


@pytest.mark.parametrize("recipe", ["fashion_mnist", "finetune", "replknet_imagenet"])
def test_each_recipe_trains(tiny, write_data, tmp_path, recipe):
    smaller = {
        "fashion_mnist": ["model.arguments.widths=[8,8]", "trainer.max_epochs=2"],
        "finetune": ["model.name=test_convnext", "model.pretrained=false"],
        "replknet_imagenet": ["+model.arguments.widths=[8,8,8,8]", "+model.arguments.depths=[1,1,1,1]"],
    }
    configure_training({"experiment": recipe})
    settings = [*tiny, "data=fashion_sample", "data.num_workers=0", "trainer.devices=1", *smaller[recipe]]
    metrics = train([f"experiment={recipe}", *settings, "output_dir=run"])
    assert len(logged("run", "val/top1")) == 1 and metrics["step"] == saved("run")["global_step"] > 0


def test_a_timm_model_keeps_its_own_preprocessing_and_runs_on_our_kernels(from_timm):
    _, settings = from_timm("test_convnext")
    metrics = train([*(setting for setting in settings if "image_size" not in setting), "trainer.max_steps=1"])
    own = timm.data.resolve_model_data_config(timm.create_model("test_convnext"))
    kept = saved("run")["widekernel"]["preprocessing"]
    assert {key: tuple(value) if isinstance(value, list) else value for key, value in kept.items()} == own
    assert metrics["backends"] == ["custom"]


@pytest.mark.parametrize("size", ["data.image_size=32", "data.image_size=null +model.arguments.img_size=32"])
def test_a_model_of_one_fixed_size_is_built_for_the_datas(tiny, size):
    name = "vit_tiny_patch16_224"
    torch.save(timm.create_model(name, depth=1).state_dict(), "start.pth")
    settings = [*tiny, "model=timm", f"model.name={name}", "+model.arguments.depth=1", "model.checkpoint=start.pth"]
    for limit in (1, 2):
        train([*settings, *size.split(), f"trainer.max_steps={limit}", "output_dir=run", "resume=true"])
    assert saved("run")["widekernel"]["preprocessing"]["input_size"] == [3, 32, 32]
    assert models.load_model("run/checkpoints/best.ckpt").pos_embed.shape[1] == 1 + 2 * 2


def test_the_classifier_follows_the_classes_by_name(tiny):
    model = timm.create_model("test_convnext", num_classes=10)
    torch.nn.init.uniform_(model.head.fc.bias, 1, 2)
    names = ["Bag", "Trouser", *"abcdefg", "T-shirt/top"]
    description = models.Description("classification", "test_convnext", {"num_classes": 10}, names, {}, {})
    write_safetensors(Path("start.safetensors"), model.state_dict(), description)
    settings = ["model.name=test_convnext", "model.checkpoint=start.safetensors", "optimizer.lr=1e-30"]
    train([*tiny, *settings, "trainer.max_steps=1", "output_dir=run"])
    for key in ("head.fc.weight", "head.fc.bias"):
        torch.testing.assert_close(weights("run")[key][[0, 1, 8]], model.state_dict()[key][[9, 1, 0]])
    assert weights("run")["head.fc.bias"][[2, 3, 4, 5, 6, 7, 9]].max() < 1
    assert "keeps 3 of 10 by name" in Path("run/run.log").read_text()


def test_grown_kernels_learn_their_border_and_are_rebuilt_from_the_checkpoint(from_timm):
    _, settings = from_timm("test_convnext")
    train([*settings, "model.kernel_size=11", "trainer.max_steps=2"])
    train([*settings, "model.kernel_size=11", "resume=true"])
    kernel = models.load_model("run/checkpoints/best.ckpt").stages[0].blocks[0].conv_dw.weight
    assert kernel.shape[2:] == (11, 11) and kernel[:, :, 0].abs().max() > 0


@pytest.mark.parametrize(("size", "sizes"), [("31", (15, 7, 7, 7)), ("[13,11,9,7]", (13, 11, 9, 7))])
def test_new_taps_are_slow_and_the_run_goes_back_into_plain_timm(from_timm, size, sizes):
    start, settings = from_timm("test_convnext")
    start = {key: torch.ones_like(value) if "gamma" in key else value for key, value in start.items()}
    torch.save(start, "start.pth")  # under timm's layer scale, the gradients are smaller than Adam's epsilon
    recipe = [f"model.kernel_size={size}", "data.image_size=32", "optimizer.lr=0.01", "optimizer.weight_decay=0"]
    train([*settings, *recipe, "trainer.max_steps=1"])
    key, margin = "stages.0.blocks.0.conv_dw.weight", (sizes[0] - 7) // 2
    moved = (weights("run")[key] - torch.nn.functional.pad(start[key], [margin] * 4)).abs()
    # Adam's first step is as long as the rate.
    assert (moved[..., margin, margin].max(), moved[..., 0, :].max()) == pytest.approx((0.01, 0.0003), rel=0.01)

    page = Path(__file__).parents[2].joinpath("docs/models.md").read_text()
    exec(page.partition("### Back into plain timm")[2].split("```")[1].removeprefix("python"), names := {})
    by_argument = timm.create_model("test_convnext", num_classes=10, kernel_sizes=sizes).eval()
    by_argument.load_state_dict(weights("run", "best"))
    images, ours = torch.randn(2, 3, 64, 64), models.load_classifier("run/checkpoints/best.ckpt").model
    assert ours.stages[1].blocks[0].conv_dw.kernel_size == (sizes[1],) * 2
    for plain in (names["model"], by_argument):
        torch.testing.assert_close(plain(images), ours(images))


def test_a_frozen_backbone_keeps_its_weights_and_statistics(from_timm):
    start, settings = from_timm("test_efficientnet")
    train([*settings, "model.freeze_backbone=true", "trainer.max_epochs=2", "optimizer.layer_decay=0.8"])
    changed = {key for key, value in weights("run").items() if not torch.equal(value, start[key])}
    assert changed == {"classifier.weight", "classifier.bias"}


def test_layer_decay_slows_the_early_layers(from_timm):
    start, settings = from_timm("test_convnext")
    recipe = ["optimizer.layer_decay=0.5", "optimizer.lr=0.01", "optimizer.weight_decay=0"]
    train([*settings, *recipe, "trainer.max_steps=1"])
    # Adam's first step is as long as the rate.
    moved = {key: (value - start[key]).abs().max().item() for key, value in weights("run").items()}
    assert moved["head.fc.weight"] == pytest.approx(0.01, rel=0.01)
    assert 0 < moved["stem.0.weight"] < 0.01 / 8


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_clipping_bounds_the_step(from_timm, device, precision):
    _, settings = from_timm("test_convnext")
    recipe = ["trainer.gradient_clip_val=0.01", f"trainer.precision={precision}", f"trainer.accelerator={device}"]
    train([*settings, *recipe, "trainer.max_steps=1"])
    (optimizer,) = saved("run")["optimizer_states"]
    first_moment = torch.cat([state["exp_avg"].flatten() for state in optimizer["state"].values()])
    assert first_moment.norm().item() == pytest.approx(0.1 * 0.01, rel=1e-3)
    assert bool(optimizer["param_groups"][0]["fused"]) == (device == "cuda")


def test_gradient_checkpointing_recomputes_and_changes_nothing(from_timm, monkeypatch):
    _, settings = from_timm("test_convnext")
    block, calls = timm.models.convnext.ConvNeXtBlock, []
    forward = block.forward
    monkeypatch.setattr(block, "forward", lambda self, x: calls.append(self.training) or forward(self, x))
    train([*settings, "output_dir=plain"])
    once = sum(calls)
    train([*settings, "model.grad_checkpointing=true"])
    assert sum(calls) == 3 * once
    assert_same_run("run", "plain")


def test_sync_batchnorm_keeps_timms_activations():
    model = timm.create_model("test_efficientnet")
    assert type(model.bn1) is BatchNormAct2d
    prepare_model(model, configure_training({"trainer.sync_batchnorm": "true", "trainer.devices": "2"}))
    assert type(model.bn1) is SyncBatchNormAct and not isinstance(model.bn1.act, torch.nn.Identity)


def test_the_average_warms_up_and_is_what_gets_scored_and_kept(quick, monkeypatch):
    history, compute_loss = [], Classification.compute_loss

    def record(task, batch):
        history.append(task.model.head.weight.detach().clone())
        return compute_loss(task, batch)

    monkeypatch.setattr(Classification, "compute_loss", record)
    metrics = train([*quick, "optimizer.ema_decay=0.2", "output_dir=run"])
    average, *later = *history, weights("run")["head.weight"]
    for decay, weight in zip((1 / 10, 2 / 11, 0.2), later, strict=True):
        average = decay * average + (1 - decay) * weight
    torch.testing.assert_close(weights("run", "best")["head.weight"], average)
    torch.testing.assert_close(weights("run", "best"), saved("run")["state_dict_ema"], rtol=0, atol=0)
    assert logged("run", "val/top1") == [metrics["top1"]]


def test_a_run_killed_mid_epoch_or_mid_save_ends_as_an_unbroken_one(quick, killed, device):
    """With everything that draws random numbers or keeps state, and batches of odd size."""
    settings = [*quick, "data.batch_size=5", "trainer.max_epochs=3", "trainer.accumulate_grad_batches=2"]
    settings += ["augmentation=mixing", "augmentation.shift=2", "+model.arguments.drop_path_rate=0.3"]
    settings += ["optimizer.ema_decay=0.9", "optimizer.layer_decay=0.9", "trainer.save_every_n_minutes=0"]
    settings += ["resume=true", f"trainer.accelerator={device}", f"trainer.deterministic={device == 'cuda'}"]
    train([*settings, "output_dir=unbroken"])
    killed(train_until_step, [*settings, "output_dir=run"], 2)
    assert saved("run")["position"] == {"epoch": 0, "batch": 4, "of": 5}
    killed(train_until_saving_step, [*settings, "output_dir=run"], 6)
    assert saved("run")["global_step"] == 5
    train([*settings, "output_dir=run"])
    assert_same_run("run", "unbroken")
    assert {path.name for path in Path("run/checkpoints").iterdir()} == {"best.ckpt", "last.ckpt"}


def test_resuming_on_more_data_is_refused(quick, write_data, tmp_path, refusal):
    train([*quick, "output_dir=run"])
    more = write_data(tmp_path / "more", train=40)
    assert "3 batches an epoch" in refusal("train", *quick, "output_dir=run", "resume=true", f"data.root={more}")


def test_tensorboard_gets_the_same_figures(quick):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    train([*quick, "logger=tensorboard", "output_dir=run"])
    events = reader.EventAccumulator("run/tensorboard").Reload()
    assert [event.value for event in events.Scalars("train/loss")] == pytest.approx(logged("run", "train/loss"))


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_the_host_waits_for_the_gpu_only_when_it_logs(quick, monkeypatch, precision):
    compute_loss = Classification.compute_loss

    def watched(task, batch):
        # fp16's loss scaling reads the gradients' state on every step.
        torch.cuda.set_sync_debug_mode("error" if 3 <= task.global_step < 8 and precision != "16-mixed" else "default")
        return compute_loss(task, batch)

    monkeypatch.setattr(Classification, "compute_loss", watched)
    settings = ["trainer.accelerator=cuda", "data.batch_size=2", "trainer.log_every_n_steps=10", "output_dir=run"]
    settings += ["trainer.gradient_clip_val=1", "optimizer.ema_decay=0.9", "trainer.channels_last=true"]
    settings += ["augmentation=mixing", "augmentation.shift=2", "augmentation.preload=true"]
    try:
        train([*quick, *settings, f"trainer.precision={precision}"])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(logged("run", "train/loss")) == 2


def test_the_imagenet_recipe_regularises_as_the_authors_do():
    config = configure_training({"experiment": "replknet_imagenet"})
    assert config.model.arguments["drop_path_rate"] == 0.5 and config.trainer.syncs_batchnorm
