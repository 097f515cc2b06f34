"""`widekernel bench --models` on tiny models. No test depends on how long anything really takes."""

import itertools
import json
import os
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import timm
import torch
from torch import nn
from widekernel import ops
from widekernel.cli import bench
from widekernel.cli.benchmarks import setups, timing, training
from widekernel.cli.benchmarks.cells import Measurement
from widekernel.cli.benchmarks.workload import Workload
from widekernel.models import Description
from widekernel.models.checkpoints.checkpoint import write_safetensors
from widekernel.ops.runtime import cache

TINY = "--batch-size 4 --image-size 64"
CONVNEXT = f"--models test_convnext {TINY} --layouts contiguous"
CPU = torch.device("cpu")


@pytest.fixture
def run(tmp_path, capsys):
    def run(arguments, device="cpu"):
        output = tmp_path / "record.json"
        status = bench.main([*arguments.split(), "--device", device, "--budget", "1e-6", "--output", str(output)])
        record = json.loads(output.read_text(), parse_constant=pytest.fail)
        return SimpleNamespace(status=status, record=record, results=record["results"], table=capsys.readouterr().out)

    return run


@pytest.fixture
def on_step(monkeypatch):
    """Calls a function with the loop after each training step. `loop.steps` counts them."""

    def install(function=lambda loop: None):
        real = training._Loop._step

        def step(loop):
            outputs = real(loop)
            loop.steps = getattr(loop, "steps", 0) + 1
            function(loop)
            return outputs

        monkeypatch.setattr(training._Loop, "_step", step)

    return install


def test_ours_beside_stock_in_both_layouts(run, device):
    outcome = run(f"--models replknet_nano {TINY} --setups eager stock", device)
    assert outcome.status == 0, outcome.table
    assert [(result["layout"], result["setup"]) for result in outcome.results] == list(
        itertools.product(("contiguous", "channels_last"), ("eager", "stock"))
    )
    assert all("custom" in result["ran"] for result in outcome.results[::2])
    assert all(result["ran"] == ["torch"] for result in outcome.results[1::2])
    best = min(result["total_milliseconds"] for result in outcome.results[1::2])
    for result in outcome.results:
        assert result["speedup_over_best_torch"] == pytest.approx(best / result["total_milliseconds"], rel=2e-3)
        assert result["errors"].keys() == {"logits", "loss"} and "first_replay_seconds" not in result
        assert ("peak_bytes" in result) == (device == "cuda")
    assert outcome.table.partition("In the better layout")[2].count("replknet_nano training") == 2


def test_stock_is_timms_model_as_shipped(run, on_step):
    ours = {}
    on_step(lambda loop: ours.update({loop.setup.backend: [type(each) for each in loop.model.modules()]}))
    outcome = run(f"{CONVNEXT} --dtypes bf16 --modes training")
    assert outcome.status == 0, outcome.table
    assert ours["torch"] == [type(each) for each in timm.create_model("test_convnext").modules()]
    assert ops.DepthwiseConv2d in ours["auto"]


def test_backends_in_both_modes(run, device):
    outcome = run(f"--models replknet_nano {TINY} --backends custom torch --layouts contiguous", device)
    assert outcome.status == 0, outcome.table
    assert [(result["mode"], result["ran"]) for result in outcome.results] == [
        (mode, [backend]) for mode in ("training", "inference") for backend in ("custom", "torch")
    ]
    assert all({"first_step_seconds", "total_milliseconds"} <= result.keys() for result in outcome.results)
    assert outcome.results[-1]["errors"].keys() == {"layers", "logits", "loss"}


def test_video_model(run, device):
    outcome = run(f"--models x3d_nano {TINY} --frames 3 --backends custom --layouts channels_last", device)
    assert outcome.status == 0, outcome.table
    assert [(result["frames"], result["ran"]) for result in outcome.results] == [(3, ["custom"])] * 2


def test_model_that_disagrees_fails(run, monkeypatch):
    real = ops.DepthwiseConv2d.forward

    def mirrored_on_custom(*arguments):
        with ops.record_backends() as ran:
            output = real(*arguments)
        return 1e6 * output.flip(-1) if "custom" in ran else output

    monkeypatch.setattr(ops.DepthwiseConv2d, "forward", mirrored_on_custom)
    outcome = run(f"--models test_efficientnet {TINY} --layouts contiguous --backends custom torch")
    failures = [result.get("failure", "") for result in outcome.results]
    assert outcome.status == 1
    assert ["logits" in failure for failure in failures] == [True, False, True, False]
    assert "layers" in failures[2]


@pytest.mark.parametrize("setup", ["graph", "ddp", "stock-graph"])
def test_a_graph_that_is_never_replayed_fails(run, setup):
    outcome = run(f"{CONVNEXT} --setups {setup} stock")
    graph, stock = outcome.results
    assert outcome.status == 1 and "FAILED" in outcome.table
    assert "no CUDA graph was replayed" in graph["failure"] and "total_milliseconds" not in graph
    assert "failure" not in stock and not torch.distributed.is_initialized()


@pytest.mark.parametrize(("last_replay", "status"), [(100, 0), (6, 1)])
def test_every_timed_step_must_be_a_replay(run, monkeypatch, on_step, last_replay, status):
    wrappers = set()
    on_step(lambda loop: wrappers.add(type(loop.network).__name__))
    monkeypatch.setattr(training._Loop, "replays", lambda loop: max(0, min(loop.steps, last_replay) - 2))
    outcome = run(f"{CONVNEXT} --setups ddp")
    (result,) = outcome.results
    assert outcome.status == status and wrappers == {"DistributedDataParallel"}
    assert result["first_replay_seconds"] > result["first_step_seconds"]
    assert ("only 2 of 4 timed steps" in result.get("failure", "")) == bool(status)
    assert ("total_milliseconds" in result) != bool(status)


@pytest.mark.parametrize(("gradient", "message"), [(None, "no longer get one"), (torch.nan, "not finite")])
def test_a_lost_gradient_fails(run, on_step, gradient, message):
    def spoil(loop):
        if loop.steps > 1:
            loop.parameters[3].grad = gradient and torch.full_like(loop.parameters[3], gradient)

    on_step(spoil)
    assert message in run(f"{CONVNEXT} --setups eager").results[0]["failure"]


def test_eager_steps_of_all_models_take_turns_and_survive_a_crash(run, on_step, tmp_path):
    order = []

    def watch(loop):
        if loop.steps > 2:
            order.append((loop.workload.model, loop.setup.backend))
        if loop.steps == 5 and order[-1] == ("test_convnext", "auto"):
            raise RuntimeError("planted")
        if loop.steps == 6:
            raise KeyboardInterrupt

    on_step(watch)
    with pytest.raises(KeyboardInterrupt):
        run(f"--models test_convnext test_efficientnet {TINY} --layouts contiguous --modes training")
    turn = list(itertools.product(("test_convnext", "test_efficientnet"), ("auto", "torch")))
    assert order == [*turn * 3, turn[1]]
    crashed, *others = json.loads((tmp_path / "record.json").read_text())["results"]
    assert crashed["failure"] == "RuntimeError: planted" and "total_milliseconds" not in crashed
    assert [result["repeats"] for result in others] == [{"step": 2}] * 3


@pytest.mark.parametrize(("seconds", "steps"), [(1 / 64, 120), (1.0, 3)])
def test_rounds_fill_the_budget(monkeypatch, seconds, steps):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    measurement = Measurement()
    timer = timing.RoundTimer(lambda count: setattr(clock, "now", clock.now + count * seconds), CPU, 2.0, measurement)
    list(timing.in_turns([timer]))
    assert (measurement.total, measurement.repeats["step"]) == (1e3 * seconds, steps)


@pytest.mark.parametrize(
    ("name", "count"),
    [("replknet_nano", 8), ("unireplknet_mini", 4), ("slak_nano", 4), ("test_convnext", 9), ("mixnet_s", 16)],
)
def test_blocks(name, count):
    with torch.device("meta" if name == "mixnet_s" else "cpu"):
        model = timm.create_model(name)
    assert len(list(setups.blocks(model))) == count


def test_each_block_is_compiled_before_the_timing(run, monkeypatch, on_step):
    compiled, counts = [], []
    real = nn.Module.compile

    def note(graph, inputs):
        compiled.append(graph)
        return graph

    monkeypatch.setattr(nn.Module, "compile", lambda block, **options: real(block, backend=note, **options))
    on_step(lambda loop: counts.append(len(compiled)))
    outcome = run(f"{CONVNEXT} --setups compiled")
    torch.compiler.reset()
    assert outcome.status == 0, outcome.table
    assert set(counts) == {4}  # one for each stage, whose blocks are alike


def test_stock_capture_follows_its_warm_ups(monkeypatch):
    events = []

    @contextmanager
    def capture(graph, **options):
        events.append("capture")
        yield

    stream = SimpleNamespace(wait_stream=lambda other: None)
    cuda = SimpleNamespace(
        Stream=lambda: stream,
        current_stream=lambda: stream,
        stream=nullcontext,
        CUDAGraph=lambda: SimpleNamespace(replay=lambda: events.append("replay")),
        graph=capture,
        set_sync_debug_mode=lambda mode: None,
    )
    monkeypatch.setattr(setups, "torch", SimpleNamespace(cuda=cuda))
    step = setups.CapturedStep(lambda: events.append("step") or len(events))
    assert [step() for _ in range(5)] == [1, 2, 3, 5, 5] and step.replays == 2
    assert events == ["step", "step", "step", "capture", "step", "replay", "replay"]


def test_host_time(run, device):
    outcome = run("--host-time", device)
    assert outcome.status == 0, outcome.table
    assert [result["backend"] for result in outcome.results] == ["auto", "custom", "torch"]
    assert [result.get("ran") for result in outcome.results[1:]] == [["custom"], None]  # nn.Conv2d is none of ours
    assert all(result["total_milliseconds"] > 0 for result in outcome.results)


def test_an_empty_cache_is_temporary(run, on_step):
    seen, own, variables = [], cache.folder(), dict(os.environ)
    on_step(lambda loop: (seen.append(cache.folder()), cache.keep("planted", 0, b"kernel")))
    outcome = run(f"{CONVNEXT} --setups stock --empty-cache")
    assert outcome.record["empty_cache"] and outcome.results[0]["kernels_built"] == 1
    assert own not in seen and not seen[0].exists()
    assert os.environ.get("WIDEKERNEL_CACHE_DIR") == variables.get("WIDEKERNEL_CACHE_DIR")


@pytest.mark.gpu
def test_graphs_on_a_gpu(run):
    outcome = run(f"--models replknet_nano {TINY} --setups graph ddp stock-graph --layouts channels_last", "cuda")
    assert outcome.status == 0, outcome.table
    assert all({"first_replay_seconds", "peak_bytes"} <= result.keys() for result in outcome.results)


@pytest.mark.gpu
def test_backend_as_a_cuda_graph(run):
    outcome = run(f"--models replknet_nano {TINY} --backends custom --layouts channels_last --cuda-graph", "cuda")
    assert outcome.status == 0, outcome.table
    assert [(result["cuda_graph"], result["ran"]) for result in outcome.results] == [(True, ["custom"])] * 2


def test_monais_mednext(run, monkeypatch):
    from monai.networks.nets import mednext

    def small(size, kernel_size):
        assert (size, kernel_size) == ("b", 5)
        return mednext.MedNeXt(init_filters=2, kernel_size=3, blocks_down=(1,), blocks_bottleneck=1, blocks_up=(1,))

    monkeypatch.setattr(mednext, "create_mednext", small)
    outcome = run("--models monai_mednext_b_k5 --batch-size 1 --layouts channels_last")
    assert outcome.status == 0, outcome.table
    assert [each["mode"] for each in outcome.results] == ["training"] * 2 + ["inference"] * 2
    assert [each.get("ran") for each in outcome.results] == [["custom"], None, ["custom"], ["torch"]]
    assert bench.main(["--models", "monai_mednext_b_k5", "--image-size", "40"]) == 2


def test_a_checkpoint_is_timed_at_its_own_size_and_grown(run, tmp_path, monkeypatch):
    kernels, create = [], Workload.create_model

    def recording(work, device):
        kernels.append((model := create(work, device)).stages[0].blocks[0].conv_dw.kernel_size)
        return model

    monkeypatch.setattr(Workload, "create_model", recording)
    model = timm.create_model("test_convnext", num_classes=2, in_chans=1)
    about = {"num_classes": 2, "in_chans": 1}, ["a", "b"], {"input_size": [1, 32, 32]}, {}
    path = tmp_path / "a.safetensors"
    write_safetensors(path, model.state_dict(), Description("classification", "test_convnext", *about))
    outcome = run(f"--models {path} --grow-kernels 31 --layouts contiguous --batch-size 3 --backends torch")
    assert outcome.status == 0 and set(kernels) == {(15, 15)}
    assert [(result["image_size"], result["kernel_size"]) for result in outcome.results] == [(32, 31)] * 2


def test_a_model_with_an_auxiliary_output_is_timed_by_its_logits(run, monkeypatch):
    create_model = Workload.create_model

    def with_auxiliary(workload, device):
        model = create_model(workload, device)
        model.register_forward_hook(lambda _, __, logits: (logits, logits.detach()))
        return model

    monkeypatch.setattr(Workload, "create_model", with_auxiliary)
    outcome = run(f"{CONVNEXT} --setups eager")
    assert outcome.status == 0 and outcome.results[0]["errors"]["logits"] < 1e-5
