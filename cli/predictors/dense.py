"""What the predictors of masks share between images and volumes: their flags, their files' names, and the loop."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from ...errors import InputError
from ...media.files.publishing import check_not_an_input, check_output
from ...media.terminal import printable, show
from ..arguments import Parser, image_side

OPTIONS = ("overlay", "window", "overlap")
OVERLAYS = "overlays"  # a folder in the output, so that the output itself holds only masks


class Job(NamedTuple):
    source: Path
    mask: Path
    overlay: Path | None


def add_arguments(parser: Parser) -> None:
    add = parser.add_argument_group("segmentation").add_argument
    add("--overlay", action="store_true", default=None, help=f"also draw each mask over its input, in {OVERLAYS}/")
    add("--window", type=_sides, metavar="SIZE", help="take a larger input in windows of this side, or HxW or DxHxW")
    add("--overlap", type=_share, metavar="SHARE", help="of a window that its neighbour covers too, such as 0.5")


def plan_jobs(
    options: argparse.Namespace,
    list_folder: Callable[[Path], list[Path]],
    stem: Callable[[Path], str],
    suffix: str,
    noun: str,
) -> list[Job]:
    """Names each input's mask, and refuses before any work if one could not be written. Subfolders are kept."""
    folder: Path | None = options.output
    if folder is None:
        raise InputError("name a folder for the masks, as in -o masks/")
    if folder.name.lower().endswith((suffix, suffix.removesuffix(".gz"))) and not folder.is_dir():
        raise InputError(f"-o names the folder for the masks, and {folder} looks like a file")
    if os.path.lexists(folder) and not folder.is_dir():
        raise NotADirectoryError(f"the output {folder} is not a folder")
    jobs: dict[Path, Job] = {}
    for given in (Path(os.path.expanduser(name)) for name in options.inputs):
        for source, place in _sources(given, folder, list_folder, noun):
            overlay = folder / OVERLAYS / place / f"{stem(source)}.png" if options.overlay else None
            job = Job(source, folder / place / (stem(source) + suffix), overlay)
            if (other := jobs.setdefault(job.mask, job)) is not job and not os.path.samefile(other.source, source):
                raise InputError(f"{other.source} and {source} would both be written to {job.mask}; predict them apart")
    existing = [path for job in jobs.values() for path in (job.mask, job.overlay) if path and os.path.lexists(path)]
    inputs = {_identity(path): path for path in (job.source for job in jobs.values()) if path.exists()}
    for path in existing:
        same = inputs.get(_identity(path)) if path.exists() else None
        check_not_an_input(path, filter(None, [options.checkpoint, options.class_names, same]))
        check_output(path, overwrite=options.overwrite)
    return list(jobs.values())


def run_jobs(
    options: argparse.Namespace,
    jobs: Sequence[Job],
    write: Callable[[Job], None],
    unreadable: type[Exception],
    noun: str,
) -> None:
    """`write` makes a job's files, or raises `unreadable` for an input to skip."""
    from ...ops import record_backends, use_backend

    skipped = 0
    with use_backend(options.backend), record_backends() as backends:
        for job in tqdm(jobs, unit=noun, disable=None, leave=False):
            for path in filter(None, (job.mask, job.overlay)):
                path.parent.mkdir(parents=True, exist_ok=True)
            try:
                write(job)
            except unreadable as error:
                skipped += 1
                tqdm.write(f"skipped: {printable(str(error))}", sys.stderr)
    if skipped == len(jobs):
        raise InputError(f"no {noun} could be read")
    show(
        f"Masks written to {options.output}: {len(jobs) - skipped}, unreadable {noun}s: {skipped}; "
        f"backends: {', '.join(sorted(backends)) or 'none'}",
        sys.stderr,
    )


def _sources(
    given: Path, output: Path, list_folder: Callable[[Path], list[Path]], noun: str
) -> list[tuple[Path, Path]]:
    """Each file, with its folder's place under `given`. The masks of an earlier call are no inputs."""
    if not given.is_dir():
        return [(given, Path())]
    files, written = list_folder(given), output.resolve()
    if given.resolve() in written.parents:
        files = [file for file in files if written not in file.parent.resolve().joinpath(file.name).parents]
    if not files:
        raise InputError(f"the folder {given} holds no {noun}s")
    return [(file, file.parent.relative_to(given)) for file in files]


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def _sides(text: str) -> tuple[int, ...]:
    return tuple(image_side(side) for side in text.split("x"))


def _share(text: str) -> float:
    if not 0 <= (value := float(text)) <= 0.9:
        raise argparse.ArgumentTypeError(f"expected a share from 0 to 0.9, got {text}")
    return value
