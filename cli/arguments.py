"""Command-line arguments that several subcommands share. Importing it does not load PyTorch."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from ..media.files.text import read_text
from ..media.limits import MAX_IMAGE_SIZE
from ..training.config.schema import BACKENDS
from ..training.config.user_code import import_modules

if TYPE_CHECKING:
    from ..models import TrainedClassifier


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str, epilog: str) -> None:
        super().__init__(f"widekernel {command}", None, description, epilog, [], argparse.RawDescriptionHelpFormatter)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}\n")  # without the screenful of usage

    def read(self, argv: list[str]) -> argparse.Namespace | int:
        """The options, or the exit status after help or a refusal."""
        try:
            return self.parse_intermixed_args(argv)
        except SystemExit as stop:
            return int(stop.code or 0)

    def add_classifier_arguments(self) -> None:
        """Those that `open_classifier` reads."""
        add = self.add_argument
        add("checkpoint", metavar="CHECKPOINT", help="a weight file, or a model's name to download its weights")
        add("--model", metavar="NAME", help="the model in a timm or official file; its tag selects the preprocessing")
        add("--class-names", type=Path, metavar="FILE", help="one name a line, in place of the model's own")
        add("--image-size", type=image_size, metavar="PIXELS", help="a side, or HEIGHTxWIDTH; default: as trained")
        self.add_import_argument()

    def add_import_argument(self) -> None:
        summary = "your module or .py file that registers the model; a checkpoint never imports one"
        self.add_argument("--import", dest="imports", action="append", default=[], metavar="MODULE", help=summary)

    def add_device_arguments(self) -> None:
        self.add_argument("--device", help="cpu, cuda, cuda:N or mps; default: a CUDA GPU if there is one")
        self.add_argument("--backend", choices=BACKENDS, default="auto", help="default: auto")


def positive_count(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a positive whole number, got {text!r}")
    return int(text)


def image_side(text: str) -> int:
    if (side := positive_count(text)) > MAX_IMAGE_SIZE:
        raise argparse.ArgumentTypeError(f"expected at most {MAX_IMAGE_SIZE} pixels, got {side}")
    return side


def image_size(text: str) -> int | tuple[int, int]:
    height, separator, width = text.partition("x")
    return (image_side(height), image_side(width)) if separator else image_side(text)


def open_classifier(options: argparse.Namespace, segmenters: bool = False) -> "TrainedClassifier":
    names = _read_names(options.class_names) if options.class_names else None

    from ..models import load_classifier  # late, so that help and refusals do not wait for PyTorch and timm

    import_modules(options.imports)
    source = getattr(options, "weights", None) or options.checkpoint
    return load_classifier(
        source, options.model, class_names=names, image_size=options.image_size, segmenters=segmenters
    )


def _read_names(path: Path) -> list[str]:
    return [line.strip() for line in read_text(path).splitlines() if line.strip()]
