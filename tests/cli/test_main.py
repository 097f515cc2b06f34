import os
import subprocess
import sys

import pytest
import widekernel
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
