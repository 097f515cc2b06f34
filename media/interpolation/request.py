"""Checks a request's paths, numbers and file headers. Needs no PyTorch, so a refusal is immediate."""

import os
from collections.abc import Sequence
from os import PathLike
from pathlib import Path

from ...errors import InputError
from ..files.publishing import check_not_an_input, check_output, check_output_folder
from ..image.stills import deepest, inspect_stills, list_stills
from ..limits import check_size, frame_rate
from ..video.formats import check_crf, choose_codec, choose_container
from ..video.probe import main_video, open_input
from .retiming import Number, read_choice

Name = str | PathLike[str]
Source = Name | Sequence[Name]  # a video, a folder of frames, or a list of images


def writes_folder(source: Source, output: Name) -> bool:
    """A trailing slash asks for a folder of frames. So does a name with no suffix, where the source is frames too."""
    return os.fspath(output).endswith(("/", os.sep)) or (not Path(output).suffix and is_frames(source))


def is_frames(source: Source) -> bool:
    return not isinstance(source, str | PathLike) or Path(source).is_dir()


def check_video_request(
    source: Source,
    output: Name,
    *,
    factor: Number | None = None,
    fps: Number | None = None,
    slow: Number | None = None,
    source_fps: Number | None = None,
    codec: str | None = None,
    crf: int | None = None,
    overwrite: bool = False,
) -> None:
    read_choice(factor, fps, slow)
    if source_fps is not None:
        frame_rate("source_fps", source_fps)
    names = [Path(source)] if isinstance(source, str | PathLike) else [Path(name) for name in source]
    if not names:
        raise InputError("the list of source images is empty")

    target = Path(output)
    if writes_folder(source, output):
        check_output_folder(target)
        if codec is not None or crf is not None:
            raise InputError(f"codec and crf are for videos, and the output {target} is a folder of PNG frames")
    else:
        check_not_an_input(target, list_stills(names[0]) if names[0].is_dir() else names)
        check_output(target, overwrite=overwrite)
        choose_container(target)
        if codec is not None:  # the default follows the source's depth
            check_crf(choose_codec(target, codec, 8), crf)

    if is_frames(source):
        inspect_stills(list_stills(names[0])[:1] if isinstance(source, str | PathLike) else names[:1])
        return
    with open_input(names[0]) as container:
        decoder = main_video(container, names[0]).codec_context
        check_size(names[0], decoder.width, decoder.height)
    if source_fps is not None:
        raise InputError(f"source_fps is for folders of frames; {source} has its own timestamps")


def check_image_request(first: Name, second: Name, output: Name, *, time: float = 0.5, overwrite: bool = False) -> None:
    if not 0 < time < 1:
        raise InputError(f"time must lie strictly between 0 and 1, not {time}")
    check_not_an_input(Path(output), [first, second])
    check_output(Path(output), overwrite=overwrite)
    deepest(Path(output))
    inspect_stills([Path(first), Path(second)])
