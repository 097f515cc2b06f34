"""`widekernel bench` on tiny shapes. No test depends on how long anything really takes."""

import json
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from full_disk import room_for
from widekernel import ops
from widekernel.cli import bench
from widekernel.cli.benchmarks import rows, table, timing
from widekernel.cli.benchmarks.cells import Cell, Measurement
from widekernel.cli.benchmarks.record import write_record

TINY_SHAPE = "--shape 2,9,10,12 --kernel 7"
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

    def spoilt(input, weight, backend, **options):
        if backend == "custom":
            input, weight = spoil(input, weight)
        return real(input, weight, backend=backend, **options)

    monkeypatch.setattr(ops, "depthwise_conv2d", spoilt)


def test_operator_record(run, device):
    outcome = run(f"{TINY_SHAPE} --backends custom cudnn torch --commit abc123", device)
    assert outcome.status == 0
    assert outcome.record["commit"] == "abc123"
    assert "--output" in outcome.record["command"] and "/" not in outcome.record["command"]
    assert outcome.record["versions"]["torch"] == torch.__version__
    assert f"{outcome.record['device']}, {torch.get_num_threads()} CPU thread" in outcome.table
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


def test_a_row_is_named_by_its_shape_and_has_both_layouts(run, monkeypatch):
    monkeypatch.setitem(rows.GROUPS, "CPU", [rows.GROUPS["CPU"][0]._replace(shape=(1, 2, 8, 8))])
    outcome = run("cpu1")
    assert outcome.status == 0 and "CPU1" not in outcome.table
    assert [(result["name"], result["layout"]) for result in outcome.results[::2]] == [
        ("1x2x8x8-k31x31", "contiguous"),
        ("1x2x8x8-k31x31", "channels_last"),
    ]


@pytest.fixture
def tiny_separable_row(monkeypatch):
    monkeypatch.setitem(rows.GROUPS, "sepconv", [rows.GROUPS["sepconv"][0]._replace(shape=(2, 3, 9, 16), taps=11)])


def test_separable_row_has_a_cell_for_each_pass(run, device, tiny_separable_row):
    outcome = run("S1 --backends custom", device)
    assert outcome.status == 0, outcome.table
    checked = {"forward": ["forward"], "backward": ["vertical_gradient", "horizontal_gradient"]}
    assert [(result["dtype"], result["pass"], list(result["errors"]), result["ran"]) for result in outcome.results] == [
        (dtype, name, errors, ["custom"]) for dtype in ("fp32", "fp16", "bf16") for name, errors in checked.items()
    ]
    assert "sepconv-2x3x9x16-k11 backward" in outcome.table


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


@pytest.mark.parametrize(
    ("arguments", "name", "layouts"),
    [
        ("--shape 2,5,40 --kernel 9", "2x5x40-k9", 1),
        ("--shape 2,5,9,8 --kernel 3 --dilation 3x2", "2x5x9x8-k3x3-d3x2", 2),
        ("--shape 2,5,3,4,5 --kernel 5 --stride 2 --transposed", "2x5x3x4x5-k5x5x5-s2x2x2-transposed", 2),
    ],
)
def test_signals_dilation_and_transposition(run, device, arguments, name, layouts):
    outcome = run(f"{arguments} --backends custom --dtypes fp32", device)
    assert outcome.status == 0, outcome.table
    assert [(each["name"], list(each["errors"])) for each in outcome.results] == [(name, PASSES)] * layouts


def test_rows_by_name_and_group():
    chosen = rows.select_rows(["64X124X56X56-K51X5", "fp32", "64x124x56x56-k51x5"])
    assert [(row.name, row.dtypes) for row in chosen] == [
        ("64x124x56x56-k51x5", ("fp16", "bf16")),
        ("64x384x32x32-k31x31", ("fp32",)),
        ("64x512x14x14-k27x27", ("fp32",)),
    ]
    assert sum(len(row.layouts) for row in rows.select_rows(["sweep"])) == 144
    everything = rows.select_rows(list(rows.GROUPS))
    assert all(rows.select_rows([row.name])[0].shape == row.shape for row in everything)


def test_the_row_names_of_release_0_1_0_mean_the_same():
    for name, result in json.loads((Path(__file__).parents[1] / "released/row_names.json").read_bytes()).items():
        (row,) = rows.select_rows([name])
        assert list(row.shape) == result.get("shape", [result.get("batch"), *result.get("size", ()), row.shape[-1]])
        assert set(result["dtypes"]) <= set(row.dtypes)
        assert not isinstance(row, rows.Row) or [list(row.kernel), list(row.stride)] == [
            result["kernel"],
            result["stride"],
        ]


def test_the_group_names_of_release_0_1_0_mean_the_same():
    assert rows.select_rows(list("ABVSD")) == rows.select_rows(["replknet", "images", "video", "sepconv", "dcnv4"])


def test_a_full_disk_leaves_the_old_record(tmp_path):
    (path := tmp_path / "record.json").write_text("old")
    with room_for(10), pytest.raises(OSError, match=r"cannot write .*record\.json"):
        write_record(path, {"command": "widekernel bench"}, [])
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


def test_speed_ups_are_over_the_better_layout_of_pytorch(tmp_path):
    def cell(dtype, layout, **times):
        measurements = {backend: Measurement(milliseconds={"step": each}) for backend, each in times.items()}
        return Cell("net", {"dtype": dtype, "layout": layout}, measurements)

    cells = [
        cell("fp32", "contiguous", custom=2.0, torch=12.0),
        cell("fp32", "channels_last", custom=4.0, torch=3.0),
        cell("bf16", "contiguous", custom=1.0, torch=0.5),
    ]
    write_record(tmp_path / "record.json", {}, cells)
    ours = json.loads((tmp_path / "record.json").read_text())["results"][::2]
    assert [result["speedup_over_torch"] for result in ours] == [6, 0.75, 0.5]
    assert [result["speedup_over_best_torch"] for result in ours] == [1.5, 0.75, 0.5]
    printer = table.Table(table.SEPARABLE_COLUMNS, 3)
    assert next(printer.lines(cells, compared=True)).endswith("1.50x")
    assert [" ".join(line.split()) for line in printer.better_layouts(cells[:2])] == [
        "net fp32 contiguous custom 2.00 - 1.50x",
        "net fp32 channels_last torch 3.00 - 1.00x",
    ]


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("A9", "'A9'"),
        ("--backends fast", "'fast'"),
        ("--shape 2,3 --kernel 3", "--shape"),
        ("--shape 2,3,4 --kernel 3x3", "--kernel takes 1 number"),
        ("--shape 2,3,1 --kernel 4 --transposed", "leaves no output"),
        ("--shape 2,8,4,4 --groups 2 --transposed", "--transposed"),
        ("signals --layouts channels_last", "--layouts"),
        ("A1 --dilation 2", "--dilation"),
        ("--shape 2,0,4,4 --kernel 3", "'0'"),
        ("--shape 2,3,4,4", "--kernel"),
        ("--shape 2,3,4,4 --kernel 3x3x3", "--kernel"),
        ("A1 --stride 2", "--stride"),
        ("A1 --batch-size 2", "--batch-size"),
        ("A1 --compile", "--compile"),
        ("--models --device cpu --cuda-graph", "--cuda-graph"),
        ("A1 --models", "'A1'"),
        ("A1 --host-time", "'A1'"),
        ("--setups eager", "--models"),
        ("--models --setups fastest", "'fastest'"),
        ("--models --setups eager --backends torch", "--backends"),
        ("--models --setups eager --modes inference", "training"),
        ("--interpolation --host-time", "--host-time"),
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
        cuda = SimpleNamespace(Event=Event, synchronize=self.wait)
        monkeypatch.setattr(timing.torch_internals, "sleep_cycles", lambda cycles: self.launch(cycles / 1e9))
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
def test_device_clock_on_a_gpu():
    counter = torch.zeros(1, device="cuda").add_(1)
    assert not timing.device_time(lambda: (time.sleep(1e-3), counter.add_(1)), 1e-6).includes_host_time
    assert timing.device_time(counter.item, 1e-6).includes_host_time
