"""Checks a request's paths, numbers and file headers. Needs no PyTorch, so a refusal is immediate."""

import os
from collections.abc import Sequence
from fractions import Fraction
from os import PathLike
from pathlib import Path
from typing import Any

from ...errors import InputError
from ..files.publishing import check_not_an_input, check_output, check_output_folder
from ..image.images import is_animated
from ..image.stills import deepest, inspect_stills, list_stills
from ..limits import check_size, frame_rate, positive_fraction, seconds
from ..video.formats import check_crf, choose_codec, choose_container
from ..video.opening import main_video, open_input
from .retiming import Number, read_choice

Name = str | PathLike[str]
Source = Name | Sequence[Name]  # a video, a folder of frames, or a list of images


def writes_folder(source: Source, output: Name) -> bool:
    """A trailing slash asks for a folder of frames. So does a name with no suffix, where the source is frames too."""
    return os.fspath(output).endswith(("/", os.sep)) or (not Path(output).suffix and is_frames(source))


def is_frames(source: Source) -> bool:
    return not isinstance(source, str | PathLike) or Path(source).is_dir()


def is_gif(output: Name) -> bool:
    return Path(output).suffix.lower() == ".gif"


def read_part(start: Number | None, duration: Number | None) -> tuple[Fraction | None, Fraction | None]:
    """Both in seconds."""
    length = None if duration is None else seconds("duration", duration)
    if length == 0:
        raise InputError(f"duration must be positive, not {duration!r}")
    return None if start is None else seconds("start", start), length


def read_scale(scale: Number | None) -> Fraction:
    return Fraction(1) if scale is None else positive_fraction("scale", scale)


def check_settings(
    *,
    factor: Number | None = None,
    fps: Number | None = None,
    slow: Number | None = None,
    source_fps: Number | None = None,
    start: Number | None = None,
    duration: Number | None = None,
    scale: Number | None = None,
    stretch_sound: bool = False,
) -> None:
    """Those that are wrong whatever the files."""
    read_choice(factor, fps, slow)
    read_part(start, duration)
    read_scale(scale)
    if source_fps is not None:
        frame_rate("source_fps", source_fps)
    if stretch_sound and slow is None:
        raise InputError("stretch_sound is for slow motion; give slow too")


def check_video_request(
    source: Source,
    output: Name,
    *,
    source_fps: Number | None = None,
    codec: str | None = None,
    crf: int | None = None,
    overwrite: bool = False,
    **settings: Any,
) -> None:
    """`settings` are those of `check_settings`."""
    check_settings(source_fps=source_fps, **settings)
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
        if not is_gif(target):
            choose_container(target, also=(".gif",))
            if codec is not None:  # the default follows the source's depth
                check_crf(choose_codec(target, codec, 8), crf)
        elif codec is not None or crf is not None:
            raise InputError(f"codec and crf are for videos, and the output {target} is a GIF")

    if is_frames(source):
        inspect_stills(list_stills(names[0])[:1] if isinstance(source, str | PathLike) else names[:1])
        return
    if is_animated(names[0], ("WEBP",)):
        inspect_stills(names)
    else:
        with open_input(names[0]) as container:
            decoder = main_video(container, names[0]).codec_context
            check_size(names[0], decoder.width, decoder.height)
    if source_fps is not None:
        raise InputError(f"source_fps is for folders of frames; {source} has its own timestamps")


def check_image_request(
    first: Name, second: Name, output: Name, *, time: float = 0.5, overwrite: bool = False, scale: Number | None = None
) -> None:
    read_scale(scale)
    if not 0 < time < 1:
        raise InputError(f"time must lie strictly between 0 and 1, not {time}")
    check_not_an_input(Path(output), [first, second])
    check_output(Path(output), overwrite=overwrite)
    deepest(Path(output))
    inspect_stills([Path(first), Path(second)])
