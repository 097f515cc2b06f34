import hashlib
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
import torch
from torchvision.datasets import FashionMNIST
from widekernel.training.data.image.fashion_mnist import SAMPLE_FOLDER, read_sample, read_whole_set


def test_the_sample_is_balanced_small_and_credited():
    splits = read_sample(None)
    assert np.bincount(splits.train.labels).tolist() == [500] * 10
    assert np.bincount(splits.validation.labels).tolist() == [100] * 10
    assert not {image.tobytes() for image in splits.train.images} & {
        image.tobytes() for image in splits.validation.images
    }
    assert sum(path.stat().st_size for path in SAMPLE_FOLDER.iterdir()) < 3_000_000
    assert "Zalando" in (SAMPLE_FOLDER / "LICENSE").read_text()


@pytest.mark.parametrize("gzipped", [False, True])
@pytest.mark.parametrize(("root", "folder"), [(".", "."), (".", "FashionMNIST/raw"), ("FashionMNIST", "raw")])
def test_every_layout_is_read(write_data, tmp_path, root, folder, gzipped):
    write_data(tmp_path / root / folder, gzipped=gzipped)
    splits = read_whole_set(str(tmp_path / root))
    assert (len(splits.train), len(splits.validation)) == (24, 11)
    assert splits.train[23] == read_sample(None).train[23]


@pytest.mark.parametrize("gzipped", [False, True])
@pytest.mark.parametrize(
    "damage", [lambda data: data[:-20], lambda data: b"", lambda data: b"<html>"], ids=["cut", "empty", "web_page"]
)
def test_a_damaged_file_is_named(write_data, tmp_path, damage, gzipped):
    (path,) = write_data(tmp_path, gzipped=gzipped).glob("t10k-images*")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=path.name):
        read_whole_set(str(tmp_path))


def test_empty_or_inconsistent_files_are_named(write_data, tmp_path):
    with pytest.raises(ValueError, match="train-images-idx3-ubyte holds no images"):
        read_whole_set(str(write_data(tmp_path, train=0)))
    labels = write_data(tmp_path) / "train-labels-idx1-ubyte"
    labels.write_bytes(labels.read_bytes()[:-1] + b"\x0a")
    with pytest.raises(ValueError, match="train-labels-idx1-ubyte has the label 10"):
        read_whole_set(str(tmp_path))
    labels.write_bytes((tmp_path / "t10k-labels-idx1-ubyte").read_bytes())
    with pytest.raises(ValueError, match="N images and N labels"):
        read_whole_set(str(tmp_path))


@pytest.fixture
def mirror(write_data, tmp_path, monkeypatch):
    """Points torchvision at a folder of small files, served on this machine."""
    folder = write_data(tmp_path / "mirror", gzipped=True)
    resources = [(path.name, hashlib.md5(path.read_bytes()).hexdigest()) for path in folder.iterdir()]
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(FashionMNIST, "mirrors", [f"http://127.0.0.1:{server.server_port}/"])
        monkeypatch.setattr(FashionMNIST, "resources", resources)
        monkeypatch.setattr(torch.hub, "get_dir", lambda: tmp_path / "hub")
        yield folder
        server.shutdown()


def test_the_whole_set_is_downloaded_once(mirror):
    assert len(read_whole_set(None).train) == 24
    mirror.rename("gone")
    assert len(read_whole_set(None).train) == 24


def test_a_failed_download_points_to_data_root(mirror):
    mirror.rename("gone")
    with pytest.raises(OSError, match=r"cannot download Fashion-MNIST.*data\.root=DIR"):
        read_whole_set(None)
