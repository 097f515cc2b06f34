import threading

import pytest
from widekernel.ops.runtime import cache, nvrtc
from widekernel.ops.runtime.errors import KernelError


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    """An empty cache, in a process that has not warned about it yet."""
    folder = tmp_path / "cache"
    monkeypatch.setenv("WIDEKERNEL_CACHE_DIR", str(folder))
    monkeypatch.setattr(cache, "_warning_given", threading.Lock())
    return folder


@pytest.fixture
def odd_folder(tmp_path):
    folder = tmp_path / "my käse $HOME; a|b: [x] 'q' \"r\" #=%"
    folder.mkdir()
    return folder


@pytest.fixture
def nvrtc_installed():
    try:
        nvrtc.version()
    except KernelError as error:
        pytest.skip(str(error))
