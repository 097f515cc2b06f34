import ctypes
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import warnings
from unittest.mock import Mock

import pytest
import torch
from widekernel.ops.runtime import cpp, status, threads, toolchain
from widekernel.ops.runtime.errors import KernelError, KernelUnavailableError
from widekernel.ops.runtime.plan import Variant

pytestmark = pytest.mark.filterwarnings("error")

SOURCE = """
#include <tasks.h>
#include "outer.h"
EXPORT int answer() { return BASE + EXTRA; }
"""
RANK = """
import sys
from pathlib import Path
from widekernel.ops.runtime import cpp, plan
print("ready", flush=True)
sys.stdin.read()
print(cpp.load_library(plan.Variant(Path(sys.argv[1]), (("EXTRA", 2),))).answer())
"""


def write_variant(folder):
    (folder / "answer.cpp").write_text(SOURCE)
    (folder / "outer.h").write_text('#include "inner.h"\n')
    (folder / "inner.h").write_text("#define BASE 40\n")
    return Variant(folder / "answer.cpp", (("EXTRA", 2),))


def write_compiler(path, before_building=":", flags=""):
    """A script that ends in the real compiler."""
    real = shlex.quote(toolchain.find_compiler().command[0])
    path.write_text(f'#!/bin/sh\ncase "$*" in *-shared*) {before_building};; esac\nexec {real} {flags} "$@"\n')
    path.chmod(0o755)
    return str(path)


def start_rank(variant, **options):
    command = [sys.executable, "-c", RANK, str(variant.source)]
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    return subprocess.Popen(command, text=True, **pipes, **options)


@pytest.fixture
def variant(tmp_path):
    return write_variant(tmp_path)


def test_a_warm_cache_builds_nothing(variant, monkeypatch):
    assert cpp.load_library(variant).answer() == 42
    monkeypatch.setattr(cpp, "_build", Mock(side_effect=AssertionError))
    assert cpp.load_library(variant).answer() == 42


def test_settings_and_nested_headers_are_in_the_key(variant, tmp_path):
    assert cpp.load_library(variant).answer() == 42
    assert cpp.load_library(variant._replace(settings=(("EXTRA", 3),))).answer() == 43
    (tmp_path / "inner.h").write_text("#define BASE 50\n")
    assert cpp.load_library(variant).answer() == 52


def test_another_instruction_set_gets_its_own_entry(variant, tmp_path, monkeypatch, cache_folder):
    monkeypatch.setenv("CXX", write_compiler(tmp_path / "cxx", flags="-D$FEATURE"))
    for feature in ("__THIS_CPU__", "__THAT_CPU__", "__THIS_CPU__"):
        monkeypatch.setenv("FEATURE", feature)
        cpp.load_library(variant)
    assert len(list(cache_folder.iterdir())) == 2


def test_a_compile_error_carries_the_log(variant, cache_folder):
    with pytest.raises(KernelError, match=r"(?s)answer\.cpp.*EXTRA"):
        cpp.load_library(variant._replace(settings=()))
    assert not list(cache_folder.glob("*"))


def test_no_compiler(variant, tmp_path, monkeypatch):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(KernelUnavailableError, match=r"no C\+\+ compiler"):
        cpp.load_library(variant)
    assert status.report()["C++ compiler"].startswith("unavailable: no C++ compiler")


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false", "true", "c++ --no-such-flag", "'c++", os.devnull])
def test_a_broken_cxx_is_named(compiler, variant, monkeypatch):
    monkeypatch.setenv("CXX", compiler)
    with pytest.raises(KernelUnavailableError, match="CXX=") as error:
        cpp.load_library(variant)
    assert compiler in str(error.value)


def test_cxx_may_have_a_launcher_and_flags(variant, monkeypatch):
    monkeypatch.setenv("CXX", shlex.join(["env", toolchain.find_compiler().command[0], "-DEXTRA=7"]))
    assert cpp.load_library(variant._replace(settings=())).answer() == 47


def test_ninja_need_not_be_on_path(variant, tmp_path, monkeypatch):
    pytest.importorskip("ninja")
    programs = tmp_path / "bin"
    programs.mkdir()
    for program in filter(None, map(shutil.which, ("as", "ld"))):
        (programs / os.path.basename(program)).symlink_to(program)
    monkeypatch.setenv("CXX", toolchain.find_compiler().command[0])
    monkeypatch.setenv("PATH", str(programs))
    assert cpp.load_library(variant).answer() == 42


def test_missing_ninja_is_named(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "ninja", None)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(KernelUnavailableError, match="ninja is not installed"):
        toolchain.find_ninja()


def test_odd_characters_in_every_path(odd_folder, monkeypatch):
    monkeypatch.setenv("CXX", write_compiler(odd_folder / "my c++"))
    monkeypatch.setenv("WIDEKERNEL_CACHE_DIR", str(odd_folder / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(odd_folder))
    assert cpp.load_library(write_variant(odd_folder)).answer() == 42
    assert len(list((odd_folder / "cache").iterdir())) == 1


def test_a_cache_that_cannot_be_created_warns_once(variant, cache_folder):
    cache_folder.write_text("a file in the folder's place")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [cpp.load_library(variant).answer() for _ in range(2)] == [42, 42]
    assert len(caught) == 1


def test_no_temporary_folder(variant, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    assert cpp.load_library(variant).answer() == 42


def test_a_truncated_entry_harms_neither_loaded_nor_later_libraries(variant, cache_folder):
    loaded = cpp.load_library(variant)
    (entry,) = cache_folder.iterdir()
    os.truncate(entry, 1000)
    assert loaded.answer() == cpp.load_library(variant).answer() == 42


def test_several_ranks_build_at_once(variant, cache_folder):
    ranks = [start_rank(variant) for _ in range(3)]
    assert [rank.stdout.readline() for rank in ranks] == ["ready\n"] * 3
    for rank in ranks:
        rank.stdin.close()
    for rank in ranks:
        with rank:
            assert (rank.stdout.read(), rank.stderr.read()) == ("42\n", "")
    assert len(list(cache_folder.iterdir())) == 1


def test_a_killed_build_does_not_hold_up_the_next(variant, tmp_path, monkeypatch):
    # The compiler writes half a library and then kills the process group of the rank that started it.
    die = 'if [ "$RANK_FILE" ]; then echo half > library.so; kill -9 -$(cat "$RANK_FILE"); exit 1; fi'
    monkeypatch.setenv("CXX", write_compiler(tmp_path / "cxx", before_building=die))
    environment = {**os.environ, "RANK_FILE": str(tmp_path / "rank"), "TMPDIR": str(tmp_path)}
    rank = start_rank(variant, env=environment, start_new_session=True)
    (tmp_path / "rank").write_text(str(rank.pid))
    rank.communicate(timeout=300)
    assert rank.returncode == -signal.SIGKILL
    assert cpp.load_library(variant).answer() == 42


@pytest.mark.skipif(sys.platform != "linux" or not torch.backends.openmp.is_available(), reason="needs OpenMP")
def test_tasks_run_once_each_on_pytorchs_threads(tmp_path):
    (tmp_path / "count.cpp").write_text("""
        #include <tasks.h>
        EXPORT void count(const Threads& threads, int* runs) {
          share(threads, 1000, [&](Tasks& tasks) { for (i64 task; tasks.take(task);) ++runs[task]; });
        }""")
    runs = torch.zeros(1000, dtype=torch.int32)
    assert threads.openmp_entry()
    cpp.load_library(Variant(tmp_path / "count.cpp", ())).count(threads.describe(), ctypes.c_void_p(runs.data_ptr()))
    assert runs.eq(1).all()
