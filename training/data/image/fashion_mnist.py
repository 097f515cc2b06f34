"""Fashion-MNIST: the bundled sample, the whole set, or a folder in its format."""

from pathlib import Path

import torch
from PIL import Image
from torchvision.datasets import FashionMNIST

from ....errors import InputError
from ....media.image.idx import read_idx
from ..labelled import Splits

SAMPLE_FOLDER = Path(__file__).with_name("fashion_sample")
_TORCHVISION_FOLDER = Path("FashionMNIST", "raw")


class IdxImages:
    """One split, held in memory."""

    def __init__(self, root: Path, split: str) -> None:
        image_file = _find(root, f"{split}-images-idx3-ubyte")
        label_file = _find(root, f"{split}-labels-idx1-ubyte")
        self.images, self.labels = read_idx(image_file), read_idx(label_file)
        if self.images.ndim != 3 or self.labels.shape != self.images.shape[:1]:
            raise InputError(
                f"{image_file} and {label_file} must hold N images and N labels, "
                f"got the shapes {self.images.shape} and {self.labels.shape}"
            )
        if self.images.size == 0:
            raise InputError(f"{image_file} holds no images")
        if self.labels.max() >= len(FashionMNIST.classes):
            raise InputError(f"{label_file} has the label {self.labels.max()}; Fashion-MNIST's run from 0 to 9")

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Image.Image, int]:
        return Image.fromarray(self.images[index]), int(self.labels[index])


def read_sample(root: str | None) -> Splits:
    return _read(Path(root) if root else SAMPLE_FOLDER)


def read_whole_set(root: str | None) -> Splits:
    return _read(Path(root) if root else _download())


def _read(root: Path) -> Splits:
    return Splits(IdxImages(root, "train"), IdxImages(root, "t10k"), list(FashionMNIST.classes))


def _find(root: Path, name: str) -> Path:
    if not root.is_dir():
        raise FileNotFoundError(f"data.root {root} is not a folder")
    for folder in (root, root / _TORCHVISION_FOLDER, root / _TORCHVISION_FOLDER.name):
        for path in (folder / name, folder / f"{name}.gz"):
            if path.is_file():
                return path
    raise FileNotFoundError(
        f"data.root {root} has no {name} or {name}.gz, nor has {_TORCHVISION_FOLDER} in it; "
        "for your own images, add data=folder"
    )


def _download() -> Path:
    root = Path(torch.hub.get_dir(), "datasets")
    try:
        FashionMNIST(root, download=True)
    except (OSError, RuntimeError) as error:
        raise OSError(
            f"cannot download Fashion-MNIST to {root} ({' '.join(str(error).split())}); "
            "pass data.root=DIR to read its four IDX files from a folder"
        ) from error
    return root
