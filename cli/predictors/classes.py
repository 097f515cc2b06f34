"""The likeliest classes of images or videos, as a table, CSV or JSON."""

import argparse
import json
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from tqdm import tqdm

from ...errors import InputError
from ...media.files.listing import is_video, walk
from ...media.files.publishing import check_not_an_input, check_output, published
from ...media.files.spreadsheet import write_csv
from ...media.image.images import is_image
from ...media.terminal import encodable, printable, printable_lines, show
from ..arguments import Parser, open_classifier, positive_count

if TYPE_CHECKING:
    from ...training.predict import Prediction

OPTIONS = ("top", "threshold", "format", "clips", "crops")
_TOP = 5


def add_arguments(parser: Parser) -> None:
    add = parser.add_argument_group("classification").add_argument
    add("--top", type=positive_count, metavar="K", help="classes for each file; default: 5, or all from 0.5 up if more")
    add("--threshold", type=_probability, metavar="P", help="list only the classes at least this likely")
    add("--format", choices=_FORMATS, help="default: by the suffix of --output, else a table")
    add("--clips", type=positive_count, metavar="N", help="of each video to average; default: as validated, else 10")
    add("--crops", type=positive_count, metavar="N", help="of each clip; default: as validated, else 3")


def run(options: argparse.Namespace) -> None:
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
        return
    with published(output, overwrite=options.overwrite) as partial:
        # Without the byte order mark, Excel garbles accents.
        encoding = "utf-8-sig" if chosen == "csv" and not text.isascii() else "utf-8"
        partial.write_bytes(text.encode(encoding, "backslashreplace"))
    show(f"Wrote {output}", sys.stderr)


def _probability(text: str) -> float:
    if not 0 <= (value := float(text)) <= 1:
        raise argparse.ArgumentTypeError(f"expected a probability from 0 to 1, got {text}")
    return value


def _input_files(options: argparse.Namespace) -> Iterator[str | Path]:
    yield from filter(None, [options.checkpoint, options.class_names, *options.inputs])
    for folder in filter(os.path.isdir, map(os.path.expanduser, options.inputs)):
        for parent, names in walk(folder):
            yield from (Path(parent, name) for name in names if is_image(name) or is_video(name))


def _predict(options: argparse.Namespace) -> list["Prediction"]:
    from ...models.video.clips import takes_clips
    from ...ops import record_backends, use_backend
    from ...training.predict import find_images, find_videos, predict

    classifier = open_classifier(options)
    of_videos = takes_clips(classifier.description.model_name)
    files, noun = (find_videos(options.inputs), "video") if of_videos else (find_images(options.inputs), "image")
    settings = {name: getattr(options, name) for name in ("threshold", "device", "clips", "crops")}
    lists_all = options.threshold is not None or classifier.description.multi_label
    settings["top"] = options.top or (len(classifier.description.class_names) if lists_all else _TOP)
    results = predict(classifier, files, batch_size=options.batch_size or (8 if of_videos else 32), **settings)
    predictions = []
    with use_backend(options.backend), record_backends() as backends:
        for prediction in tqdm(results, total=len(files), unit=noun, disable=None, leave=False):
            if options.top is None and options.threshold is None:
                count = max(_TOP, sum(probability >= 0.5 for probability in prediction.probabilities))
                prediction = replace(
                    prediction, classes=prediction.classes[:count], probabilities=prediction.probabilities[:count]
                )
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
        if not (prediction.classes or prediction.error):
            rows.append((printable(str(prediction.file)), "-", "-"))
    width = max(len(file) for file, _, _ in rows)
    return "".join(f"{file:<{width}}  {probability:>11}  {name}\n" for file, probability, name in rows)


def _csv(predictions: Sequence["Prediction"]) -> str:
    rows: list[tuple[str, int | str, str, float | str]] = []
    for prediction in predictions:
        file, ranked = str(prediction.file), zip(prediction.classes, prediction.probabilities, strict=True)
        rows += [(file, rank, name, _rounded(probability)) for rank, (name, probability) in enumerate(ranked, 1)]
        if not (prediction.classes or prediction.error):
            rows.append((file, "", "", ""))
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
