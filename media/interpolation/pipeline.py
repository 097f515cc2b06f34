"""File in, file out: retimes a video, or fills in between two images, with a callable that synthesises frames."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from fractions import Fraction
from os import PathLike
from pathlib import Path
from typing import Literal, NamedTuple

from torch import Tensor

from ...errors import InputError
from ..files.publishing import published
from ..image.stills import deepest, write_still
from ..notices import Notices
from ..video.clip import Colour, Timing
from ..video.colour import planes_to_rgb
from ..video.folder_reader import FolderReader
from ..video.folder_writer import FolderWriter
from ..video.planes import Planes, StoredFrame
from ..video.video_reader import VideoReader
from ..video.video_writer import VideoWriter
from .cuts import NEIGHBOURS, Change, is_cut_among, thumbnail
from .request import Name, Source, check_image_request, check_video_request, is_frames, writes_folder
from .retiming import Number, Retiming, Slot
from .synthesis import Between, Synthesiser

DEFAULT_SOURCE_FPS = 25
_PREVIEW_SIDE = 192  # the least rows and columns that the search for cuts reads
_PAUSE_SECONDS, _PAUSE_FRAMES = 1, 10  # a frame longer than both is a pause, as in screen recordings
_BACKLOG = 4  # frames that wait on each side of the callable


@dataclass(frozen=True)
class Summary:
    frames_read: int
    frames_written: int
    frames_made: int  # by the callable
    cuts: int
    rate: Fraction
    notices: tuple[str, ...]


class _Pair(NamedTuple):
    first: StoredFrame
    second: StoredFrame
    kind: Literal["motion", "repeat", "cut", "end"]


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
) -> Summary:
    """Write `source` to `output` at a new rate or speed.

    `source` is a video, or else a folder or a list of images shown at `source_fps`. `output` is a video, or with a
    trailing slash a folder of frames.

    `between` is a `models.FrameInterpolator`, or any `between(first, second, time)`. It gets two neighbouring frames,
    which it must not change, and a time strictly between 0 and 1. Frames are float32 RGB from 0 for black to 1 for
    white, shaped (3, height, width). It and `progress(done, total)` run on the calling thread, while two others decode
    and encode.
    """
    check_video_request(
        source, output, factor=factor, fps=fps, slow=slow, source_fps=source_fps, codec=codec, crf=crf,
        overwrite=overwrite,
    )  # fmt: skip
    notices, to_folder = Notices(), writes_folder(source, output)
    reader: VideoReader | FolderReader
    if isinstance(source, str | PathLike) and not is_frames(source):
        reader = VideoReader(source, notices)
    else:
        reader = FolderReader(source, DEFAULT_SOURCE_FPS if source_fps is None else source_fps, notices)
        if source_fps is None and (fps is not None or not to_folder):
            notices.add(f"the frames are taken to be {DEFAULT_SOURCE_FPS} a second; --source-fps gives their rate")
        if reader.profile and (not to_folder or reader.picture.colour.depth > 8):
            notices.add(f"the colour profile of {reader.files[0]} is left out")
        if not isinstance(source, str | PathLike) and len(source) == 2:  # two named images are always interpolated
            detect_cuts = False
    retiming = Retiming(reader.timing, factor=factor, fps=fps, slow=slow)
    writer: VideoWriter | FolderWriter
    if to_folder:
        writer = _folder_writer(Path(output), reader, retiming.output, notices)
    else:
        writer = VideoWriter(
            output,
            reader.picture,
            retiming.output,
            source=reader.path if isinstance(reader, VideoReader) else None,
            stretch=retiming.stretch,
            codec=codec,
            crf=crf,
            overwrite=overwrite,
            notices=notices,
        )
    synthesiser = Synthesiser(between, writer.colour)
    report = progress or (lambda done, total: None)
    total = retiming.output.frames
    read = written = made = cuts = 0
    # The threads stop before the files that they use are closed.
    with (
        writer.opened() if isinstance(writer, FolderWriter) else writer,
        closing(_pairs(reader, detect_cuts)) as pairs,
        _thread() as decoder,
        _thread() as encoder,
    ):
        report(0, total)
        writes: deque[Future[None]] = deque()
        for pair in _ahead(pairs, decoder):
            slots = list(retiming.slots(read, pair.first.time, pair.first.duration))
            new = [slot for slot in slots if slot.position and pair.kind == "motion"]
            for slot, planes in zip(
                slots, _fill(synthesiser, pair, len(slots) - len(new), new, reader.path), strict=True
            ):
                writes.append(encoder.submit(writer.write_stored, StoredFrame(planes, slot.time, slot.duration)))
                if len(writes) > _BACKLOG:
                    writes.popleft().result()
                written += 1
                report(written, max(total, written))
            read, made, cuts = read + 1, made + len(new), cuts + (pair.kind == "cut")
        for write in writes:
            write.result()
        if read < reader.timing.frames:
            notices.add(f"{reader.path}: only {read} of its {reader.timing.frames} packets gave a frame")
        if written < total:
            report(written, written)
    return Summary(read, written, made, cuts, retiming.output.rate, tuple(notices))


def interpolate_images(
    first: Name, second: Name, output: Name, between: Between, *, time: float = 0.5, overwrite: bool = False
) -> Summary:
    """Write the image that lies at `time` between two others. `between` is as for `interpolate_video`."""
    check_image_request(first, second, output, time=time, overwrite=overwrite)
    target, notices = Path(output), Notices()
    reader = FolderReader([first, second], 1, notices)
    colour = Colour(depth=min(reader.picture.colour.depth, deepest(target)))
    if colour.depth < reader.picture.colour.depth:
        notices.add(f"{target} holds 8 of the images' 16 bits; PNG and TIFF hold all")
    if reader.profile and (colour.depth > 8 or target.suffix.lower() in (".bmp", ".ppm")):
        notices.add(f"the colour profile of {first} is left out")
    before, after = (frame.planes for frame in reader.stored())
    with published(target, overwrite=overwrite) as partial:
        [planes] = Synthesiser(between, colour).between(before, after, [time], f"of {first} and {second}")
        try:
            write_still(partial, target.suffix, planes.arrays[0], reader.profile)
        except (OSError, ValueError) as error:  # Pillow's encoders refuse some sizes with a ValueError
            kind = OSError if isinstance(error, OSError) else InputError
            raise kind(f"cannot write {target}: {getattr(error, 'strerror', None) or error}") from error
    return Summary(2, 1, 1, 0, Fraction(0), tuple(notices))


def _folder_writer(path: Path, reader: VideoReader | FolderReader, timing: Timing, notices: Notices) -> FolderWriter:
    if isinstance(reader, FolderReader):
        return FolderWriter(path, reader.picture, timing, reader.profile)
    notices.add(f"{path} holds only the frames: no times, sound, subtitles, pixel aspect or colour tags")
    return FolderWriter(path, reader.picture, timing)


def _fill(synthesiser: Synthesiser, pair: _Pair, copies: int, new: list[Slot], source: Path) -> Iterator[Planes]:
    """The output's frames while the pair's first is shown: copies of it, and then the new ones."""
    if copies:
        yield from [synthesiser.copy(pair.first.planes)] * copies
    if new:
        times = [float(slot.position) for slot in new]
        place = f"at {float(pair.first.time):.3f} s of {source}"
        yield from synthesiser.between(pair.first.planes, pair.second.planes, times, place)


def _pairs(reader: VideoReader | FolderReader, detect_cuts: bool) -> Generator[_Pair, None, None]:
    """Each frame with the next. A pair waits until the changes on both sides of it are known."""
    waiting: deque[tuple[StoredFrame, StoredFrame, Change]] = deque()
    earlier: deque[Change] = deque(maxlen=NEIGHBOURS)
    pause = max(Fraction(_PAUSE_SECONDS), _PAUSE_FRAMES / reader.timing.rate)

    def judge() -> _Pair:
        first, second, change = waiting.popleft()
        neighbours = [*earlier, *(later for *_, later in waiting)]
        earlier.append(change)
        if not change.difference and second.planes.equals(first.planes):
            return _Pair(first, second, "repeat")
        cut = detect_cuts and (first.duration > pause or is_cut_among(change, neighbours))
        return _Pair(first, second, "cut" if cut else "motion")

    with closing(reader.stored()) as frames:
        first = next(frames)
        before = _thumbnail(first.planes)
        for second in frames:
            after = _thumbnail(second.planes)
            waiting.append((first, second, Change(before, after)))
            first, before = second, after
            if len(waiting) > NEIGHBOURS:
                yield judge()
        while waiting:
            yield judge()
        yield _Pair(first, first, "end")


def _thumbnail(planes: Planes) -> Tensor:
    return thumbnail(planes_to_rgb(planes, step=max(1, min(planes.size) // _PREVIEW_SIDE)).clamp_(0, 1))


@contextmanager
def _thread() -> Iterator[ThreadPoolExecutor]:
    executor = ThreadPoolExecutor(1, "widekernel-media")
    try:
        yield executor
    finally:
        executor.shutdown(cancel_futures=True)


def _ahead(pairs: Iterator[_Pair], thread: ThreadPoolExecutor) -> Iterator[_Pair]:
    def read() -> _Pair | None:
        return next(pairs, None)

    reads = deque(thread.submit(read) for _ in range(_BACKLOG))
    while (pair := reads.popleft().result()) is not None:
        reads.append(thread.submit(read))
        yield pair
