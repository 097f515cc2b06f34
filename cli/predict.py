"""`widekernel predict`: finds the task of some weights, and hands the files to that task's predictor."""

import argparse
import os
from pathlib import Path

from ..errors import InputError
from ..training.config.user_code import import_modules
from .arguments import Parser, positive_count
from .predictors import classes, dense, masks, volumes

# By a task's `predicts`. Each has `run`, and in `OPTIONS` those of the flags that it reads.
PREDICTORS = {"classes": classes, "masks": masks, "volumes": volumes}

EXAMPLES = """examples:
  widekernel predict RUN/checkpoints/best.ckpt photos/
  widekernel predict model.safetensors photos/ --top 1 -o predictions.csv
  widekernel predict weights.pth a.jpg b.jpg --model convnext_tiny.fb_in1k --format json
  widekernel predict resnet18.a1_in1k a.jpg
  widekernel predict SEGMENT_RUN/checkpoints/best.ckpt photos/ -o masks/ --overlay
  widekernel predict VOLUME_RUN/checkpoints/best.ckpt imagesTs/ -o masks/
  widekernel predict VIDEO_RUN/checkpoints/best.ckpt a.mp4 videos/ --clips 10 --crops 3

Unreadable files are named and counted. It is an error if none is left."""


def main(argv: list[str]) -> int:
    options = _parser().read(argv)
    if isinstance(options, int):
        return options
    # Checked before any download.
    if missing := [name for name in options.inputs if not os.path.exists(os.path.expanduser(name))]:
        raise FileNotFoundError(f"{missing[0]} does not exist")
    import_modules(options.imports)
    predictor = PREDICTORS[kind := _kind(options)]
    for name in (*classes.OPTIONS, *dense.OPTIONS):
        if getattr(options, name) is not None and name not in predictor.OPTIONS:
            raise InputError(f"--{name} has no use with {options.checkpoint}, which predicts {kind}")
    predictor.run(options)
    return 0


def _kind(options: argparse.Namespace) -> str:
    """A weight file is read once, and left in `options.weights`."""
    from ..models.deploy.trained import names_a_model, read_weights
    from ..training.tasks.registry import LazyTask, entry_for_model, find_entry

    options.weights = None if names_a_model(options.checkpoint) else read_weights(Path(options.checkpoint))
    description = options.weights and options.weights.description
    if description:
        entry = find_entry(description.task, description.imports)
    else:
        entry = entry_for_model(options.model or options.checkpoint)
    if entry.predicts is None and not isinstance(entry, LazyTask):
        raise InputError(f"predict does not know what the outputs of the task {entry.name} mean; export the model")
    return entry.predicts or "classes"  # which says what runs an interpolator


def _parser() -> Parser:
    parser = Parser(
        "predict", "Classify or segment files, with the preprocessing that belongs to the weights.", EXAMPLES
    )
    parser.add_classifier_arguments()
    add = parser.add_argument
    add(
        "inputs",
        nargs="+",
        metavar="FILE_OR_FOLDER",
        help="images, videos or volumes, or folders to search at any depth",
    )
    add("-o", "--output", type=Path, metavar="PATH", help="a file, by default standard output; for masks, a folder")
    add("--overwrite", action="store_true", help="replace an output file that exists")
    add("--batch-size", type=positive_count, metavar="N", help="default: 32 images or 8 clips")
    classes.add_arguments(parser)
    dense.add_arguments(parser)
    parser.add_device_arguments()
    return parser
