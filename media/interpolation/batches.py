"""Several videos into one folder: which file each becomes. Needs no PyTorch."""

import os
from collections.abc import Sequence
from pathlib import Path

from ...errors import InputError
from ..files.listing import is_video, list_entries
from ..files.publishing import check_not_an_input, check_output
from ..image.images import is_animated, is_image
from ..video.formats import CONTAINERS


def videos_among(inputs: Sequence[str]) -> list[Path] | None:
    """The videos to convert one by one, or None if the inputs are a single video or the frames of one."""
    if all(is_image(name) for name in inputs) and not all(map(is_animated, inputs)):
        return None
    found = [video for name in inputs for video in _videos_in(Path(name))]
    if len(inputs) == 1 and found == [Path(inputs[0])]:
        return None
    if stills := [name for name in inputs if is_image(name) and os.path.isfile(name) and not is_animated(name)]:
        raise InputError(f"the inputs must be all images or all videos, and {stills[0]} is an image among videos")
    return found


def _videos_in(path: Path) -> list[Path]:
    """A folder with two or more still images is itself one video, whatever else it holds."""
    names = list_entries(path)[1] if path.is_dir() else []
    videos = [name for name in names if is_video(name) and (not is_image(name) or is_animated(path / name))]
    stills = [name for name in names if is_image(name) and name not in videos]
    return [path / name for name in videos] if videos and len(stills) < 2 else [path]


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
