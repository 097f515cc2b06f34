"""Under `CI=true`, `conftest.py` lets only GPU tests be skipped."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = """
import pytest

def test_skipped_inside():
    pytest.skip("no such tool")

@pytest.mark.skipif(True, reason="another platform")
def test_skipped_by_a_mark():
    pass

@pytest.mark.gpu
def test_on_a_gpu():
    pytest.skip("needs two GPUs")
"""


@pytest.mark.parametrize(("ci", "outcome"), [("true", "1 failed, 1 skipped, 2 errors"), ("", "4 skipped")])
def test_only_gpu_tests_may_be_skipped_in_ci(tmp_path, ci, outcome):
    shutil.copy(Path(__file__).with_name("conftest.py"), tmp_path)
    (tmp_path / "pytest.ini").write_text("[pytest]\nmarkers = gpu\n")
    (tmp_path / "test_functions.py").write_text(TESTS)
    (tmp_path / "test_module.py").write_text("import pytest\npytest.importorskip('no_such_library')\n")
    command = [sys.executable, "-m", "pytest", "-q", "--continue-on-collection-errors", "--disable-plugin-autoload"]
    run = subprocess.run(command, cwd=tmp_path, env=os.environ | {"CI": ci}, capture_output=True, text=True)
    assert run.stdout.splitlines()[-1].startswith(outcome), run.stdout + run.stderr
