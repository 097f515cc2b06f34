"""Video files and folders of frames: finding them, and reading clips from them by time."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from torch import Tensor

from ....errors import InputError
from ....media.files.listing import CLIP_SUFFIXES as CLIP_SUFFIXES
from ....media.files.listing import is_data, is_video, list_entries, walk
from ....media.image.images import is_image
from ....media.video.seeking import SeekingReader
from ..catalogue import Entry, Medium, PackedNames
from ..interpolation.footage import DECODING_ERRORS, FrameFolder, describe_failure

# Strides count frames at this rate, so that a clip lasts as long in any video. Folders of frames are taken to have it.
REFERENCE_RATE = 30
# Opening a video reads through its packets, which for a long one takes more time than decoding a clip.
_LONG_VIDEO_FRAMES, _KEPT_VIDEOS = 1000, 256


class UnreadableVideo(InputError):
    """The message names the file and the cause."""


def holds_frames(names: Sequence[str]) -> bool:
    """Whether a folder with these files is a clip. Images beside videos are their previews."""
    return any(map(is_image, names)) and not any(map(is_video, names))


def is_frame_folder(path: str) -> bool:
    try:
        return holds_frames(list(filter(is_data, os.listdir(path))))
    except (OSError, ValueError):
        return False


def list_videos(folder: str | os.PathLike[str]) -> list[Path]:
    """Every video and folder of frames at any depth, in numeric order."""
    return [
        Path(parent, name)
        for parent, names in walk(folder)
        for name in ([""] if holds_frames(names) else filter(is_video, names))
    ]


VIDEOS = Medium("video", "videos", "cat/1.mp4", is_video, holds_frames, (".csv", ".tsv", ".txt"))


class StoredVideo:
    """Raises `UnreadableVideo`. A frame that damage has lost is replaced by a neighbour in a video file only."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.reader: SeekingReader | FrameFolder
        with self._naming_failures():
            if path.is_dir():
                if not (names := list(filter(is_image, list_entries(path)[1]))):
                    raise InputError(f"{path} is a folder with no frames")
                self.reader = FrameFolder(path, names)
                self.times = np.arange(len(names)) / REFERENCE_RATE
            else:
                if is_image(path.name) and not is_video(path.name):  # FFmpeg would show it as one frame
                    raise InputError(f"{path} is an image; for a clip of images, name their folder")
                self.reader = SeekingReader(path)
                self.times = self.reader.times - self.reader.times[0]

    def pick(self, frames: int, stride: int, position: float) -> list[int]:
        """The frames shown at evenly spaced times. A video that is too short holds its last frame."""
        offsets = np.arange(frames) * stride / REFERENCE_RATE
        start = round(position * max(self.times[-1] - offsets[-1], 0) * REFERENCE_RATE) / REFERENCE_RATE
        # A little late, so that rounded time stamps and 29.97 frames a second do not give the frame before.
        delay = np.median(np.diff(self.times)) / 2 if len(self.times) > 1 else 0
        shown = start + offsets + 0.9 * min(delay, 0.5 / REFERENCE_RATE)
        return (np.searchsorted(self.times, shown, "right") - 1).tolist()

    def frames(self, indices: Sequence[int]) -> Iterator[Tensor]:
        lost = 0
        with self._naming_failures():
            for index, frame in zip(indices, self.reader.frames(indices), strict=True):
                lost += frame is None and isinstance(self.reader, SeekingReader)
                if lost > max(1, len(indices) // 2):  # their replacements would freeze the clip
                    raise InputError(f"{self.path} is damaged: most of the frames that its clips need are lost")
                yield self.reader.read([index])[0] if frame is None else frame

    @contextmanager
    def _naming_failures(self) -> Iterator[None]:
        try:
            yield
        except DECODING_ERRORS as error:  # FFmpeg's lack of memory too, which a damaged header causes
            raise UnreadableVideo(describe_failure(self.path, error)) from error


class StoredVideos:
    """Opens a video when it is asked for."""

    def __init__(self, entries: Sequence[Entry], class_numbers: Mapping[str, int]) -> None:
        self.paths = PackedNames(entry.path for entry in entries)
        self.labels = np.array([class_numbers[entry.label] for entry in entries], np.int64)
        self._kept: dict[int, StoredVideo] = {}

    def __len__(self) -> int:
        return len(self.labels)

    def name(self, index: int) -> str:
        return self.paths[index]

    def __getitem__(self, index: int) -> tuple[StoredVideo, int]:
        video = self._kept.get(index) or StoredVideo(Path(self.paths[index]))
        if len(video.times) >= _LONG_VIDEO_FRAMES and len(self._kept) < _KEPT_VIDEOS:
            self._kept[index] = video
        return video, int(self.labels[index])
