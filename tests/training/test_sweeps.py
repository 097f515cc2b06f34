import csv
import json
from pathlib import Path

import torch
from widekernel.cli.main import main
from widekernel.training.engine import peak_memory


def table(folder):
    return list(csv.DictReader(Path(folder, "sweep.csv").read_text().splitlines()))


def test_a_sweep_over_backends_ends_with_a_table_that_a_resume_keeps(quick, capsys, refusal, device):
    other = "cudnn" if device == "cuda" else "torch"
    command = ["train", "-m", *quick, f"backend=custom,{other}", f"trainer.accelerator={device}", "output_dir=sweep"]
    assert main(command) == 0
    heading, *lines, _ = capsys.readouterr().out.splitlines()[-4:]
    assert heading.split()[:4] == ["job", "backend", "top1", "train/s"]
    rows = table("sweep")
    for number, (backend, row, line) in enumerate(zip(("custom", other), rows, lines, strict=True)):
        metrics = json.loads(Path(f"sweep/{number}/metrics.json").read_text())
        assert line.split()[:3] == [str(number), backend, f"{metrics['top1']:.4f}"]
        assert row["backend"] == backend and backend in row["backends"].split() == metrics["backends"]
        assert ("cuda_graph" in row["step_settings"]) == (device == "cuda" and backend == "custom")
        for key in ("top1", "steady_train_samples_per_second", "samples_per_second", "peak_memory_bytes"):
            assert float(row[key]) == metrics[key]
    assert "already holds a sweep" in refusal(*command)
    assert main([*command, "resume=true"]) == 0
    for key in ("top1", "steady_train_samples_per_second", "step_settings"):
        assert [row[key] for row in table("sweep")] == [row[key] for row in rows]


def test_the_jobs_before_a_failure_keep_their_rows(quick, refusal):
    assert "data.batch_size=1" in refusal("train", "-m", *quick, "data.batch_size=8,1", "output_dir=sweep")
    assert [row["data.batch_size"] for row in table("sweep")] == ["8"]


def test_the_peak_is_not_an_earlier_jobs(device):
    torch.ones(2**26, device=device)
    before = peak_memory.peak_bytes(torch.device(device))
    peak_memory.reset_peak()
    assert peak_memory.peak_bytes(torch.device(device)) < before - 2**27
