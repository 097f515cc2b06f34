"""Sends the package's messages to the terminal and to the run's log file, and keeps Lightning's advice out of both."""

import logging
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from logging.handlers import MemoryHandler
from pathlib import Path

from ...media.terminal import PrintableFormatter

# About choices made on purpose, or about Lightning's own use of PyTorch.
_NEEDLESS_WARNINGS = (
    ".*does not have many workers",
    ".*is smaller than the logging interval",
    ".*in eval mode at the start of training",
    ".*`srun` command is available",
    ".*LeafSpec.* is deprecated",
)


@contextmanager
def run_log(silent: bool = False) -> Iterator[Callable[[Path], None]]:
    """Yield a function that names the log file. Earlier messages are buffered, since a refused run gets no folder.

    All ranks but the first are `silent`.
    """
    logger = logging.getLogger("widekernel")
    held = MemoryHandler(capacity=1)  # keeps everything until it has a target, then passes each message on
    terminal = logging.StreamHandler(sys.stdout)
    terminal.setFormatter(PrintableFormatter("%(message)s", getattr(sys.stdout, "encoding", None)))
    terminal.setLevel(logging.ERROR if silent else logging.INFO)

    with ExitStack() as stack:

        def log_to(path: Path) -> None:
            file = logging.FileHandler(path, encoding="utf-8")
            file.setFormatter(PrintableFormatter("%(asctime)s %(message)s", "utf-8"))
            stack.callback(file.close)
            held.setTarget(file)
            held.flush()

        lightning = [(logging.getLogger(f"lightning.{part}"), logging.WARNING) for part in ("pytorch", "fabric")]
        for source, level in ((logger, logging.DEBUG), *lightning):
            stack.callback(source.setLevel, source.level)
            source.setLevel(level)
        for handler in (terminal, held):
            logger.addHandler(handler)
            stack.callback(logger.removeHandler, handler)
        stack.enter_context(warnings.catch_warnings())
        for message in _NEEDLESS_WARNINGS:
            warnings.filterwarnings("ignore", message)
        yield log_to
