"""A mask of class numbers for each image, as a PNG of its size."""

import argparse
from dataclasses import replace
from pathlib import Path

from PIL import Image

from ...errors import InputError
from ...media.files.publishing import published
from ...media.image.images import UnreadableImage, list_images, read_image
from ..arguments import open_classifier
from .dense import OPTIONS, Job, plan_jobs, run_jobs

__all__ = ["OPTIONS", "run"]


def run(options: argparse.Namespace) -> None:
    from ...media.image.masks import mask_image
    from ...media.plots.overlays import class_colours, draw_overlay
    from ...training.segment import segment, with_windows

    jobs = plan_jobs(options, list_images, lambda file: file.stem, ".png", "image")
    short_side, options.image_size = options.image_size, None
    if isinstance(short_side, tuple):
        raise InputError("for masks, --image-size is one number: the short side to which each image is scaled")
    trained = open_classifier(options, segmenters=True)
    window = options.window[0] if options.window and len(options.window) == 1 else options.window
    settings = with_windows(trained.description.preprocessing, window, options.overlap)
    settings["short_side"] = short_side or settings["short_side"]
    trained = replace(trained, description=replace(trained.description, preprocessing=settings))
    classes = len(trained.description.class_names)

    def save(image: Image.Image, path: Path) -> None:
        with published(path, overwrite=options.overwrite) as partial:
            image.save(partial, "PNG")

    def write(job: Job) -> None:
        image = read_image(job.source)
        labels = segment(trained, image, batch_size=options.batch_size, device=options.device)
        save(mask_image(labels, classes), job.mask)
        if job.overlay:
            save(draw_overlay(image, labels, settings.get("colours") or class_colours(classes)), job.overlay)

    run_jobs(options, jobs, write, UnreadableImage, "image")
