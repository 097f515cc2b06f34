import os
import subprocess
import sys

import pytest
import torch
import widekernel
from widekernel import errors
from widekernel.cli import info
from widekernel.cli.main import main


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_reader_that_leaves_early_gets_no_error(unbuffered):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as output:
        finished = subprocess.run(
            [sys.executable, "-m", "widekernel.cli.main", "info"],
            stdout=output,
            stderr=subprocess.PIPE,
            text=True,
            env={**os.environ, "PYTHONUNBUFFERED": unbuffered},
        )
    assert "Broken pipe" not in finished.stderr
    assert finished.returncode == 141


def test_any_other_broken_pipe_is_reported(monkeypatch, capsys):
    def fail(arguments):
        raise BrokenPipeError("the worker has gone")

    monkeypatch.setattr(info, "main", fail)
    assert main(["info"]) == 1
    assert capsys.readouterr().err == "error: the worker has gone\n"


def test_version(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"widekernel {widekernel.__version__}\n"


def failing_with(error, monkeypatch):
    def fail(arguments):
        raise error

    monkeypatch.delenv("WIDEKERNEL_TRACEBACK", raising=False)
    monkeypatch.setattr(info, "main", fail)


@pytest.mark.parametrize(
    ("error", "line"),
    [
        (errors.InputError("wrong"), "wrong"),
        (errors.UnavailableError("missing"), "missing"),
        (errors.DivergenceError("NaN"), "NaN"),
        (PermissionError("denied"), "denied"),
        (MemoryError(), "out of memory; try a smaller batch or input size"),
        (torch.OutOfMemoryError("CUDA\nadvice"), "out of memory; try a smaller batch or input size (CUDA)"),
    ],
)
def test_a_users_error_is_one_line_unless_the_traceback_is_asked_for(error, line, monkeypatch, capsys):
    failing_with(error, monkeypatch)
    assert main(["info"]) == 1
    assert capsys.readouterr().err == f"error: {line}\n"
    monkeypatch.setenv("WIDEKERNEL_TRACEBACK", "1")
    with pytest.raises(type(error)):
        main(["info"])


def test_the_cpu_allocators_failure_is_one_line(monkeypatch, capsys):
    monkeypatch.setattr(info, "main", lambda arguments: torch.empty(2**60, dtype=torch.uint8))
    assert main(["info"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: out of memory")


@pytest.mark.parametrize("kind", [ValueError, RuntimeError, FloatingPointError, NotImplementedError, KeyError])
def test_a_bug_keeps_its_traceback(kind, monkeypatch):
    failing_with(kind("a bug"), monkeypatch)
    with pytest.raises(kind, match="a bug"):
        main(["info"])
