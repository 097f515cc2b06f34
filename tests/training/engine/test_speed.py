"""The settings that change a step's speed leave its results alone."""

import copy

import pytest
import torch
from accuracy import relative_error
from training_runs import assert_same_run, logged
from widekernel import models, ops
from widekernel.ops.runtime.capture import CapturedCall
from widekernel.ops.runtime.graphs import Replayer
from widekernel.training.engine import speed
from widekernel.training.tasks.classification import Objective
from widekernel.training.train import configure_training, train

FAMILIES = ["replknet_nano", "slak_nano", "unireplknet_mini", "flash_internimage_nano", "x3d_nano", "replknet3d_nano"]


@pytest.mark.parametrize(
    ("name", "overrides", "precision", "channels_last", "graph"),
    [
        ("replknet_nano", {}, "bf16-mixed", True, True),
        ("replknet_nano", {}, "16-mixed", True, True),
        ("replknet_nano", {}, "32-true", False, True),
        ("replknet_nano", {"backend": "cudnn"}, "bf16-mixed", False, False),
        ("replknet_nano", {"model.grad_checkpointing": "true"}, "bf16-mixed", True, True),
        ("replknet_nano", {"trainer.devices": "2"}, "bf16-mixed", True, True),
        ("replknet_nano", {"trainer.devices": "2", "trainer.sync_batchnorm": "true"}, "bf16-mixed", True, False),
        (
            "replknet_nano",
            {"trainer.channels_last": "false", "trainer.cuda_graph": "false"},
            "bf16-mixed",
            False,
            False,
        ),
        ("replknet3d_nano", {}, "bf16-mixed", False, True),
        ("upernet_replknet_nano", {}, "bf16-mixed", True, True),
        ("upernet_test_convnext", {}, "bf16-mixed", True, True),
        ("upernet_test_byobnet", {}, "bf16-mixed", True, False),
        ("mednext_s", {}, "bf16-mixed", False, True),
        ("test_convnext", {}, "bf16-mixed", False, False),
        ("test_convnext", {"trainer.channels_last": "true", "trainer.cuda_graph": "true"}, "bf16-mixed", True, True),
    ],
)
def test_what_a_gpu_gets(name, overrides, precision, channels_last, graph):
    config, model = configure_training(overrides), models.create_model(name, device="meta")
    assert speed.uses_channels_last(config, model, torch.device("cuda"), precision) is channels_last
    assert speed.uses_graph(config, torch.device("cuda"), speed.suits_graph(config, model)) is graph


def test_a_graph_that_cannot_be_had_is_refused(refusal, quick):
    assert "not on a CUDA GPU" in refusal("train", *quick, "trainer.cuda_graph=true")


def test_only_whole_batches_are_compiled(quick, monkeypatch):
    batches, compile = [], torch.compile

    def recording(graph, examples):
        batches.extend(len(each) for each in examples if each.dim() == 4 and each.shape[2:] == (32, 32))
        return graph

    monkeypatch.setattr(torch, "compile", lambda function, **options: compile(function, backend=recording, **options))
    small = ["+model.arguments={widths:[8],depths:[1],kernel_sizes:[7]}"]
    for compiled in (True, False):
        train([*quick, *small, "data.batch_size=10", f"trainer.compile={compiled}", f"output_dir={compiled}"])
    assert batches == [10]  # of 10, 10 and 4
    assert logged("True", "train/loss") == pytest.approx(logged("False", "train/loss"), rel=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("name", FAMILIES)
def test_a_graphed_step_equals_an_eager_one(name):
    torch.manual_seed(0)
    eager = Objective(models.create_model(name, num_classes=5, drop_path_rate=0.2).cuda(), 0.1)
    graphed = speed.FastLoss(copy.deepcopy(eager), batch_size=8, graph=True, compile=False)
    for seed, count in enumerate((8, 8, 3, 8)):
        images = torch.randn(count, 3, *[4] * ("3d" in name), 64, 64, device="cuda")
        images = images.to(memory_format=torch.channels_last) if name == "replknet_nano" else images
        results = []
        for step, objective in ((eager, eager), (graphed, graphed.objective)):
            torch.manual_seed(seed)
            objective.zero_grad()
            with torch.autocast("cuda", torch.bfloat16), ops.use_backend("custom"):
                loss, accuracy = step(images, torch.arange(count, device="cuda") % 5)
            loss.backward()
            parts = (loss, accuracy, *objective.buffers()), [parameter.grad for parameter in objective.parameters()]
            results.append([torch.cat([each.detach().flatten() for each in part]) for part in parts])
        (state, gradients), (graphed_state, graphed_gradients) = results
        assert relative_error(graphed_state, state) < 1e-5
        assert relative_error(graphed_gradients, gradients) < 2e-2  # atomics reorder sums, which bf16 then rounds
    assert graphed.replayer.replays == 3


@pytest.mark.gpu
def test_a_run_is_the_same_with_a_graph_without_one_and_when_memory_is_short(quick, monkeypatch):
    captures, capture = [], CapturedCall.__init__
    monkeypatch.setattr(CapturedCall, "__init__", lambda *some, **more: captures.append(1) or capture(*some, **more))
    settings = [*quick, "trainer.accelerator=cuda", "trainer.deterministic=true", "trainer.max_epochs=2"]
    settings += ["data.batch_size=10", "optimizer.ema_decay=0.9", "augmentation=mixing"]
    settings += ["backend=custom"]  # without a graph, `auto` would leave these small layers to PyTorch
    train([*settings, "trainer.cuda_graph=false", "output_dir=eager"])
    train([*settings, "output_dir=graphed"])
    assert len(captures) == 1
    monkeypatch.setattr(Replayer, "make_room", lambda replayer: replayer._graphs.clear())
    train([*settings, "output_dir=short"])
    assert len(captures) == 3
    assert_same_run("graphed", "eager")
    assert_same_run("short", "eager")


@pytest.mark.gpu
@pytest.mark.parametrize("setting", ["trainer.precision=16-mixed", "model.grad_checkpointing=true"])
def test_a_graph_changes_no_result_in_fp16_or_with_checkpoints(quick, setting, monkeypatch):
    replays, replay = [], CapturedCall.backward
    monkeypatch.setattr(CapturedCall, "backward", lambda *arguments: replays.append(1) or replay(*arguments))
    settings = [
        *quick,
        "trainer.accelerator=cuda",
        "trainer.deterministic=true",
        "backend=custom",
        "+model.arguments.drop_path_rate=0.3",
        setting,
    ]
    train([*settings, "trainer.cuda_graph=false", "output_dir=eager"])
    assert not replays
    train([*settings, "output_dir=graphed"])
    assert replays
    assert_same_run("graphed", "eager")
