"""File in, file out: retimes a video, or fills in between two images, with a callable that synthesises frames."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from fractions import Fraction
from os import PathLike
from pathlib import Path

from ...errors import InputError
from ..files.listing import list_entries
from ..files.publishing import published
from ..image.stills import deepest, write_still
from ..limits import MAX_GIF_RATE, MAX_STILL_STEPS
from ..notices import Notices
from ..video.clip import Colour, Picture, Timing
from ..video.folder_reader import FolderReader
from ..video.folder_writer import FolderWriter
from ..video.gif_writer import GifWriter
from ..video.planes import Planes, StoredFrame
from ..video.video_reader import VideoReader
from ..video.video_writer import VideoWriter
from .batches import is_video_only
from .pairs import Pair, Pairing
from .request import (
    Name,
    Source,
    check_image_request,
    check_video_request,
    is_gif,
    read_part,
    read_scale,
    writes_folder,
)
from .retiming import Number, Retiming
from .sources import DEFAULT_SOURCE_FPS, Excerpt, Reader, open_reader
from .synthesis import Between, Synthesiser

_STILLS_SECONDS, _STILLS_FPS = Fraction(1), 25  # of the clip from one of two images to the other
_BACKLOG = 4  # frames that wait on each side of the callable

Choice = dict[str, Number | None]  # factor, fps and slow


@dataclass(frozen=True)
class Summary:
    frames_read: int
    frames_written: int
    frames_made: int  # by the callable
    cuts: int
    rate: Fraction
    notices: tuple[str, ...]


def interpolate_video(
    source: Source,
    output: Name,
    between: Between,
    *,
    factor: Number | None = None,
    fps: Number | None = None,
    slow: Number | None = None,
    source_fps: Number | None = None,
    codec: str | None = None,
    crf: int | None = None,
    detect_cuts: bool = True,
    overwrite: bool = False,
    progress: Callable[[int, int], None] | None = None,
    start: Number | None = None,
    duration: Number | None = None,
    scale: Number | None = None,
    animation: bool = False,
    stretch_sound: bool = False,
) -> Summary:
    """Write `source` to `output` at a new rate or speed.

    `source` is a video, or else a folder or a list of images shown at `source_fps`. `output` is a video, a GIF, or
    with a trailing slash a folder of frames. The other arguments are the options of `widekernel interpolate`.

    `between` is a `models.FrameInterpolator`, or any `between(first, second, time)`. It gets two neighbouring frames,
    which it must not change, and a time strictly between 0 and 1. Frames are float32 RGB from 0 for black to 1 for
    white, shaped (3, height, width). It and `progress(done, total)` run on the calling thread, while two others decode
    and encode.
    """
    check_video_request(
        source, output, factor=factor, fps=fps, slow=slow, source_fps=source_fps, codec=codec, crf=crf,
        overwrite=overwrite, start=start, duration=duration, scale=scale, stretch_sound=stretch_sound,
    )  # fmt: skip
    notices, to_folder = Notices(), writes_folder(source, output)
    reader = open_reader(source, source_fps, notices)
    choice: Choice = {"factor": factor, "fps": fps, "slow": slow}
    first, length = read_part(start, duration)
    is_pair = isinstance(reader, FolderReader) and len(reader.files) == 2
    is_folder = isinstance(reader, FolderReader) and isinstance(source, str | PathLike)
    if is_folder and to_folder and any(map(is_video_only, list_entries(reader.path)[1])):
        notices.add(f"{reader.path} is read as a folder of frames, and its videos are left out; name them as inputs")
    if isinstance(reader, FolderReader) and is_pair and (not to_folder or (duration is not None and not is_folder)):
        retiming = _from_one_to_the_other(reader, choice, source_fps is not None, first, length)
        clip = Excerpt(reader, None, None, read_scale(scale), notices)
    else:
        if isinstance(reader, FolderReader) and source_fps is None and (fps or start or duration or not to_folder):
            notices.add(f"the frames are taken to be {DEFAULT_SOURCE_FPS} a second; --source-fps gives their rate")
        clip = Excerpt(reader, first, length, read_scale(scale), notices)
        retiming = Retiming(clip.timing, bounded=not clip.is_whole, **choice)  # type: ignore[arg-type]
    if isinstance(reader, FolderReader) and reader.profile and (not to_folder or reader.picture.colour.depth > 8):
        notices.add(f"the colour profile of {reader.files[0]} is left out")

    writer: VideoWriter | FolderWriter | GifWriter
    if to_folder:
        writer = _folder_writer(Path(output), reader, clip.picture, retiming.output, notices)
    elif is_gif(output):
        if retiming.output.rate > MAX_GIF_RATE:
            notices.add(f"{output} gets {MAX_GIF_RATE} frames a second, the most that browsers play of a GIF")
            retiming = retiming.at_rate(MAX_GIF_RATE)
        if isinstance(reader, VideoReader):
            notices.add(f"{output} holds 256 colours a frame, and no sound, subtitles or pixel aspect")
        writer = GifWriter(Path(output), clip.picture, retiming.output, overwrite)
    else:
        writer = VideoWriter(
            output,
            clip.picture,
            retiming.output,
            source=reader.path if isinstance(reader, VideoReader) else None,
            stretch=retiming.stretch,
            codec=codec,
            crf=crf,
            overwrite=overwrite,
            notices=notices,
            stretch_sound=stretch_sound,
            excerpt=not clip.is_whole,
        )
    always_morphs = is_pair and not (to_folder and is_folder)
    pairing = Pairing(clip.timing.rate, detect_cuts and not always_morphs, animation)
    read, written, made, cuts = _convert(
        clip, pairing, retiming, between, writer, progress or (lambda done, total: None)
    )
    if clip.is_whole and read < clip.timing.frames:
        notices.add(f"{clip.path}: only {read} of its {clip.timing.frames} packets gave a frame")
    if pairing.mostly_repeats and not animation:
        notices.add(f"{clip.path}: many frames repeat the one before, so motion will stutter; try --animation")
    return Summary(read, written, made, cuts, retiming.output.rate, tuple(notices))


def _from_one_to_the_other(
    reader: FolderReader, choice: Choice, has_rate: bool, start: Fraction | None, duration: Fraction | None
) -> Retiming:
    """Sets the reader's timing, so that two images make a clip that ends as soon as it has shown the second."""
    if start is not None or (has_rate and duration is not None):
        raise InputError("two images take either source_fps or duration for the time between them, and no start")
    if not has_rate:
        reader.timing = Timing.even(1 / (duration or _STILLS_SECONDS), 2)
        if choice["factor"] is None and choice["fps"] is None:
            choice = choice | {"fps": _STILLS_FPS}
    settings: dict = {"bounded": True, "most_factor": math.inf, **choice}
    steps = Retiming(reader.timing, **settings).factor
    if steps > MAX_STILL_STEPS:
        raise InputError(f"the two images lie more than {MAX_STILL_STEPS} frames apart; lower duration, slow or fps")
    if steps < 1:
        raise InputError("the two images lie less than one output frame apart; give a higher fps or a longer duration")
    end = reader.timing.tick * (math.ceil(steps) + 1) / steps
    reader.timing = replace(reader.timing, end=end)
    return Retiming(reader.timing, **settings)


def _convert(
    clip: Excerpt,
    pairing: Pairing,
    retiming: Retiming,
    between: Between,
    writer: VideoWriter | FolderWriter | GifWriter,
    report: Callable[[int, int], None],
) -> tuple[int, int, int, int]:
    """Returns how many frames were read, written and made, and the cuts."""
    synthesiser = Synthesiser(between, writer.colour)
    total = retiming.output.frames
    read = written = made = cuts = 0
    # The threads stop before the files that they use are closed.
    with (
        writer if isinstance(writer, VideoWriter) else writer.opened(),
        closing(clip.stored()) as frames,
        closing(pairing.pairs(frames)) as pairs,
        _thread() as decoder,
        _thread() as encoder,
    ):
        report(0, total)
        writes: deque[Future[None]] = deque()
        for pair in _ahead(pairs, decoder):
            if read and not clip.is_whole and pair.time >= clip.timing.end:
                break
            slots = list(retiming.slots(read, pair.time, pair.duration))
            times = [float(time) for slot in slots if (time := pair.progress(slot.position))]
            filled = _fill(synthesiser, pair, len(slots) - len(times), times, clip.path)
            for slot, planes in zip(slots, filled, strict=True):
                writes.append(encoder.submit(writer.write_stored, StoredFrame(planes, slot.time, slot.duration)))
                if len(writes) > _BACKLOG:
                    writes.popleft().result()
                written += 1
                report(written, max(total, written))
            read, made, cuts = read + 1, made + len(times), cuts + (pair.kind == "cut")
        for write in writes:
            write.result()
        if written < total:
            report(written, written)
    return read, written, made, cuts


def interpolate_images(
    first: Name,
    second: Name,
    output: Name,
    between: Between,
    *,
    time: float = 0.5,
    overwrite: bool = False,
    scale: Number | None = None,
) -> Summary:
    """Write the image that lies at `time` between two others. `between` is as for `interpolate_video`."""
    check_image_request(first, second, output, time=time, overwrite=overwrite, scale=scale)
    target, notices = Path(output), Notices()
    reader = FolderReader([first, second], 1, notices)
    colour = Colour(depth=min(reader.picture.colour.depth, deepest(target)))
    if colour.depth < reader.picture.colour.depth:
        notices.add(f"{target} holds 8 of the images' 16 bits; PNG and TIFF hold all")
    if reader.profile and (colour.depth > 8 or target.suffix.lower() in (".bmp", ".ppm")):
        notices.add(f"the colour profile of {first} is left out")
    before, after = (frame.planes for frame in Excerpt(reader, None, None, read_scale(scale), notices).stored())
    with published(target, overwrite=overwrite) as partial:
        [planes] = Synthesiser(between, colour).between(before, after, [time], f"of {first} and {second}")
        try:
            write_still(partial, target.suffix, planes.arrays[0], reader.profile)
        except (OSError, ValueError) as error:  # Pillow's encoders refuse some sizes with a ValueError
            kind = OSError if isinstance(error, OSError) else InputError
            raise kind(f"cannot write {target}: {getattr(error, 'strerror', None) or error}") from error
    return Summary(2, 1, 1, 0, Fraction(0), tuple(notices))


def _folder_writer(path: Path, reader: Reader, picture: Picture, timing: Timing, notices: Notices) -> FolderWriter:
    if isinstance(reader, FolderReader):
        return FolderWriter(path, picture, timing, reader.profile)
    notices.add(f"{path} holds only the frames: no times, sound, subtitles, pixel aspect or colour tags")
    return FolderWriter(path, picture, timing)


def _fill(synthesiser: Synthesiser, pair: Pair, copies: int, times: list[float], source: Path) -> Iterator[Planes]:
    """The output's frames while a source frame is shown: copies of it, and then the new ones."""
    if copies:
        yield from [synthesiser.copy(pair.first)] * copies
    if times:
        yield from synthesiser.between(pair.first, pair.second, times, f"at {float(pair.time):.3f} s of {source}")


@contextmanager
def _thread() -> Iterator[ThreadPoolExecutor]:
    executor = ThreadPoolExecutor(1, "widekernel-media")
    try:
        yield executor
    finally:
        executor.shutdown(cancel_futures=True)


def _ahead(pairs: Iterator[Pair], thread: ThreadPoolExecutor) -> Iterator[Pair]:
    def read() -> Pair | None:
        return next(pairs, None)

    reads = deque(thread.submit(read) for _ in range(_BACKLOG))
    while (pair := reads.popleft().result()) is not None:
        reads.append(thread.submit(read))
        yield pair
