import errno
import os
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier
from unittest.mock import Mock

import pytest
from widekernel.ops.runtime import cache, status


def test_an_entry_is_built_once_per_ingredients():
    build = Mock(side_effect=[b"first", b"second"])
    assert [cache.fetch("k", key, build) for key in (1, 2, 1, 2)] == [b"first", b"second"] * 2


@pytest.mark.skipif(sys.platform != "linux", reason="Linux's conventions")
def test_the_default_folder_is_the_users(monkeypatch, tmp_path):
    monkeypatch.delenv("WIDEKERNEL_CACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert cache.folder() == tmp_path / ".cache" / "widekernel"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "other"))
    assert cache.folder() == tmp_path / "other" / "widekernel"


DAMAGE = {
    "empty": lambda entry: b"",
    "truncated": lambda entry: entry[:-1],
    "zeroed": lambda entry: bytes(len(entry)),
    "one bit": lambda entry: entry[:-1] + bytes([entry[-1] ^ 1]),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_corrupt_entry_is_rebuilt_and_replaced(damage, cache_folder):
    build = Mock(return_value=b"code")
    cache.fetch("k", 1, build)
    (entry,) = cache_folder.iterdir()
    entry.write_bytes(DAMAGE[damage](entry.read_bytes()))
    assert cache.fetch("k", 1, build) == cache.fetch("k", 1, build) == b"code"
    assert build.call_count == 2


def test_an_entry_under_anothers_name_is_rebuilt(cache_folder):
    cache.fetch("a", 1, lambda: b"a")
    cache.fetch("b", 1, lambda: b"b")
    first, second = sorted(cache_folder.iterdir())
    second.write_bytes(first.read_bytes())
    assert cache.fetch("b", 1, lambda: b"b") == b"b"


@pytest.mark.parametrize("code", [errno.EROFS, errno.EACCES, errno.ENOSPC], ids=errno.errorcode.get)
def test_an_unwritable_cache_is_still_read_and_warns_once(code, cache_folder, monkeypatch):
    cache.fetch("old", 1, lambda: b"old")
    # Permission bits would not stop root.
    monkeypatch.setattr(Path, "write_bytes", Mock(side_effect=OSError(code, os.strerror(code))))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert cache.fetch("old", 1, lambda: b"rebuilt") == b"old"
        assert [cache.fetch("new", key, lambda: b"new") for key in range(3)] == [b"new"] * 3
    (warning,) = caught
    assert str(cache_folder) in str(warning.message) and os.strerror(code) in str(warning.message)
    assert status.report()["cache writable"] == f"no ({os.strerror(code)})"


@pytest.mark.filterwarnings("error")
def test_simultaneous_builds_leave_one_whole_entry(cache_folder):
    everyone_building = Barrier(8, timeout=60)

    def build():
        everyone_building.wait()
        return b"code" * 100_000

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda _: cache.fetch("k", 1, build), range(8))) == {b"code" * 100_000}
    assert len(list(cache_folder.iterdir())) == 1
    assert cache.fetch("k", 1, lambda: b"rebuilt") == b"code" * 100_000


def test_only_old_leftovers_of_killed_writers_are_removed(cache_folder):
    cache_folder.mkdir()
    old, recent, foreign = (cache_folder / name for name in ("a.kernel-partial", "b.kernel-partial", "notes.txt"))
    for path in (old, recent, foreign):
        path.write_bytes(b"half")
    for path in (old, foreign):
        os.utime(path, (0, 0))
    cache.fetch("k", 1, lambda: b"code")
    assert (old.exists(), recent.exists(), foreign.exists()) == (False, True, True)


def test_the_report_describes_the_cache(cache_folder):
    cache.fetch("k", 1, lambda: bytes(1_500_000))
    report = status.report()
    assert report["cache folder"] == str(cache_folder)
    assert (report["cache size"], report["cache writable"]) == ("1 kernel, 1.5 MB", "yes")
