"""The masks of volumes, each as NIfTI on the grid of its input."""

import argparse
import functools
import os
from pathlib import Path

from ...errors import InputError
from ...media.files.publishing import published
from ...media.volume.names import channel_stems, is_volume, list_volumes, stem, without_channel
from ..arguments import open_classifier
from . import dense

OPTIONS = dense.OPTIONS


def run(options: argparse.Namespace) -> None:
    from ...media.volume.nifti import UnreadableVolume, write_mask  # late, since nibabel is optional
    from ...media.volume.overlays import with_legend
    from ...training.segment_volumes import VolumeSegmenter

    if options.image_size:
        raise InputError("--image-size is for images; a volume is resampled to the spacing that the model trained at")
    if options.window and len(options.window) == 2:
        raise InputError("--window takes one side or three for a volume, as in 96x128x96")
    window = options.window and options.window * (3 // len(options.window))
    trained = open_classifier(options, segmenters=True)
    segmenter = VolumeSegmenter(trained, options.device, window, options.overlap, options.batch_size)
    volumes = _Volumes(segmenter.plan.channels)

    def write(job: dense.Job) -> None:
        result = segmenter.segment(volumes.files(job.source))
        write_mask(job.mask, result.mask, result.grid, options.overwrite)
        if job.overlay:
            sheet = with_legend([segmenter.draw(result, volumes.name(job.source))], trained.description.class_names)
            with published(job.overlay, overwrite=options.overwrite) as partial:
                sheet.save(partial, "PNG")

    options.inputs = [volumes.files(Path(os.path.expanduser(name)))[0] for name in options.inputs]
    jobs = dense.plan_jobs(options, volumes.first_files, volumes.name, ".nii.gz", "volume")
    dense.run_jobs(options, jobs, write, UnreadableVolume, "volume")


class _Volumes:
    """`x_0000.nii.gz` and the files after it are the volume `x`, if they are as many as the model has channels."""

    def __init__(self, channels: int) -> None:
        self.channels = channels
        self._in_folder = functools.cache(
            lambda folder: {stem(path): path for path in sorted(folder.iterdir()) if is_volume(path.name)}
        )

    def files(self, path: Path) -> list[Path]:
        return self._channel_files(path) or [path]

    def name(self, path: Path) -> str:
        return without_channel(stem(path)) if self._channel_files(path) else stem(path)

    def first_files(self, folder: Path) -> list[Path]:
        return list(dict.fromkeys(self.files(path)[0] for path in list_volumes(folder)))

    def _channel_files(self, path: Path) -> list[Path]:
        if not is_volume(path.name) or (name := without_channel(stem(path))) == stem(path):
            return []
        others = self._in_folder(path.parent)
        files = [others[each] for each in channel_stems(name, others)]
        return files if len(files) == self.channels and path in files else []
