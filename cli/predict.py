"""`widekernel predict`: the likeliest classes of images or videos, as a table, CSV or JSON."""

import argparse
import json
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tqdm import tqdm

from ..errors import InputError
from ..media.files.listing import is_video, walk
from ..media.files.publishing import check_not_an_input, check_output, published
from ..media.files.spreadsheet import write_csv
from ..media.image.images import is_image
from ..media.terminal import encodable, printable, printable_lines, show
from .arguments import Parser, open_classifier, positive_count

if TYPE_CHECKING:
    from ..training.predict import Prediction

EXAMPLES = """examples:
  widekernel predict RUN/checkpoints/best.ckpt photos/
  widekernel predict model.safetensors photos/ --top 1 -o predictions.csv
  widekernel predict weights.pth a.jpg b.jpg --model convnext_tiny.fb_in1k --format json
  widekernel predict resnet18.a1_in1k a.jpg
  widekernel predict VIDEO_RUN/checkpoints/best.ckpt a.mp4 videos/ --clips 10 --crops 3

Unreadable files are named and counted. It is an error if none is left."""


def main(argv: list[str]) -> int:
    options = _parser().read(argv)
    if isinstance(options, int):
        return options
    output: Path | None = options.output
    if output:
        check_not_an_input(output, _input_files(options))
        check_output(output, overwrite=options.overwrite)
    suffix = output.suffix.lower().lstrip(".") if output else ""
    chosen = options.format or (suffix if suffix in _FORMATS else "table")

    text = _FORMATS[chosen](_predict(options))
    if output is None:
        escape = printable_lines if sys.stdout.isatty() else encodable  # piped CSV holds names as they are
        print(escape(text, sys.stdout.encoding), end="")
        return 0
    with published(output, overwrite=options.overwrite) as partial:
        # Without the byte order mark, Excel garbles accents.
        encoding = "utf-8-sig" if chosen == "csv" and not text.isascii() else "utf-8"
        partial.write_bytes(text.encode(encoding, "backslashreplace"))
    show(f"Wrote {output}", sys.stderr)
    return 0


def _input_files(options: argparse.Namespace) -> Iterator[str | Path]:
    yield from filter(None, [options.checkpoint, options.class_names, *options.inputs])
    for folder in filter(os.path.isdir, map(os.path.expanduser, options.inputs)):
        for parent, names in walk(folder):
            yield from (Path(parent, name) for name in names if is_image(name) or is_video(name))


def _predict(options: argparse.Namespace) -> list["Prediction"]:
    from ..models.video.clips import takes_clips
    from ..ops import record_backends, use_backend
    from ..training.predict import find_images, find_videos, predict

    # Checked before any download.
    if missing := [name for name in options.inputs if not os.path.exists(os.path.expanduser(name))]:
        raise FileNotFoundError(f"{missing[0]} does not exist")
    classifier = open_classifier(options)
    of_videos = takes_clips(classifier.description.model_name)
    files, noun = (find_videos(options.inputs), "video") if of_videos else (find_images(options.inputs), "image")
    settings = {name: getattr(options, name) for name in ("top", "device", "clips", "crops")}
    results = predict(classifier, files, batch_size=options.batch_size or (8 if of_videos else 32), **settings)
    predictions = []
    with use_backend(options.backend), record_backends() as backends:
        for prediction in tqdm(results, total=len(files), unit=noun, disable=None, leave=False):
            predictions.append(prediction)
            if prediction.error:
                tqdm.write(f"skipped: {printable(prediction.error)}", sys.stderr)
    unreadable = sum(prediction.error is not None for prediction in predictions)
    if unreadable == len(files):
        raise InputError(f"no {noun} could be read")
    print(
        f"{noun.title()}s classified by {classifier.description.model_name}: {len(files) - unreadable}, "
        f"unreadable: {unreadable}; backends: {', '.join(sorted(backends)) or 'none'}",
        file=sys.stderr,
    )
    return predictions


def _table(predictions: Sequence["Prediction"]) -> str:
    rows = [("file", "probability", "class")]
    for prediction in predictions:
        for rank, (name, probability) in enumerate(zip(prediction.classes, prediction.probabilities, strict=True)):
            rows.append(("" if rank else printable(str(prediction.file)), f"{probability:.4f}", printable(name)))
    width = max(len(file) for file, _, _ in rows)
    return "".join(f"{file:<{width}}  {probability:>11}  {name}\n" for file, probability, name in rows)


def _csv(predictions: Sequence["Prediction"]) -> str:
    rows = (
        (str(prediction.file), rank, name, _rounded(probability))
        for prediction in predictions
        for rank, (name, probability) in enumerate(zip(prediction.classes, prediction.probabilities, strict=True), 1)
    )
    return write_csv([("file", "rank", "class", "probability"), *rows])


def _json(predictions: Sequence["Prediction"]) -> str:
    entries = [
        {
            "file": str(prediction.file),
            "predictions": [
                {"class": name, "probability": _rounded(probability)}
                for name, probability in zip(prediction.classes, prediction.probabilities, strict=True)
            ],
            **({"error": prediction.error} if prediction.error else {}),
        }
        for prediction in predictions
    ]
    return json.dumps(entries, indent=2) + "\n"


def _rounded(probability: float) -> float:
    return float(f"{probability:.7g}")  # the digits that fp32 has


_FORMATS = {"table": _table, "csv": _csv, "json": _json}


def _parser() -> Parser:
    parser = Parser(
        "predict", "Classify images or videos, with the preprocessing that belongs to the weights.", EXAMPLES
    )
    parser.add_classifier_arguments()
    add = parser.add_argument
    add("inputs", nargs="+", metavar="FILE_OR_FOLDER", help="images or videos, or folders to search at any depth")
    add("--top", type=positive_count, default=5, metavar="K", help="classes for each file; default: 5")
    add("--format", choices=_FORMATS, help="default: by the suffix of --output, else a table")
    add("-o", "--output", type=Path, metavar="FILE", help="default: standard output")
    add("--overwrite", action="store_true", help="replace an output file that exists")
    add("--batch-size", type=positive_count, metavar="N", help="default: 32 images or 8 clips")
    add("--clips", type=positive_count, metavar="N", help="of each video to average; default: as validated, else 10")
    add("--crops", type=positive_count, metavar="N", help="of each clip; default: as validated, else 3")
    parser.add_device_arguments()
    return parser
