"""Several videos into one folder: which file each becomes. Needs no PyTorch."""

import os
from collections.abc import Sequence
from pathlib import Path

from ...errors import InputError
from ..files.listing import is_video, list_entries
from ..files.publishing import check_not_an_input, check_output
from ..image.images import is_animated, is_image
from ..video.formats import CONTAINERS

_ANIMATIONS = ("GIF", "WEBP", "PNG", "AVIF")
# Data sets do not use these, but discs, cameras and editors do.
_MORE_SUFFIXES = (".vob", ".m2v", ".m2t", ".dv", ".asf", ".f4v", ".divx", ".3g2", ".h264", ".h265", ".hevc", ".apng")


def videos_among(inputs: Sequence[str]) -> list[Path] | None:
    """The videos to convert one by one, or None if the inputs are a single video or the frames of one."""
    if all(is_image(name) for name in inputs) and any(map(_is_still, inputs)):
        return None
    found = [video for name in inputs for video in _videos_in(Path(name))]
    if len(inputs) == 1 and found == [Path(inputs[0])]:
        return None
    if stills := [name for name in inputs if os.path.isfile(name) and _is_still(name)]:
        raise InputError(f"the inputs must be all images or all videos, and {stills[0]} is an image among videos")
    return found


def _videos_in(path: Path) -> list[Path]:
    """A folder with two or more still images is itself one video. Those named after a video are its thumbnails."""
    names = list_entries(path)[1] if path.is_dir() else []
    stems = {Path(name).stem for name in names if is_video_only(name)}
    videos, stills = [], 0
    for name in names:
        if _is_still(path / name):
            if Path(name).stem not in stems:
                stills += 1
            if stills == 2:  # without opening the rest of what may be many frames
                return [path]
        elif is_image(name) or is_video_only(name):
            videos.append(path / name)
    return videos or [path]


def is_video_only(name: str) -> bool:
    """By its name. A GIF can be a frame too."""
    return (is_video(name) or name.lower().endswith(_MORE_SUFFIXES)) and not is_image(name)


def _is_still(path: str | Path) -> bool:
    return is_image(str(path)) and not is_animated(path, _ANIMATIONS)


def plan_outputs(videos: Sequence[Path], output: str, codec: str | None, overwrite: bool) -> dict[Path, Path]:
    """Each video by its output, which keeps its name, and its container where that can be written."""
    folder = Path(output)
    if not (folder.is_dir() or (output.endswith(("/", os.sep)) and not folder.exists())):
        raise InputError(f"several videos need a folder as the output, such as out/, not {output}")
    plan: dict[Path, Path] = {}
    taken: dict[str, Path] = {}
    for video in videos:
        if not video.exists():
            raise FileNotFoundError(f"{video} does not exist")
        target = folder / _name(video, codec)
        if (other := taken.setdefault(target.name.casefold(), video)) is not video:  # some file systems ignore case
            raise InputError(f"{other} and {video} would both become {target}")
        if folder.is_dir():
            check_not_an_input(target, videos)
            check_output(target, overwrite=overwrite)
        plan[target] = video
    return plan


def _name(video: Path, codec: str | None) -> str:
    stem, own = (video.resolve().name, "") if video.is_dir() else (video.stem, video.suffix)
    if own.lower() == ".gif" and codec is None:
        return video.name
    fitting = (suffix for suffix in (own, *CONTAINERS) if suffix.lower() in CONTAINERS)
    return stem + next(suffix for suffix in fitting if codec is None or codec in CONTAINERS[suffix.lower()].video)
