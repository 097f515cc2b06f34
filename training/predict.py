"""Classifies images or videos, read and preprocessed as in evaluation."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from .. import moves
from ..errors import DivergenceError, InputError
from ..media.image.images import UnreadableImage, list_images, read_image
from ..models import TrainedClassifier
from ..models.deploy.outputs import main_output
from ..models.devices import true_float32, usable_device
from ..models.video.clips import takes_clips
from .data.image.preprocessing import Preprocess
from .data.video.clip_config import check_views
from .data.video.clip_views import ViewReader, average_views

PUBLISHED_CLIPS, PUBLISHED_CROPS = 10, 3


@dataclass(frozen=True)
class Prediction:
    """The likeliest classes of a file, best first, or why it could not be read."""

    file: Path
    classes: list[str] = field(default_factory=list)
    probabilities: list[float] = field(default_factory=list)
    error: str | None = None


def find_images(inputs: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """The files among `inputs`, and the images at any depth of its folders."""
    return _find(inputs, list_images, "images")


def find_videos(inputs: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """The files among `inputs`, and the videos and folders of frames at any depth of its folders."""
    from .data.video.stored_videos import list_videos  # late, so that images do not need PyAV

    return _find(inputs, list_videos, "videos or frames")


def _find(inputs: Iterable[str | os.PathLike[str]], list_folder: Callable[[Path], list[Path]], kind: str) -> list[Path]:
    files = []
    for path in (Path(os.path.expanduser(input)) for input in inputs):
        if not path.exists():
            raise FileNotFoundError(f"{path} does not exist")
        if not (found := list_folder(path) if path.is_dir() else [path]):
            raise InputError(f"the folder {path} holds no {kind}")
        files += found
    return files


def predict(
    classifier: TrainedClassifier,
    inputs: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    *,
    top: int = 5,
    batch_size: int = 32,
    device: torch.device | str | None = None,
    clips: int | None = None,
    crops: int | None = None,
    threshold: float | None = None,
) -> Iterator[Prediction]:
    """Yield a prediction for each image or video of these files and folders, in order. The model moves to `device`.

    A video model averages `clips` x `crops` views: by default as many as validated it, else the published 10 x 3.
    Of the `top` classes, those less likely than `threshold` are left out.
    """
    if top < 1 or batch_size < 1:
        raise InputError(f"top and batch_size must be at least 1, got {top} and {batch_size}")
    inputs = [inputs] if isinstance(inputs, (str, os.PathLike)) else inputs
    description = classifier.description
    if takes_clips(description.model_name):
        files, kind = find_videos(inputs), _for_videos(classifier, batch_size, clips, crops)
    elif clips or crops:
        raise InputError(f"clips and crops are for video models, and {description.model_name} takes images")
    else:
        files, kind = find_images(inputs), _for_images(classifier, batch_size)
    classifier.model.to(usable_device(device))

    def read(file: Path) -> Tensor | str:
        try:
            return kind.read(file)
        except kind.unreadable as error:
            return str(error)

    with ThreadPoolExecutor(torch.get_num_threads()) as readers:
        for start in range(0, len(files), kind.batch_files):
            batch = files[start : start + kind.batch_files]
            samples = list(readers.map(read, batch))
            ranked = iter(
                _rank(
                    classifier, kind, [sample for sample in samples if isinstance(sample, Tensor)], top, threshold or 0
                )
            )
            for file, sample in zip(batch, samples, strict=True):
                yield Prediction(file, error=sample) if isinstance(sample, str) else Prediction(file, *next(ranked))


class _Kind(NamedTuple):
    read: Callable[[Path], Tensor]
    classify: Callable[[Tensor], Tensor]  # a stack of what was read, on the model's device
    batch_files: int
    unreadable: type[Exception]  # what `read` raises for a file to skip


def _run(classifier: TrainedClassifier, batch: Tensor) -> Tensor:
    return main_output(classifier.model(batch.to(next(classifier.model.parameters()))))


def _for_images(classifier: TrainedClassifier, batch_size: int) -> _Kind:
    if len(classifier.input_size) != 3 or classifier.input_size[0] not in (1, 3):
        raise InputError(
            f"{classifier.description.model_name} takes tensors of shape {classifier.input_size}, not images"
        )
    preprocess = Preprocess(classifier.description.preprocessing)
    return _Kind(lambda file: preprocess(read_image(file)), partial(_run, classifier), batch_size, UnreadableImage)


def _for_videos(classifier: TrainedClassifier, batch_size: int, clips: int | None, crops: int | None) -> _Kind:
    from .data.video.stored_videos import StoredVideo, UnreadableVideo

    preprocessing, validated = classifier.description.preprocessing, classifier.description.data
    clips = validated.get("clips", PUBLISHED_CLIPS) if clips is None else clips
    crops = validated.get("crops", PUBLISHED_CROPS) if crops is None else crops
    check_views(clips, crops)
    reader = ViewReader(preprocessing)
    return _Kind(
        lambda file: reader.even_views(StoredVideo(file), clips, crops),
        lambda videos: average_views(partial(_run, classifier), videos, preprocessing, batch_size),
        max(1, batch_size // (clips * crops)),
        UnreadableVideo,
    )


def _rank(
    classifier: TrainedClassifier, kind: _Kind, samples: Sequence[Tensor], top: int, threshold: float
) -> list[tuple[list[str], list[float]]]:
    if not samples:
        return []
    with torch.no_grad(), true_float32():
        logits = kind.classify(torch.stack(list(samples)).to(next(classifier.model.parameters()).device)).float().cpu()
    if not logits.isfinite().all():
        raise DivergenceError("the model's outputs hold NaN or Inf: its weights are damaged, or training diverged")
    names = classifier.description.class_names
    indices = logits.topk(min(top, len(names))).indices
    probabilities = (logits.sigmoid() if classifier.description.multi_label else logits.softmax(1)).gather(1, indices)
    return [
        ([names[index] for index in row[kept].tolist()], scores[kept].tolist())
        for row, scores, kept in zip(indices, probabilities, probabilities >= threshold, strict=True)
    ]


__getattr__ = moves.attributes_of(__name__)
