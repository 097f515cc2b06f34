"""Videos and folders of frames, and the places in them where a frame lies midway between two others."""

import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor

from ....errors import InputError
from ....media.files.listing import walk
from ....media.image.images import UnreadableImage, is_image, read_image
from ....media.interpolation.cuts import is_cut, thumbnail
from ....media.pyav import av
from ....media.video.seeking import VIDEO_SUFFIXES, SeekingReader

# Repeats are found by the largest change in a thumbnail, in 8-bit levels. Lossy codecs do not repeat a frame exactly,
# so a faint change also counts where the frames nearby change far more.
_NO_CHANGE, _FAINT_CHANGE, _FRACTION_OF_NEARBY, _NEARBY = 0.5, 5.0, 0.15, 3
_UNEVEN = 0.2  # how far the times before and after the middle frame may differ, as a fraction of the longer
_SPAN = 64  # the fewest frames in one thread's task
_MAX_THREADS = 16
DECODING_ERRORS = (ValueError, OSError, av.FFmpegError)


class FrameFolder:
    """Images in numeric order, read like a `SeekingReader`."""

    def __init__(self, path: Path, names: list[str]) -> None:
        self.path = path
        self.names = np.array(names)
        self.keyframes = self.times = np.arange(len(names))
        self.problems: dict[int, str] = {}
        first = next((frame for index in range(len(names)) if (frame := self._load(index)) is not None), None)
        if first is None:
            raise InputError(f"{path} holds no frame that can be read: {self.problems[0]}")
        _, self.height, self.width = first.shape

    def __len__(self) -> int:
        return len(self.names)

    def read(self, indices: Sequence[int]) -> Tensor:
        return read_frames([self.path / self.names[index] for index in indices])

    def frames(self, indices: Iterable[int]) -> Iterator[Tensor | None]:
        for index in indices:
            frame = self._load(index)
            if frame is not None and frame.shape[1:] != (self.height, self.width):
                raise InputError(f"{self.path} is not one clip: {self.names[index]} differs in size from the first")
            yield frame

    def _load(self, index: int) -> Tensor | None:
        try:
            return pil_to_tensor(read_image(self.path / self.names[index]))
        except UnreadableImage as error:
            self.problems[index] = str(error)
            return None


def read_frames(files: Sequence[Path]) -> Tensor:
    frames = [pil_to_tensor(read_image(file)) for file in files]
    for file, frame in zip(files, frames, strict=True):
        if frame.shape != frames[0].shape:
            raise UnreadableImage(f"{file} differs in size from {files[0].name}")
    return torch.stack(frames)


@dataclass(frozen=True)
class Source:
    """A video file, or a folder with the names of its frames."""

    path: Path
    frame_names: list[str] | None = None


def find_sources(root: Path) -> list[Source]:
    if not root.is_dir():
        return [Source(root)]
    sources = []
    for folder, names in walk(root):
        sources += [Source(Path(folder, name)) for name in names if name.lower().endswith(VIDEO_SUFFIXES)]
        if len(images := list(filter(is_image, names))) >= 3:
            sources.append(Source(Path(folder), images))
    return sources


class Clip:
    """One source. `changes` and `cuts` compare each frame with the next, and are filled in by `scan`."""

    def __init__(self, source: Source) -> None:
        self.path = source.path
        self.reader = FrameFolder(self.path, source.frame_names) if source.frame_names else SeekingReader(self.path)
        self.decoded: Tensor | None = None
        self.changes = np.zeros(len(self) - 1, np.float32)
        self.cuts = np.zeros(len(self) - 1, bool)
        self.lost = np.zeros(len(self), bool)

    def __len__(self) -> int:
        return len(self.reader)

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return len(self), 3, self.reader.height, self.reader.width

    def triplet(self, middle: int, gap: int) -> Tensor:
        if self.decoded is None:
            return self.reader.read([middle - gap, middle, middle + gap])
        return self.decoded[middle - gap : middle + gap + 1 : gap]

    def spans(self) -> list[range]:
        """Runs of frames that decode independently. Each ends with the first frame of the next."""
        starts = [0]
        for keyframe in self.reader.keyframes.tolist():
            if keyframe - starts[-1] >= _SPAN:
                starts.append(keyframe)
        return [range(start, stop + 1) for start, stop in pairwise([*starts, len(self) - 1])]

    def scan(self, span: range) -> None:
        previous = None
        for index, frame in zip(span, self.reader.frames(span), strict=True):
            if frame is None:
                self.lost[index], previous = True, None
                continue
            if self.decoded is not None:
                self.decoded[index] = frame
            small = thumbnail(frame) / 255
            if previous is not None:
                self.changes[index - 1] = float((small - previous).abs().max()) * 255
                self.cuts[index - 1] = is_cut(previous, small)
            previous = small

    def middles(self, gap: int) -> NDArray[np.int64]:
        """The frames with no cut, repeat or loss within `gap`, and midway in time between the two that far off."""
        if len(self) <= 2 * gap:
            return np.zeros(0, np.int64)
        nearby = sliding_window_view(np.pad(self.changes, _NEARBY), 2 * _NEARBY + 1).max(1)
        repeats = self.changes < np.clip(nearby * _FRACTION_OF_NEARBY, _NO_CHANGE, _FAINT_CHANGE)
        broken = sliding_window_view(repeats | self.cuts, 2 * gap).any(1)  # no change is recorded beside a lost frame
        steps = self.reader.times[gap:] - self.reader.times[:-gap]
        before, after = steps[:-gap], steps[gap:]
        return np.flatnonzero(~broken & (abs(before - after) <= _UNEVEN * np.maximum(before, after))) + gap

    def problems(self) -> list[str]:
        if isinstance(self.reader, FrameFolder):
            return [problem for _, problem in sorted(self.reader.problems.items())]
        return []


def load_clips(sources: Sequence[Source], memory_budget: int) -> tuple[dict[Path, Clip], list[str]]:
    """Decode every frame once, and keep them if all fit the budget. Also returns what could not be read."""
    failures: dict[Path, str] = {}

    def open_clip(source: Source) -> Clip | None:
        try:
            return Clip(source)
        except DECODING_ERRORS as error:
            failures[source.path] = describe_failure(source.path, error)
            return None

    def scan(task: tuple[Clip, range]) -> None:
        clip, span = task
        try:
            clip.scan(span)
        except DECODING_ERRORS as error:
            failures[clip.path] = describe_failure(clip.path, error)

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    torch_threads = torch.get_num_threads()
    # Otherwise every thread would start its own pool of PyTorch threads.
    pool = ThreadPoolExecutor(min(cores, _MAX_THREADS), initializer=torch.set_num_threads, initargs=(1,))
    try:
        clips = [clip for clip in pool.map(open_clip, sources) if clip is not None]
        if sum(int(np.prod(clip.shape)) for clip in clips) <= memory_budget:
            for clip in clips:
                clip.decoded = torch.empty(clip.shape, dtype=torch.uint8)
        tasks = [(clip, span) for clip in clips for span in clip.spans()]
        list(pool.map(scan, sorted(tasks, key=lambda task: -len(task[1]) * task[0].shape[2] * task[0].shape[3])))
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(torch_threads)
    usable = {clip.path: clip for clip in clips if clip.path not in failures}
    problems = [failures[source.path] for source in sources if source.path in failures]
    return usable, problems + [problem for clip in usable.values() for problem in clip.problems()]


def describe_failure(path: Path, error: Exception) -> str:
    """Our own messages have the file's name, and a decoder's do not."""
    return str(error) if isinstance(error, InputError) else f"{path}: {getattr(error, 'strerror', None) or error}"
