"""Sends the package's messages to the terminal and to the run's log file, and keeps Lightning's advice out of both."""

import logging
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from logging.handlers import MemoryHandler
from pathlib import Path
from typing import TextIO

from lightning.pytorch.loggers import CSVLogger

from ...media.files.publishing import naming_failures
from ...media.terminal import PrintableFormatter, show

# About choices made on purpose, or about Lightning's own use of PyTorch.
_NEEDLESS_WARNINGS = (
    ".*does not have many workers",
    ".*is smaller than the logging interval",
    ".*in eval mode at the start of training",
    ".*`srun` command is available",
    ".*recommended to use .*sync_dist=True",  # the scores are already those of all ranks
    ".*LeafSpec.* is deprecated",
)


class MetricsLog(CSVLogger):
    """Names its file if the disk is full."""

    def save(self) -> None:
        with naming_failures(Path(self.log_dir, "metrics.csv")):
            super().save()


class _Handler(logging.StreamHandler):
    """A stream that cannot be written is reported once. That need not end a run, whose checkpoints may still fit."""

    def __init__(self, stream: TextIO, title: str) -> None:
        super().__init__(stream)
        self.title, self.failed = title, False

    def handleError(self, record: logging.LogRecord) -> None:
        if not isinstance(error := sys.exception(), OSError):
            super().handleError(record)
        elif not self.failed:
            self.failed = True
            with suppress(OSError):
                show(f"warning: cannot write {self.title}, which will lack messages: {error.strerror}", sys.stderr)


def _close_quietly(file: TextIO) -> None:
    with suppress(OSError):  # the handler has reported it
        file.close()


@contextmanager
def run_log(silent: bool = False) -> Iterator[Callable[[Path], None]]:
    """Yield a function that names the log file. Earlier messages are buffered, since a refused run gets no folder.

    All ranks but the first are `silent`.
    """
    logger = logging.getLogger("widekernel")
    held = MemoryHandler(capacity=1)  # keeps everything until it has a target, then passes each message on
    terminal = _Handler(sys.stdout, "standard output")
    terminal.setFormatter(PrintableFormatter("%(message)s", getattr(sys.stdout, "encoding", None)))
    terminal.setLevel(logging.ERROR if silent else logging.INFO)

    with ExitStack() as stack:

        def log_to(path: Path) -> None:
            with naming_failures(path):
                stream = path.open("a", encoding="utf-8")
            stack.callback(_close_quietly, stream)
            file = _Handler(stream, str(path))
            file.setFormatter(PrintableFormatter("%(asctime)s %(message)s", "utf-8"))
            held.setTarget(file)
            held.flush()

        lightning = [(logging.getLogger(f"lightning.{part}"), logging.WARNING) for part in ("pytorch", "fabric")]
        # What the user's own callbacks and profiler have to say.
        reports = [logging.getLogger(f"lightning.pytorch.{part}") for part in ("callbacks", "profilers")]
        for source, level in ((logger, logging.DEBUG), *lightning, *((each, logging.INFO) for each in reports)):
            stack.callback(source.setLevel, source.level)
            source.setLevel(level)
        for source in (logger, *reports):
            for handler in (terminal, held):
                source.addHandler(handler)
                stack.callback(source.removeHandler, handler)
        for source in reports:
            stack.callback(setattr, source, "propagate", source.propagate)
            source.propagate = False
        stack.enter_context(warnings.catch_warnings())
        for message in _NEEDLESS_WARNINGS:
            warnings.filterwarnings("ignore", message)
        yield log_to
