"""Classifies picture files, read and preprocessed as in evaluation."""

import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from ..media.images import UnreadablePicture, list_pictures, read_picture
from ..models import TrainedClassifier
from ..models.devices import true_float32, usable_device
from .data.preprocessing import Preprocess


@dataclass(frozen=True)
class Prediction:
    """The likeliest classes of a file, best first, or why it could not be read."""

    file: Path
    classes: list[str] = field(default_factory=list)
    probabilities: list[float] = field(default_factory=list)
    error: str | None = None


def find_pictures(inputs: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """The files among `inputs`, and the pictures at any depth of its folders."""
    files = []
    for path in (Path(input).expanduser() for input in inputs):
        if not path.exists():
            raise FileNotFoundError(f"{path} does not exist")
        if not (found := list_pictures(path) if path.is_dir() else [path]):
            raise ValueError(f"the folder {path} holds no pictures")
        files += found
    return files


def predict(
    classifier: TrainedClassifier,
    inputs: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    *,
    top: int = 5,
    batch_size: int = 32,
    device: torch.device | str | None = None,
) -> Iterator[Prediction]:
    """Yield a prediction for each picture of these files and folders, in order. The model moves to `device`."""
    if top < 1 or batch_size < 1:
        raise ValueError(f"top and batch_size must be at least 1, got {top} and {batch_size}")
    files = find_pictures([inputs] if isinstance(inputs, (str, os.PathLike)) else inputs)
    classifier.model.to(usable_device(device))
    preprocess = Preprocess(classifier.description.preprocessing)

    def read(file: Path) -> Tensor | str:
        try:
            return preprocess(read_picture(file))
        except UnreadablePicture as error:
            return str(error)

    with ThreadPoolExecutor(torch.get_num_threads()) as readers:
        for start in range(0, len(files), batch_size):
            batch = files[start : start + batch_size]
            samples = list(readers.map(read, batch))
            ranked = iter(_rank(classifier, [sample for sample in samples if isinstance(sample, Tensor)], top))
            for file, sample in zip(batch, samples, strict=True):
                yield Prediction(file, error=sample) if isinstance(sample, str) else Prediction(file, *next(ranked))


def _rank(classifier: TrainedClassifier, samples: Sequence[Tensor], top: int) -> list[tuple[list[str], list[float]]]:
    if not samples:
        return []
    with torch.no_grad(), true_float32():
        logits = classifier.model(torch.stack(list(samples)).to(next(classifier.model.parameters()))).float().cpu()
    if not logits.isfinite().all():
        raise FloatingPointError("the model's outputs hold NaN or Inf: its weights are damaged, or training diverged")
    names = classifier.description.class_names
    indices = logits.topk(min(top, len(names))).indices
    probabilities = logits.softmax(1).gather(1, indices)
    return [
        ([names[index] for index in row], shares)
        for row, shares in zip(indices.tolist(), probabilities.tolist(), strict=True)
    ]
