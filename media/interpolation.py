"""File in, file out: retimes a video with the frames that a callable makes."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from fractions import Fraction
from os import PathLike
from pathlib import Path

import torch
from torch import Tensor

from .clip import Frame
from .cuts import is_cut, thumbnail
from .folder_reader import FolderReader
from .limits import positive_fraction
from .notices import Notices
from .publishing import check_output
from .retiming import Number, Retiming
from .video_reader import VideoReader
from .video_writer import VideoWriter

Between = Callable[[Tensor, Tensor, float], Tensor]
_Pair = tuple[Frame, Frame | None]
_BACKLOG = 2  # frames that wait on each side of the callable


@dataclass(frozen=True)
class Summary:
    frames_read: int
    frames_written: int
    frames_made: int  # by the callable
    cuts: int
    rate: Fraction
    notices: tuple[str, ...]


def interpolate_video(
    source: str | PathLike[str],
    output: str | PathLike[str],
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
    """Write `source`, a video or a folder of frames at `source_fps`, to `output` at a new rate or speed.

    `between(first, second, time)` gets two neighbouring frames, which it must not change, and a time strictly between
    0 and 1. Frames are float32 RGB in [0, 1], shaped (3, height, width). It and `progress(done, total)` run on the
    calling thread, while two others decode and encode.
    """
    source, output, notices = Path(source), Path(output), Notices()
    check_output(output, source, overwrite)
    reader = _open(source, source_fps, notices)
    retiming = Retiming(reader.timing, factor=factor, fps=fps, slow=slow)
    writer = VideoWriter(
        output,
        reader.picture,
        retiming.output,
        source=source if isinstance(reader, VideoReader) else None,
        stretch=retiming.stretch,
        codec=codec,
        crf=crf,
        overwrite=overwrite,
        notices=notices,
    )
    report = progress or (lambda done, total: None)
    total = retiming.output.frames
    read = written = made = held = 0
    # The threads stop before the files that they use are closed.
    with writer, closing(_pairs(reader, detect_cuts)) as pairs, _thread() as decoder, _thread() as encoder:
        report(0, total)
        writes: deque[Future[None]] = deque()
        for first, second in _ahead(pairs, decoder):
            for slot in retiming.slots(read, first.time, first.duration):
                pixels = first.pixels
                if slot.position and second is not None:
                    pixels = _checked(between(pixels, second.pixels, float(slot.position)), first, source)
                    made += 1
                writes.append(encoder.submit(writer.write, Frame(pixels, slot.time, slot.duration)))
                if len(writes) > _BACKLOG:
                    writes.popleft().result()
                written += 1
                report(written, max(total, written))
            read += 1
            held += second is None
        for write in writes:
            write.result()
        if read < reader.timing.frames:
            notices.add(f"{source}: only {read} of its {reader.timing.frames} packets gave a frame")
        if written < total:
            report(written, written)
    return Summary(read, written, made, held - 1, retiming.output.rate, tuple(notices))


def _open(source: Path, fps: Number | None, notices: Notices) -> VideoReader | FolderReader:
    if source.is_dir():
        if fps is None:
            raise ValueError(f"{source} is a folder of frames, so source_fps must give their rate")
        return FolderReader(source, positive_fraction("source_fps", fps), notices)
    reader = VideoReader(source, notices)
    if fps is not None:
        raise ValueError(f"source_fps is for folders of frames; {source} has its own timestamps")
    return reader


def _pairs(reader: VideoReader | FolderReader, detect_cuts: bool) -> Generator[_Pair, None, None]:
    """Each frame with the next, or with None before a cut and at the end."""
    with closing(reader.__iter__()) as frames:
        first = next(frames)
        before = thumbnail(first.pixels)
        for second in frames:
            after = thumbnail(second.pixels) if detect_cuts else before
            yield first, None if detect_cuts and is_cut(before, after) else second
            first, before = second, after
        yield first, None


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


def _checked(pixels: Tensor, first: Frame, source: Path) -> Tensor:
    if not isinstance(pixels, Tensor) or not pixels.is_floating_point() or pixels.shape != first.pixels.shape:
        found = f"{pixels.dtype} {tuple(pixels.shape)}" if isinstance(pixels, Tensor) else type(pixels).__name__
        raise ValueError(f"between must return a floating-point tensor shaped {tuple(first.pixels.shape)}, not {found}")
    # A copy, since the callable may reuse its buffer while this frame waits for the encoder.
    pixels = pixels.detach().to("cpu", torch.float32, copy=True)
    if not pixels.sum().isfinite():
        raise ValueError(f"between returned NaN or infinity after {float(first.time):.3f} s of {source}")
    return pixels
