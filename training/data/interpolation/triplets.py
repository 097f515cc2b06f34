"""Frame triplets to train and score an interpolator on: the user's footage, Vimeo-90K and Middlebury."""

import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ....errors import InputError
from ....media.files.listing import list_entries
from ....media.files.text import read_text
from ..problems import first_few, nothing_left, report_unreadable
from ..splitting import HELD_OUT_FRACTION, Purpose, existing_root, find_split_folders, hold_out
from .footage import Clip, Source, find_sources, load_clips, read_frames

logger = logging.getLogger(__name__)

LAYOUTS = ("videos", "vimeo90k", "middlebury")
MEMORY_BUDGET = 4 * 2**30  # bytes of decoded frames, for both splits together


class Triplets(ABC):
    """Items are uint8 RGB shaped (3, 3, height, width): first, middle and last frame. Sizes may differ between items.

    An item may be a view of shared frames, so copy it before writing to it.
    """

    clip_names: list[str]
    clips: NDArray[np.int64]  # each item's position in `clip_names`

    def __len__(self) -> int:
        return len(self.clips)

    @abstractmethod
    def __getitem__(self, index: int) -> Tensor: ...


@dataclass(frozen=True)
class TripletSplits:
    train: Triplets | None  # None unless read for training
    validation: Triplets
    unreadable: list[str]


class ClipTriplets(Triplets):
    """Item i is centred on frame `middles[i]` of its clip, with `gaps[i]` frames to either side."""

    def __init__(self, parts: Sequence[tuple[Clip, range]], gaps: Sequence[int]) -> None:
        self._clips = [clip for clip, _ in parts]
        self.clip_names = [str(clip.path) for clip in self._clips]
        columns = [np.zeros((3, 0), np.int64)]
        for number, (clip, frames) in enumerate(parts):
            for gap in gaps:
                middles = clip.middles(gap)
                middles = middles[(middles - gap >= frames.start) & (middles + gap < frames.stop)]
                columns.append(np.stack(np.broadcast_arrays(number, middles, gap)))
        self.clips, self.middles, self.gaps = np.concatenate(columns, axis=1)

    def areas(self) -> NDArray[np.int64]:
        """The pixels in a frame of each item."""
        return np.array([clip.reader.height * clip.reader.width for clip in self._clips])[self.clips]

    def __getitem__(self, index: int) -> Tensor:
        return self._clips[self.clips[index]].triplet(int(self.middles[index]), int(self.gaps[index]))


class FileTriplets(Triplets):
    """Three image files to an item. Each pattern is a path under `root` in which {} stands for the item's name."""

    def __init__(self, root: Path, patterns: Sequence[str], names: Sequence[str], problems: list[str]) -> None:
        self.root, self.patterns = root, patterns
        usable = []
        for name in names:
            absent = [file for file in self._files(name) if not (os.path.isfile(file) and os.path.getsize(file))]
            problems += [f"{file} is missing or empty" for file in absent]
            if not absent:
                usable.append(name)
        self.names = np.array(usable, str)
        clip_names, self.clips = np.unique([name.partition("/")[0] for name in usable], return_inverse=True)
        self.clip_names = clip_names.tolist()

    def __getitem__(self, index: int) -> Tensor:
        return read_frames([Path(file) for file in self._files(self.names[index])])

    def _files(self, name: str) -> list[str]:
        return [os.path.join(self.root, pattern.format(name)) for pattern in self.patterns]


def read_triplets(
    layout: str,
    root: str | Path | None,
    purpose: Purpose = "train",
    *,
    gaps: Sequence[int] = (1,),
    memory_budget: int = MEMORY_BUDGET,
    val_fraction: float = HELD_OUT_FRACTION,
) -> TripletSplits:
    """`gaps` are the distances from the middle frame in training triplets of videos. Validation always takes 1."""
    if layout not in LAYOUTS:
        raise InputError(f"unknown layout {layout!r}; choose from {', '.join(LAYOUTS)}")
    if not gaps or min(gaps) < 1:
        raise InputError(f"frame gaps must be 1 or more, got {list(gaps)}")
    path = existing_root(root)
    if layout == "videos":
        splits = _read_videos(path, purpose, gaps, memory_budget, val_fraction)
    else:
        splits = _read_vimeo(path, purpose) if layout == "vimeo90k" else _read_middlebury(path, purpose)
    report_unreadable(splits.unreadable)
    for split, use in ((splits.train, "train on"), (splits.validation, "score")):
        if split is None:
            continue
        if not len(split):
            rule = ": one needs three evenly timed frames with no cut or repeat" if layout == "videos" else ""
            raise nothing_left(f"data.root {path} has no triplets to {use}{rule}", splits.unreadable)
        logger.info("%d triplets from %d clip(s) to %s", len(split), len(np.unique(split.clips)), use)
    return splits


def _read_videos(
    root: Path, purpose: Purpose, gaps: Sequence[int], memory_budget: int, fraction: float
) -> TripletSplits:
    train_folder, validation_folder = find_split_folders(root)
    if validation_folder and not train_folder and purpose == "train":
        raise InputError(f"data.root {root} has {validation_folder.name}/ but no train/")
    folder = validation_folder or train_folder or root
    scored = _sources(folder)
    trained = _sources(train_folder) if train_folder and validation_folder and purpose == "train" else []
    logger.info("looking for cuts and repeated frames in %d clip(s)", len(trained) + len(scored))
    clips, problems = load_clips(trained + scored, memory_budget)
    if trained and any(clip.decoded is None for clip in clips.values()):
        needed = sum(np.prod(clip.shape) for clip in clips.values()) / 2**30
        logger.info("reading each sample from its file, which is slow; data.memory_gib=%d would hold them", needed + 1)
    for clip in clips.values():
        if clip.lost.any() and not clip.problems():
            logger.warning("%s: leaving out %d damaged frame(s)", clip.path, clip.lost.sum())

    def whole(sources: list[Source]) -> list[tuple[Clip, range]]:
        return [(clip, range(len(clip))) for source in sources if (clip := clips.get(source.path)) is not None]

    train, validation = whole(trained), whole(scored)
    if validation_folder is None and purpose != "score":
        train, validation = _divide([clip for clip, _ in validation if len(clip.middles(1))], folder, fraction)
    return TripletSplits(
        ClipTriplets(train, gaps) if purpose == "train" else None, ClipTriplets(validation, (1,)), problems
    )


def _sources(folder: Path) -> list[Source]:
    if sources := find_sources(folder):
        return sources
    raise InputError(f"{folder} holds no videos, and no folder of three or more frames")


def _divide(
    clips: list[Clip], root: Path, fraction: float
) -> tuple[list[tuple[Clip, range]], list[tuple[Clip, range]]]:
    """Hold out whole clips, since neighbouring triplets share frames. Of a lone clip, hold out the end."""
    if len(clips) == 1:
        (clip,) = clips
        middles = clip.middles(1)
        boundary = int(middles[-max(1, round(len(middles) * fraction))]) - 1
        logger.info("%s is the only clip: validating on its frames from %d on", clip.path, boundary)
        return [(clip, range(boundary))], [(clip, range(boundary, len(clip)))]
    names = [clip.path.relative_to(root).as_posix() for clip in clips]
    held = hold_out(names, fraction)
    if held:
        chosen = first_few([names[index] for index in sorted(held)])
        logger.info(
            "no val/ folder: validating on %d of %d clips, with a fixed seed: %s", len(held), len(clips), chosen
        )
    parts = [(clip, range(len(clip))) for clip in clips]
    return [part for index, part in enumerate(parts) if index not in held], [parts[index] for index in sorted(held)]


def _read_vimeo(root: Path, purpose: Purpose) -> TripletSplits:
    if (root / "vimeo_triplet").is_dir():  # as its archive unpacks
        root /= "vimeo_triplet"
    problems: list[str] = []

    def listed(name: str) -> Triplets:
        if not (root / name).is_file():
            raise FileNotFoundError(f"data.root {root} has no {name}, which Vimeo-90K's layout has beside sequences/")
        lines = read_text(root / name).replace("\\", "/").splitlines()
        patterns = [f"sequences/{{}}/im{number}.png" for number in (1, 2, 3)]
        return FileTriplets(root, patterns, [line.strip() for line in lines if line.strip()], problems)

    train = listed("tri_trainlist.txt") if purpose == "train" else None
    return TripletSplits(train, listed("tri_testlist.txt"), problems)


def _read_middlebury(root: Path, purpose: Purpose) -> TripletSplits:
    if purpose == "train":
        raise InputError("Middlebury's layout is for evaluation only: it has no training split")
    names: set[str] = set()
    for folder in ("other-data", "other-gt-interp"):
        if not (root / folder).is_dir():
            raise FileNotFoundError(f"data.root {root} has no {folder}/, which Middlebury's layout has")
        names.update(list_entries(root / folder)[0])
    problems: list[str] = []
    patterns = ("other-data/{}/frame10.png", "other-gt-interp/{}/frame10i11.png", "other-data/{}/frame11.png")
    return TripletSplits(None, FileTriplets(root, patterns, sorted(names), problems), problems)
