"""The DCNv4 rows of `widekernel bench`, and its search for launch settings, which the emulator can run."""

import json

import pytest
import torch
from emulator import GPUS, EmulatedGpu
from widekernel import ops
from widekernel.cli import bench
from widekernel.cli.benchmarks import deformable, rows, tuning
from widekernel.ops.dcnv4 import cuda, eager, plans, tilings, tuned
from widekernel.ops.dcnv4.plans import Task, Tiling

SMALL = rows.GROUPS["dcnv4"][1]._replace(shape=(3, 6, 7, 64))
H100 = GPUS[90]
FAST, SLOW = Tiling(3, 7, 2, 2), Tiling(6, 7, 2, 4)


@pytest.fixture
def run(tmp_path, capsys):
    def run(arguments, device="cpu"):
        output = tmp_path / "record.json"
        status = bench.main([*arguments.split(), "--device", device, "--budget", "1e-6", "--output", str(output)])
        printed = capsys.readouterr()
        return status, printed.out + printed.err, json.loads(output.read_text())["results"] if status != 2 else None

    return run


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("WIDEKERNEL_CACHE_DIR", str(tmp_path / "cache"))
    eager.unbind()
    yield tmp_path / "cache"
    eager.unbind()


def test_own_shape(run, device):
    options = "--groups 2 --kernel 3x5 --stride 2,1 --padding 0,2 --dilation 1x2 --offset-scale 0.8 --remove-center"
    status, printed, results = run(f"--shape 3,16,9,12 {options} --dtypes bf16 --backends custom", device)
    assert status == 0, printed
    assert [list(result["errors"]) for result in results] == [["forward"], ["value_gradient", "offset_gradient"]]
    assert results[0]["out_size"] == [4, 8] and results[0]["group_channels"] == 8 and results[0]["ran"] == ["custom"]


def test_wrong_offset_gradient_of_the_last_sample_fails(run, monkeypatch):
    real = ops.dcnv4

    def spoilt(value, offset_mask, *arguments, backend, **named):
        if backend == "custom":
            scale = torch.zeros_like(offset_mask)
            scale[-1, ..., 0] = 1e-2
            offset_mask = offset_mask + scale * (offset_mask - offset_mask.detach())
        return real(value, offset_mask, *arguments, backend=backend, **named)

    monkeypatch.setattr(ops, "dcnv4", spoilt)
    status, _, results = run("--shape 3,8,6,7 --groups 2")
    assert status == 1
    assert ["offset_gradient" in result.get("failure", "") for result in results] == [False, False, True, False]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--tune", "DCNv4 only"),
        ("A1 D1 --tune", "DCNv4 only"),
        ("D1 --tune", "needs a GPU"),
        ("--models --tune", "operators only"),
        ("D1 --layouts contiguous", "does not go with DCNv4"),
        ("--shape 1,8,5,5 --groups 2 --layouts channels_last", "does not go with DCNv4"),
        ("--groups 4", "needs --shape"),
        ("--shape 1,8,5,5 --kernel 3 --offset-scale 2", "needs --groups"),
        ("--shape 1,8,5,5 --groups 3", "must divide"),
        ("--shape 1,8,5 --groups 2", "N,C,H,W"),
        ("--shape 1,8,5,5 --groups 2 --kernel 7 --padding 0", "larger than"),
        ("--shape 1,8,5,5 --groups 2 --offset-scale nan", "finite"),
    ],
)
def test_bad_arguments(run, arguments, message):
    status, printed, _ = run(arguments)
    assert status == 2 and message in printed


def test_the_fastest_right_candidate_is_kept(own_cache, monkeypatch):
    real, wrong, ran = cuda.bind, Tiling(2, 2, 2, 2), []

    def bind_with_one_wrong(task, tiling, *arguments):
        ran.append(tiling)
        run = real(task, FAST if tiling == wrong else tiling, *arguments)
        return lambda *operands: run(*operands).mul_(2 if tiling == wrong else 1)

    monkeypatch.setattr(cuda, "bind", bind_with_one_wrong)
    monkeypatch.setattr(tilings, "candidates", lambda task, properties: [SLOW, FAST, wrong])
    problem, faults = deformable.Problem(SMALL, "fp16", torch.device("cpu")), []
    lines = list(tuning.tune(problem, EmulatedGpu(H100), lambda work: {SLOW: 2, FAST: 1, wrong: 0}[ran[-1]], faults))
    assert len(lines) == len(faults) == 3 and all("3x7 pixels" in line for line in lines)

    monkeypatch.setattr(cuda, "bind", lambda task, tiling, *_: lambda *operands: ran.append(tiling))
    passes = cuda.Passes(SMALL.geometry, torch.float16, EmulatedGpu(H100))
    passes.forward(problem.value, problem.offset_mask)
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    passes.forward(problem.value, problem.offset_mask)
    assert ran[-2] == FAST != ran[-1]


def test_a_kept_tiling_holds_for_its_own_task_and_gpu_only(own_cache):
    task = Task("forward", SMALL.geometry, torch.float16)
    assert tuned.choose(task, H100) == tilings.choose(task, H100) and not own_cache.exists()
    for tiling in (None, FAST):
        tuned.keep(task, H100, tiling)
        assert tuned.choose(task, H100) == tiling
    assert tuned.choose(task._replace(geometry=task.geometry._replace(columns=108)), H100) == FAST
    others = [task._replace(dtype=torch.bfloat16), task._replace(name="offset_gradient")]
    assert FAST not in [tuned.choose(task, GPUS[80]), *(tuned.choose(other, H100) for other in others)]

    (entry,) = own_cache.iterdir()
    entry.write_bytes(entry.read_bytes().replace(b"[3,", b"[4,"))
    assert tuned.choose(task, H100) == tilings.choose(task, H100)


@pytest.mark.gpu
def test_tuning_on_a_gpu(run, own_cache):
    status, printed, _ = run("--shape 2,32,9,12 --groups 2 --tune --backends custom", "cuda")
    assert status == 0, printed
    assert len(list(own_cache.glob("dcnv4-tiling-*"))) == len(plans.PASSES) == printed.count("best of")
