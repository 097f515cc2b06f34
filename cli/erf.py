"""`widekernel erf`: draws the effective receptive field of one model, or of several side by side."""

import argparse
import os
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import InputError
from ..media.files.publishing import check_not_an_input, check_output, published
from ..media.image.images import list_images
from ..media.terminal import printable, show
from ..training.config.user_code import import_modules
from .arguments import Parser, image_side, positive_count

if TYPE_CHECKING:
    from ..models import TrainedClassifier

EXAMPLES = """examples:
  widekernel erf RUN/checkpoints/best.ckpt
  widekernel erf resnet50.a1_in1k convnext_tiny.fb_in1k unireplknet_t --images photos/ -o fields.png
  widekernel erf resnet50.a1_in1k weights.pth --model replknet_31b
  widekernel erf resnet18 replknet_nano --untrained

The field is how strongly each pixel moves the centre of the last feature map."""

MAX_SAMPLES = 1024
MIN_SIZE = 2


def main(argv: list[str]) -> int:
    options = _parser().read(argv)
    if isinstance(options, int):
        return options
    output: Path = options.output
    if output.suffix.lower() != ".png":
        raise InputError(f"the output {output} must end in .png")
    if options.samples > MAX_SAMPLES:
        raise InputError(f"--samples must be at most {MAX_SAMPLES}, got {options.samples}")
    if options.size < MIN_SIZE:
        raise InputError(f"--size must be at least {MIN_SIZE}, got {options.size}")
    folders = filter(os.path.isdir, map(os.path.expanduser, options.images))
    in_folders = (file for folder in folders for file in list_images(folder))
    check_not_an_input(output, chain(options.checkpoints, options.images, in_folders))
    check_output(output, overwrite=options.overwrite)

    from ..media.plots.receptive_fields import draw_fields
    from ..ops import record_backends, use_backend
    from ..training.erf import measure_field, sample_images

    import_modules(options.imports)
    images = sample_images(options.images, options.samples, options.size)
    classifiers = list(_open_all(options))
    panels = []
    with use_backend(options.backend), record_backends() as backends:
        for title, classifier in classifiers:
            classifier.model.requires_grad_(False)  # only the input's gradient is needed
            panels.append(measure_field(classifier, images, title, options.device))
            classifier.model.cpu()
            show(f"{printable(title)}: {', '.join(panels[-1].describe_squares())}")
    with published(output, overwrite=options.overwrite) as partial:
        draw_fields(panels).save(partial, "PNG")
    kind = "images" if options.images else "generated images"
    show(
        f"Wrote {output}, from {len(images)} {kind} of {options.size}x{options.size}; "
        f"backends: {', '.join(sorted(backends)) or 'none'}"
    )
    return 0


def _open_all(options: argparse.Namespace) -> Iterator[tuple[str, "TrainedClassifier"]]:
    from ..models import load_classifier, read_checkpoint
    from ..models.deploy.trained import names_a_model

    names = list(options.model)
    for source in options.checkpoints:
        if names_a_model(source):
            title = f"{source}, untrained" if options.untrained else source
            yield title, load_classifier(source, untrained=options.untrained)
        else:
            checkpoint = read_checkpoint(source)
            classifier = load_classifier(checkpoint, names.pop(0) if names and not checkpoint.description else None)
            run = checkpoint.path.parent.parent.name if checkpoint.path.parent.name == "checkpoints" else ""
            yield f"{classifier.description.model_name} ({Path(run, checkpoint.path.name)})", classifier
    if names:
        raise InputError(f"--model {names[0]} belongs to no file: give one for each timm or official file, in order")


def _parser() -> Parser:
    parser = Parser("erf", "Draw the effective receptive field of one model, or of several side by side.", EXAMPLES)
    add = parser.add_argument
    add("checkpoints", nargs="+", metavar="CHECKPOINT", help="weight files, or models' names to download their weights")
    add("--model", action="append", default=[], metavar="NAME", help="once for each timm or official file, in order")
    add("--untrained", action="store_true", help="give the models that are named random weights")
    add("--images", nargs="+", default=[], metavar="PATH", help="images or folders; default: generated noise")
    add("--samples", type=positive_count, default=16, metavar="N", help="images to average over; default: 16")
    add("--size", type=image_side, default=512, metavar="PIXELS", help="their height and width; default: 512")
    add("-o", "--output", type=Path, default=Path("erf.png"), metavar="FILE", help="default: erf.png")
    add("--overwrite", action="store_true", help="replace an output file that exists")
    parser.add_import_argument()
    parser.add_device_arguments()
    return parser
