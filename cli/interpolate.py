"""`widekernel interpolate`: makes the frames between those of a video, a folder or two images."""

import argparse
import logging
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from .. import media
from ..errors import InputError
from ..media import limits
from ..media.files.publishing import check_not_an_input, naming_failures
from ..media.image.images import is_image
from ..media.interpolation import batches, request
from ..media.terminal import show
from ..media.video.formats import CODECS, CONTAINERS, check_crf
from .arguments import Parser, positive_count

if TYPE_CHECKING:
    from ..media.interpolation.pipeline import Summary
    from ..models import FrameInterpolator

EXAMPLES = f"""examples:
  widekernel interpolate in.mp4 -o out.mp4                    twice the frame rate
  widekernel interpolate in.mp4 -o out.mp4 --fps 60
  widekernel interpolate in.mp4 -o out.mp4 --slow 4           four times as long, without sound
  widekernel interpolate in.mp4 -o out.gif --start 1:30 --duration 3 --scale 0.5
  widekernel interpolate cartoon.mp4 -o out.mp4 --animation
  widekernel interpolate a.mp4 b.mkv -o smooth/               each under its own name
  widekernel interpolate a.png b.png -o middle.png
  widekernel interpolate a.png b.png -o clip.mp4              one second from the first to the second
  widekernel interpolate frames/ -o out.mp4 --source-fps 12
  widekernel interpolate frames/ -o more-frames/

Limits: {limits.MAX_SIDE} pixels a side and {limits.MAX_PIXELS:,} a frame, a factor of {limits.MAX_FACTOR}, and \
{limits.MAX_RATE} frames a second."""

_TIMING_OPTIONS = ("factor", "fps", "slow", "source_fps", "start", "duration", "stretch_sound")
_VIDEO_OPTIONS = (*_TIMING_OPTIONS, "codec", "crf")


def main(argv: list[str]) -> int:
    options = _parser().read(argv)
    if isinstance(options, int):
        return options
    check_not_an_input(Path(options.output), filter(None, [options.checkpoint]))
    with _stopping_cleanly():
        if is_image(options.output) and not request.is_gif(options.output):
            report = _one_image(options)
        elif options.time is not None:
            raise InputError(f"--time is for one image between two, and the output {options.output} is no image")
        elif videos := batches.videos_among(options.inputs):
            report = _several_videos(options, videos)
        else:
            report = _one_video(options)
    if not options.quiet:
        show(report)
    return 0


def _one_image(options: argparse.Namespace) -> str:
    if len(options.inputs) != 2:
        raise InputError(
            f"the output {options.output} is one image, which takes two input images; for more frames, name a video "
            f"({', '.join(CONTAINERS)}, .gif) or a folder that ends in /"
        )
    for name in (*_VIDEO_OPTIONS, "animation"):
        if (value := getattr(options, name)) is not None and value is not False:
            raise InputError(
                f"--{name.replace('_', '-')} needs a video or a folder as the output; for one image, give --time"
            )
    settings: dict[str, Any] = {"time": 0.5 if options.time is None else options.time, "overwrite": options.overwrite}
    settings["scale"] = options.scale
    first, second = options.inputs
    request.check_image_request(first, second, options.output, **settings)
    interpolator = _interpolator(options)
    media.interpolate_images(first, second, options.output, interpolator, **settings)
    return f"Wrote {options.output}\n{_describe_model(interpolator)}"


def _settings(options: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(options, name) for name in (*_VIDEO_OPTIONS, "scale", "overwrite")}


def _one_video(options: argparse.Namespace) -> str:
    source = options.inputs[0] if len(options.inputs) == 1 else options.inputs
    request.check_video_request(source, options.output, **_settings(options))
    interpolator = _interpolator(options)
    return f"{_convert(options, source, options.output, interpolator)}\n{_describe_model(interpolator)}"


def _several_videos(options: argparse.Namespace, videos: list[Path]) -> str:
    """One that fails is named, and the others go on."""
    request.check_settings(**{name: getattr(options, name) for name in (*_TIMING_OPTIONS, "scale")})
    if options.codec is not None:  # the default follows each video's depth
        check_crf(options.codec, options.crf)
    plan = batches.plan_outputs(videos, options.output, options.codec, options.overwrite)
    interpolator, folder, failed = _interpolator(options), Path(options.output), 0
    with naming_failures(folder):
        folder.mkdir(exist_ok=True)
    for output, video in plan.items():
        try:
            check_not_an_input(output, filter(None, [options.checkpoint]))
            report = _convert(options, video, output, interpolator)
        except (InputError, OSError) as error:
            failed += 1
            show(f"skipped {video}: {error}", sys.stderr)
        else:
            if not options.quiet:
                show(report)
    if failed:
        raise InputError(f"{failed} of {len(plan)} videos could not be converted")
    return _describe_model(interpolator)


def _convert(
    options: argparse.Namespace, source: request.Source, output: request.Name, interpolator: "FrameInterpolator"
) -> str:
    settings = _settings(options)
    settings.update(detect_cuts=not options.ignore_cuts, animation=options.animation)
    start = time.perf_counter()
    with tqdm(unit="frame", disable=options.quiet or None, leave=False) as bar, _notices_above_the_bar():

        def progress(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        summary = media.interpolate_video(source, output, interpolator, progress=progress, **settings)
    return _describe_video(summary, Path(output), time.perf_counter() - start)


def _interpolator(options: argparse.Namespace) -> "FrameInterpolator":
    from ..models import FrameInterpolator  # late, so that help and refusals do not wait for PyTorch and timm

    return FrameInterpolator(
        options.model, checkpoint=options.checkpoint, device=options.device, backend=options.backend, tile=options.tile
    )


def _describe_video(summary: "Summary", output: Path, seconds: float) -> str:
    rate = "" if output.is_dir() else f" at {float(summary.rate):.6g} a second"
    return (
        f"Wrote {output} in {seconds:.1f} s: {summary.frames_written} frames{rate}, from {summary.frames_read}; "
        f"new frames: {summary.frames_made}, cuts: {summary.cuts}"
    )


def _describe_model(interpolator: "FrameInterpolator") -> str:
    tiles = f", in tiles of {interpolator.tile_used}" if interpolator.tile_used else ""
    backends = ", ".join(sorted(interpolator.backends)) or "none"
    return f"Model {interpolator.name} on {interpolator.device}{tiles}; backends that ran: {backends}"


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        with tqdm.external_write_mode(sys.stderr):
            show(record.getMessage(), sys.stderr)


@contextmanager
def _notices_above_the_bar() -> Iterator[None]:
    logger, handler = logging.getLogger("widekernel"), _AboveTheBar(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


@contextmanager
def _stopping_cleanly() -> Iterator[None]:
    """Treats `kill` and a closed terminal as Ctrl-C, which removes the unfinished file."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name) and on_main_thread]
    numbers = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]  # keep what nohup has set
    for number in numbers:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


def _parser() -> Parser:
    description = "Raise a video's frame rate or slow it down, or make the image between two others."
    parser = Parser("interpolate", description, EXAMPLES)
    parser.usage = "%(prog)s INPUT [INPUT ...] -o OUTPUT [options]"
    add = parser.add_argument
    add("inputs", nargs="+", metavar="INPUT", help="videos, a folder of frames or of videos, or images")
    kinds = ", ".join([*CONTAINERS, ".gif"])
    add("-o", "--output", required=True, help=f"a video ({kinds}), an image, or a folder ending in /")
    add("--overwrite", action="store_true", help="replace an output file that exists")
    add("-q", "--quiet", action="store_true", help="show only notices and errors")
    parser.add_device_arguments()

    add = parser.add_argument_group("timing").add_argument
    add("--factor", help="multiply the frame rate; default: 2")
    add("--fps", help="or: a constant rate, such as 60, 59.94 or 60000/1001")
    add("--slow", metavar="FACTOR", help="make the video this many times longer, at its own rate or --fps")
    add("--stretch-sound", action="store_true", help="with --slow: keep the sound, at its pitch; default: left out")
    add("--start", metavar="TIME", help="begin here, in seconds or as 1:30")
    add("--duration", metavar="TIME", help="take this much of the source; for two images, the time between them")
    add("--animation", action="store_true", help="take repeated frames for one drawing, and spread its motion")
    add("--source-fps", metavar="FPS", help="the rate of a folder's frames; default: 25")
    add("--time", type=float, help="for one image: where it lies, between 0 and 1; default: 0.5")
    add("--ignore-cuts", action="store_true", help="interpolate across hard cuts too, instead of holding the frame")

    add = parser.add_argument_group("model").add_argument
    add(
        "--model",
        help="sepconv_base (the default on a CUDA GPU), the smaller sepconv_lite (the default elsewhere), "
        "or for non-commercial use sepconv, sepconv.lf or sepconv_plus",
    )
    add("--checkpoint", metavar="FILE", help="weights from a training run, or with --model the authors' file")
    add("--tile", type=positive_count, metavar="PIXELS", help="the tiles' side; default: tiles if memory is short")

    add = parser.add_argument_group("encoding").add_argument
    defaults = ", ".join(f"{codec.default_crf} for {name}" for name, codec in CODECS.items() if codec.crf)
    add("--scale", metavar="FACTOR", help="resize the frames first, such as by 0.5")
    add("--codec", choices=CODECS, help="default: h264, hevc for more than 8 bits, and vp9 or av1 in .webm")
    add("--crf", type=int, help=f"quality, lower being better and larger; default: {defaults}")
    return parser
