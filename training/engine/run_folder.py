"""The folder that receives one run's config, logs, checkpoints and metrics."""

import errno
import itertools
import json
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ...media.files.publishing import atomic_write


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.metrics = path / "metrics.json"
        self.class_figures = path / "classes.json"
        self.confusion = path / "confusion.png"
        self.overlays = path / "overlays.png"
        self.predictions = path / "predictions.csv"
        self.curves = path / "curves.png"  # a run that diverges draws it too, so it is no sign of a result
        self.logs = path / "logs"
        self.log = path / "run.log"
        self.best_checkpoint = path / "checkpoints" / "best.ckpt"
        self.last_checkpoint = path / "checkpoints" / "last.ckpt"
        self.results = (
            *(self.metrics, self.class_figures, self.confusion, self.overlays, self.predictions),
            *(self.best_checkpoint, self.last_checkpoint),
        )

    @classmethod
    def claim(cls, output_dir: str | None, *, resume: bool = False) -> "RunFolder":
        """Take `output_dir`, or a new folder under `outputs/`. One that holds a run is taken only to resume it."""
        try:
            folder = cls(Path(output_dir) if output_dir else make_dated_folder())
            folder.path.mkdir(parents=True, exist_ok=True)
            claimed = resume or folder._mark_as_taken()
        except OSError as error:
            raise OSError(f"cannot write to output_dir {output_dir or 'outputs'}: {error.strerror}") from error
        if not claimed:
            raise FileExistsError(
                f"output_dir {folder.path} already holds a run; choose another, or continue training with resume=true"
            )
        return folder

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep out a second run with `resume=true`. The lock ends with this process, and no forked worker holds it."""
        with (self.path / ".lock").open("ab") as file:
            try:
                if hasattr(os, "lockf"):
                    os.lockf(file.fileno(), os.F_TLOCK, 0)
            except OSError as error:  # any other error is a file system that has no locks
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    raise FileExistsError(f"output_dir {self.path} is in use by a run that is still going") from None
            yield

    def write_config(self, text: str) -> None:
        with atomic_write(self.config) as file:
            file.write(text.encode())

    def read_metrics(self) -> dict[str, Any]:
        """Empty if there are none, or they are damaged."""
        try:
            return dict(json.loads(self.metrics.read_bytes()))
        except (OSError, TypeError, ValueError):
            return {}

    def write_metrics(self, metrics: Mapping[str, Any]) -> None:
        with atomic_write(self.metrics) as file:
            file.write(f"{json.dumps(metrics, indent=2)}\n".encode())

    def _mark_as_taken(self) -> bool:
        if any(path.exists() for path in (*self.results, self.curves)):
            return False
        try:
            self.config.touch(exist_ok=False)  # atomic, so only one of two simultaneous runs succeeds
        except FileExistsError:
            return False
        return True


def make_dated_folder() -> Path:
    parent = Path("outputs").absolute()
    parent.mkdir(exist_ok=True)
    stamp = time.strftime("%Y-%m-%d_%H-%M-%S")
    path, numbers = parent / stamp, itertools.count(2)
    while True:
        try:
            path.mkdir()
            return path
        except FileExistsError:
            path = parent / f"{stamp}_{next(numbers)}"
