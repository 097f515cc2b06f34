"""`widekernel bench` on tiny shapes. No test depends on how long anything really takes."""

import json
import time
from types import SimpleNamespace

import pytest
import torch
from widekernel import ops
from widekernel.cli import bench
from widekernel.cli.benchmarks import rows, timing
from widekernel.cli.benchmarks.cells import Cell, Measurement, Target

TINY_SHAPE = "--shape 2,9,10,12 --kernel 7"
TINY_MODEL = "--batch-size 4 --image-size 64"
PASSES = ["forward", "input_gradient", "weight_gradient"]


@pytest.fixture
def run(tmp_path, capsys):
    def run(arguments, device="cpu"):
        output = tmp_path / "results" / "record.json"
        status = bench.main([*arguments.split(), "--device", device, "--budget", "1e-6", "--output", str(output)])
        record = json.loads(output.read_text(), parse_constant=pytest.fail)
        return SimpleNamespace(status=status, record=record, results=record["results"], table=capsys.readouterr().out)

    return run


def spoil_custom(monkeypatch, spoil):
    """Passes the custom backend's arguments through `spoil`."""
    real = ops.depthwise_conv2d

    def spoilt(input, weight, *arguments, backend):
        if backend == "custom":
            input, weight = spoil(input, weight)
        return real(input, weight, *arguments, backend=backend)

    monkeypatch.setattr(ops, "depthwise_conv2d", spoilt)


def test_operator_record(run, device):
    outcome = run(f"{TINY_SHAPE} --backends custom cudnn torch --commit abc123", device)
    assert outcome.status == 0
    assert outcome.record["commit"] == "abc123"
    assert "--output" in outcome.record["command"] and "/" not in outcome.record["command"]
    assert outcome.record["versions"]["torch"] == torch.__version__
    assert outcome.record["device"] in outcome.table
    ran = {"custom": "custom", "cudnn": "cudnn" if device == "cuda" else "torch", "torch": "torch"}
    assert [(result["layout"], result["backend"], result["ran"]) for result in outcome.results] == [
        (layout, backend, [ran[backend]]) for layout in ("contiguous", "channels_last") for backend in ran
    ]
    assert ("(ran torch)" in outcome.table) == (device == "cpu")
    for result in outcome.results:
        assert list(result["milliseconds"]) == list(result["errors"]) == PASSES
        assert result["total_milliseconds"] == pytest.approx(sum(result["milliseconds"].values()), rel=2e-3)
        assert min(result["repeats"].values()) >= timing.MIN_REPEATS
        assert "notes" not in result


@pytest.mark.parametrize(
    "arguments",
    [
        "--shape 2,3,9,9 --kernel 5x3 --stride 2 --dtypes bf16 fp16",
        "--shape 1,1,8,9 --kernel 4",
        "--shape 2,5,4,8,8 --kernel 3 --stride 1,2,2",
    ],
)
def test_own_shapes(run, device, arguments):
    outcome = run(f"{arguments} --backends auto custom", device)
    assert outcome.status == 0, outcome.table


def test_each_gradient_is_asked_for_alone(run, monkeypatch):
    asked = []

    def watch(input, weight):
        asked.append((input.requires_grad, weight.requires_grad))
        return input, weight

    spoil_custom(monkeypatch, watch)
    run(f"{TINY_SHAPE} --layouts contiguous")
    assert asked == [(False, False)] * (1 + timing.MIN_REPEATS) + [(True, False), (False, True)]


@pytest.mark.parametrize(
    ("channel", "factor", "message"),
    [(0, 1.001, "relative error"), (8, 1.001, "relative error"), (1, torch.nan, "finite")],
)
def test_wrong_channel_fails(run, monkeypatch, channel, factor, message):
    scale = torch.ones(9, 1, 1, 1)
    scale[channel] = factor
    spoil_custom(monkeypatch, lambda input, weight: (input, weight * scale))
    outcome = run(f"{TINY_SHAPE} --layouts contiguous")
    custom, baseline = outcome.results
    assert outcome.status == 1
    assert message in custom["failure"] and custom["failure"] in outcome.table
    assert "failure" not in baseline


def test_wrong_gradient_fails(run, monkeypatch):
    spoil_custom(monkeypatch, lambda input, weight: (input, 2 * weight - weight.detach()))
    assert "weight_gradient" in run(TINY_SHAPE).results[0]["failure"]


def test_crash_keeps_the_other_results(run, monkeypatch):
    def crash_if_contiguous(input, weight):
        if input.is_contiguous():
            raise RuntimeError("planted")
        return input, weight

    spoil_custom(monkeypatch, crash_if_contiguous)
    outcome = run(TINY_SHAPE)
    assert outcome.status == 1
    assert [result.get("failure") for result in outcome.results] == ["RuntimeError: planted", None, None, None]
    assert ["total_milliseconds" in result for result in outcome.results] == [False, True, True, True]
    assert "3 measured, 1 failed" in outcome.table


def test_named_row_is_judged(run, monkeypatch):
    monkeypatch.setitem(rows.GROUPS, "CPU", [rows.GROUPS["CPU"][0]._replace(shape=(1, 2, 8, 8))])
    outcome = run("cpu1")
    custom, baseline = outcome.results
    assert custom["name"] == "CPU1" and custom["target"] == {"times_torch": 0.125}
    assert ("MISSED" in outcome.table) != custom["met"]
    assert "target" not in baseline and outcome.status == 0


@pytest.fixture
def tiny_separable_row(monkeypatch):
    monkeypatch.setitem(rows.GROUPS, "S", [rows.GROUPS["S"][0]._replace(shape=(2, 3, 9, 16), taps=11)])


def test_separable_row_has_a_cell_for_each_pass(run, device, tiny_separable_row):
    outcome = run("S1 --backends custom", device)
    assert outcome.status == 0, outcome.table
    checked = {"forward": ["forward"], "backward": ["vertical_gradient", "horizontal_gradient"]}
    assert [(result["dtype"], result["pass"], list(result["errors"]), result["ran"]) for result in outcome.results] == [
        (dtype, name, errors, ["custom"]) for dtype in ("fp32", "fp16", "bf16") for name, errors in checked.items()
    ]
    assert all(("met" in result) == (device == "cuda") for result in outcome.results)
    assert "S1 backward" in outcome.table


def test_wrong_last_row_of_a_filter_gradient_fails(run, monkeypatch, tiny_separable_row):
    real = ops.sepconv

    def spoilt(input, vertical, horizontal, backend):
        if backend == "custom":
            scale = torch.zeros_like(horizontal)
            scale[-1, :, -1] = 1e-3
            horizontal = horizontal + scale * (horizontal - horizontal.detach())
        return real(input, vertical, horizontal, backend=backend)

    monkeypatch.setattr(ops, "sepconv", spoilt)
    outcome = run(f"S --dtypes fp32 {TINY_SHAPE} --layouts contiguous")
    assert outcome.status == 1
    assert [index for index, result in enumerate(outcome.results) if "failure" in result] == [2]
    assert "horizontal_gradient" in outcome.results[2]["failure"]


def test_rows_and_their_targets():
    assert [row.name for row in rows.select_rows(["b4", "fp32", "B4"])] == ["B4", "A1-fp32", "A4-fp32"]
    assert sum(len(row.layouts) for row in rows.select_rows(["sweep"])) == 144
    a1, v2, cliff = rows.select_rows(["A1", "V2", "n2-7x7-k3-s2"])
    assert a1.targets("cuda", "fp16", "contiguous")["custom"] == Target(0.28)
    assert a1.targets("cuda", "bf16", "channels_last")["custom"] == Target(0.42)
    assert v2.targets("cuda", "bf16", "channels_last")["custom"] == Target(1.17)
    assert cliff.targets("cuda", "bf16", "contiguous") == {
        "custom": Target(times_torch=1.5),
        "auto": Target(times_torch=1.1),
    }
    assert a1.targets("cuda", "fp32", "contiguous") == a1.targets("cpu", "bf16", "contiguous") == {}
    (s3,) = rows.select_rows(["s3"])
    assert s3.targets("cuda", "forward", "fp32", "contiguous")["custom"] == Target(0.65)
    assert s3.targets("cuda", "backward", "bf16", "contiguous")["custom"] == Target(0.75)


def test_targets_are_shown_without_an_exponent():
    assert [str(Target(time)) for time in (0.1275, 10.0, 1000.0)] == ["0.128 ms", "10 ms", "1000 ms"]


@pytest.mark.parametrize(
    ("target", "details", "met"),
    [
        (Target(3.0), {}, True),
        (Target(2.9), {}, False),
        (Target(3.0), {"failure": "disagrees"}, False),
        (Target(times_torch=0.25), {}, True),
        (Target(times_torch=0.2), {}, False),
        (Target(times_torch=0.25, no_more_memory=True), {"peak_bytes": 100}, True),
        (Target(times_torch=0.25, no_more_memory=True), {"peak_bytes": 101}, False),
    ],
)
def test_verdict(target, details, met):
    measurements = {
        "custom": Measurement(milliseconds={"first": 1.0, "second": 2.0}, **details),
        "torch": Measurement(milliseconds={"both": 12.0}, peak_bytes=100),
    }
    assert Cell("cell", {}, measurements, {"custom": target}).met("custom") is met


def test_our_model(run, device):
    outcome = run(f"--models replknet_nano {TINY_MODEL} --backends custom torch", device)
    assert outcome.status == 0, outcome.table
    assert [(result["mode"], result["ran"]) for result in outcome.results] == [
        (mode, [backend]) for mode in ("training", "inference") for backend in ("custom", "torch")
    ]
    for result in outcome.results:
        assert {"first_step_seconds", "total_milliseconds"} <= result.keys()
        assert result["errors"].keys() == {"layers", "logits", "loss"}
        assert ("peak_bytes" in result) == (device == "cuda")


@pytest.mark.gpu
def test_model_as_a_cuda_graph(run):
    outcome = run(f"--models replknet_nano {TINY_MODEL} --backends custom --layouts channels_last --cuda-graph", "cuda")
    assert outcome.status == 0, outcome.table
    assert [(result["cuda_graph"], result["ran"]) for result in outcome.results] == [(True, ["custom"])] * 2


def test_video_model(run, device):
    outcome = run(f"--models x3d_nano {TINY_MODEL} --frames 3 --backends custom --layouts channels_last", device)
    assert outcome.status == 0, outcome.table
    assert [(result["frames"], result["ran"]) for result in outcome.results] == [(3, ["custom"])] * 2


def test_timm_model_under_autocast(run):
    outcome = run(f"--models test_convnext {TINY_MODEL} --dtypes bf16 --layouts channels_last --modes training")
    assert outcome.status == 0, outcome.table
    assert [result["ran"] for result in outcome.results] == [["custom"], ["torch"]]


def test_model_that_disagrees_fails(run, monkeypatch):
    real = ops.DepthwiseConv2d._conv_forward

    def mirrored_on_custom(*arguments):
        with ops.record_backends() as ran:
            output = real(*arguments)
        return output.flip(-1) if "custom" in ran else output

    monkeypatch.setattr(ops.DepthwiseConv2d, "_conv_forward", mirrored_on_custom)
    outcome = run(f"--models replknet_nano {TINY_MODEL} --modes inference")
    custom, baseline = outcome.results
    assert outcome.status == 1 and "failure" not in baseline
    assert "layers" in custom["failure"] and "logits" in custom["failure"]


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("A9", "'A9'"),
        ("--backends fast", "'fast'"),
        ("--shape 2,3,4 --kernel 3", "--shape"),
        ("--shape 2,0,4,4 --kernel 3", "'0'"),
        ("--shape 2,3,4,4", "--kernel"),
        ("--shape 2,3,4,4 --kernel 3x3x3", "--kernel"),
        ("A1 --stride 2", "--stride"),
        ("A1 --batch-size 2", "--batch-size"),
        ("A1 --compile", "--compile"),
        ("--models --device cpu --cuda-graph", "--cuda-graph"),
        ("A1 --models", "'A1'"),
        ("--models replknet_99", "'replknet_99'"),
        ("--budget nan", "--budget"),
        ("--device cuda:99", "cuda:99"),
        ("--device tpu", "'tpu'"),
    ],
)
def test_bad_argument_gets_one_line(capsys, arguments, named):
    assert bench.main(arguments.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ") and named in line


class SimulatedQueue:
    """A host and a GPU with a clock each, in seconds. The GPU starts a job once it is free and the job is queued."""

    def __init__(self, monkeypatch):
        self.host = self.gpu = 0.0
        queue = self

        class Event:
            def __init__(self, enable_timing):
                self.reached = None

            def record(self):
                queue.launch(0)
                self.reached = queue.gpu

            def query(self):
                return self.reached <= queue.host

            def elapsed_time(self, end):
                return 1e3 * (end.reached - self.reached)

        flush = SimpleNamespace(zero_=lambda: self.launch(90e-6), device=None)
        cuda = SimpleNamespace(Event=Event, _sleep=lambda cycles: self.launch(cycles / 1e9), synchronize=self.wait)
        monkeypatch.setattr(timing, "torch", SimpleNamespace(cuda=cuda, empty=lambda *_, **__: flush, int32=None))
        monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: self.host))
        monkeypatch.setattr(timing, "_cycles_per_second", lambda device: 1e9)

    def launch(self, gpu_seconds, host_seconds=5e-6):
        self.host += host_seconds
        self.gpu = max(self.gpu, self.host) + gpu_seconds

    def wait(self):
        self.host = max(self.host, self.gpu)


@pytest.mark.parametrize(
    ("gpu_seconds", "host_seconds", "repeats"), [(15e-6, 3e-4, 60), (15e-6, 8e-3, 60), (0.05, 3e-4, 3)]
)
def test_device_clock_leaves_host_time_out(monkeypatch, gpu_seconds, host_seconds, repeats):
    queue = SimulatedQueue(monkeypatch)
    result = timing.device_time(lambda: queue.launch(gpu_seconds, host_seconds), budget_seconds=0.05)
    assert result == (pytest.approx(1e3 * gpu_seconds), repeats, False)


def test_device_clock_admits_host_time(monkeypatch):
    queue = SimulatedQueue(monkeypatch)
    assert timing.device_time(lambda: (queue.wait(), queue.launch(15e-6)), budget_seconds=0.05).includes_host_time


@pytest.mark.gpu
def test_device_clock_on_a_card():
    counter = torch.zeros(1, device="cuda").add_(1)
    assert not timing.device_time(lambda: (time.sleep(1e-3), counter.add_(1)), 1e-6).includes_host_time
    assert timing.device_time(counter.item, 1e-6).includes_host_time
