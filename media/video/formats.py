"""The containers and codecs that can be written, and the pixel format that keeps most of a frame."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import av

from ...errors import InputError
from ..notices import Notices
from .clip import BT709, FULL_RANGE, LIMITED_RANGE, RGB, Colour, Picture
from .planes import CHROMA_STEPS, planar_format


@dataclass(frozen=True)
class Container:
    muxer: str
    video: tuple[str, ...]  # the defaults come first: for 8 bits, then for more
    audio: tuple[str, ...]  # the codecs that are copied
    audio_encoder: str  # for the others
    subtitles: tuple[str, ...]
    subtitle_encoder: str


@dataclass(frozen=True)
class Codec:
    encoder: str
    crf: range | None = None
    default_crf: int = 0
    options: dict[str, str] = field(default_factory=dict)
    odd_sizes: bool = True  # with subsampled chroma
    fewest_pixels: int = 1


_AUDIO = ("aac", "mp3", "ac3", "eac3", "alac")
_PCM = ("pcm_s16le", "pcm_s16be", "pcm_s24le", "pcm_s24be", "pcm_s32le", "pcm_s32be", "pcm_f32le")
_MP4 = Container("mp4", ("h264", "hevc", "av1", "vp9"), (*_AUDIO, "opus", "flac"), "aac", ("mov_text",), "mov_text")
CONTAINERS = {
    ".mp4": _MP4,
    ".m4v": _MP4,
    ".mov": replace(_MP4, muxer="mov", video=("h264", "hevc", "prores"), audio=(*_AUDIO, *_PCM, "pcm_f32be")),
    ".mkv": Container(
        "matroska",
        ("h264", "hevc", "av1", "vp9", "prores", "ffv1"),
        (*_AUDIO, *_PCM, "opus", "flac", "vorbis", "mp2", "dts", "truehd"),
        "flac",
        ("subrip", "ass", "webvtt", "dvd_subtitle", "dvb_subtitle", "hdmv_pgs_subtitle"),
        "subrip",
    ),
    ".webm": Container("webm", ("vp9", "av1"), ("opus", "vorbis"), "libopus", ("webvtt",), "webvtt"),
}
CODECS = {
    "h264": Codec("libx264", range(52), 18, odd_sizes=False),
    "hevc": Codec("libx265", range(52), 20, {"x265-params": "log-level=error"}, odd_sizes=False),
    # On smaller frames this encoder claims to be out of memory, or corrupts the heap.
    "av1": Codec("libsvtav1", range(1, 64), 26, fewest_pixels=128),
    "vp9": Codec("libvpx-vp9", range(64), 24, {"row-mt": "1", "cpu-used": "4"}),
    "prores": Codec("prores_ks"),
    "ffv1": Codec("ffv1"),
}


def choose_container(path: Path, also: tuple[str, ...] = ()) -> Container:
    """`also` holds the suffixes that the caller writes in another way, for the error."""
    if path.suffix.lower() not in CONTAINERS:
        raise InputError(f"the output {path} must end in one of {', '.join([*CONTAINERS, *also])}")
    return CONTAINERS[path.suffix.lower()]


def choose_codec(path: Path, codec: str | None, depth: int) -> str:
    held = choose_container(path).video
    codec = held[depth > 8] if codec is None else codec
    if codec not in held:
        raise InputError(f"codec must be one of {', '.join(held)} for {path}, not {codec!r}")
    if CODECS[codec].encoder not in av.codecs_available:
        raise InputError(f"codec {codec} needs {CODECS[codec].encoder}, which this build of PyAV lacks")
    return codec


def check_crf(codec: str, crf: int | None) -> None:
    allowed = CODECS[codec].crf
    if crf is not None and allowed is None:
        raise InputError(f"codec {codec} takes no crf")
    if crf is not None and allowed is not None and crf not in allowed:
        raise InputError(f"crf must be a whole number from {allowed[0]} to {allowed[-1]} for {codec}, not {crf!r}")


def choose_colour(codec: str, picture: Picture, notices: Notices) -> tuple[Colour, str]:
    """Return how the frames will be stored, and the name of that pixel format."""
    colour = picture.colour
    if colour.chroma == "rgb":
        if codec == "ffv1":
            return replace(colour, matrix=RGB, range=FULL_RANGE), "rgb48le" if colour.depth > 8 else "bgr0"
        colour = replace(colour, chroma="420", matrix=BT709, range=LIMITED_RANGE)
    offered = {layout.name for layout in av.Codec(CODECS[codec].encoder, "w").video_formats or ()}
    choices = [
        (chroma, depth)
        for chroma, (rows, columns) in CHROMA_STEPS.items()
        for depth in {8, 10, 12, colour.depth}
        if planar_format(chroma, depth) in offered
        and (CODECS[codec].odd_sizes or not (picture.height % rows or picture.width % columns))
    ]
    # Prefer a format that keeps the bit depth, then one that keeps the chroma, then the smallest.
    chroma, depth = min(
        choices, key=lambda choice: (max(colour.depth - choice[1], 0), choice[0] < colour.chroma, *choice)
    )
    name = planar_format(chroma, depth)
    if depth < colour.depth or chroma < colour.chroma:
        notices.add(f"{codec} cannot hold {planar_format(colour.chroma, colour.depth)}; writing {name}")
    elif chroma != colour.chroma and not CODECS[codec].odd_sizes:
        notices.add(f"{codec} holds {picture.width}x{picture.height} only as {name}, which some players refuse")
    if codec == "prores":  # its decoders know no other range
        colour = replace(colour, range=LIMITED_RANGE)
    return replace(colour, chroma=chroma, depth=depth), name


def encoder_options(codec: str, crf: int | None, colour: Colour, notices: Notices) -> dict[str, str]:
    entry = CODECS[codec]
    options = dict(entry.options)
    check_crf(codec, crf)
    if entry.crf is not None:
        options["crf"] = str(entry.default_crf if crf is None else crf)
    values = (colour.mastering_display, colour.light_level)
    if any(values):
        names = {
            "h264": ("x264-params", "mastering-display", "cll"),
            "hevc": ("x265-params", "master-display", "max-cll"),
        }
        if codec in names:
            option, *keys = names[codec]
            settings = [f"{key}={value}" for key, value in zip(keys, values, strict=True) if value]
            options[option] = ":".join([*options.get(option, "").split(), *settings])
        else:
            notices.add(f"HDR mastering and light levels are left out of {codec}; hevc and h264 keep them")
    return options
