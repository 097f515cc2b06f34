import pytest
import torch
from training_runs import saved, weights
from widekernel import models
from widekernel.training.tasks.task import Task
from widekernel.training.train import train


@pytest.fixture
def seen(monkeypatch):
    """The inputs from which statistics are recomputed."""
    inputs, training_input = [], Task.training_input

    def recorded(task, batch):
        inputs.append(training_input(task, batch))
        return inputs[-1]

    monkeypatch.setattr(Task, "training_input", recorded)
    return inputs


@pytest.mark.parametrize("ema_decay", ["null", 0.9])
def test_the_kept_statistics_are_those_of_the_kept_weights(quick, seen, ema_decay, device):
    settings = [f"optimizer.ema_decay={ema_decay}", f"trainer.accelerator={device}", "trainer.precision=32-true"]
    train([*quick, *settings, "callbacks=precise_bn", "callbacks.precise_bn.batches=2", "output_dir=run"])
    stem = models.load_model("run/checkpoints/best.ckpt").stem[0]
    maps = torch.stack([stem.conv(images.cpu()) for images in seen])
    assert len(maps) == 2 and stem.bn.num_batches_tracked == 3
    torch.testing.assert_close(stem.bn.running_mean, maps.mean((0, 1, 3, 4)), rtol=2e-3, atol=1e-4)
    torch.testing.assert_close(stem.bn.running_var, maps.var((1, 3, 4)).mean(0), rtol=2e-3, atol=1e-4)


def test_training_takes_the_same_steps(quick):
    for name, callbacks in (("plain", "none"), ("precise", "precise_bn")):
        train([*quick, "trainer.max_epochs=2", f"callbacks={callbacks}", f"output_dir={name}"])
    plain, precise = weights("plain"), weights("precise")
    assert {key.rpartition(".")[2] for key in plain if not torch.equal(plain[key], precise[key])} == {
        "running_mean",
        "running_var",
    }


def test_frozen_norms_keep_their_statistics(quick, seen):
    train([*quick, "callbacks=precise_bn", "model.freeze_backbone=true", "output_dir=run"])
    assert not seen and (saved("run")["state_dict"]["norm.running_var"] == 1).all()
