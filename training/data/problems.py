"""Names and counts the files that cannot be used."""

import logging
from collections.abc import Sequence

from ...errors import InputError
from ...media.terminal import printable

logger = logging.getLogger(__name__)

_SHOWN = 10


def report_unreadable(problems: Sequence[str]) -> None:
    """Each problem names its file. The terminal gets the first few, and the run's log all of them."""
    if not problems:
        return
    logger.warning("leaving out %d unreadable file(s):", len(problems))
    for index, problem in enumerate(problems):
        logger.log(logging.WARNING if index < _SHOWN else logging.DEBUG, "  %s", printable(problem))
    if len(problems) > _SHOWN:
        logger.warning("  and %d more, named in the run's log", len(problems) - _SHOWN)


def nothing_left(what: str, problems: Sequence[str]) -> InputError:
    cause = f"; {len(problems)} file(s) cannot be read, such as: {printable(problems[0])}" if problems else ""
    return InputError(what + cause)


def first_few(names: Sequence[str]) -> str:
    return printable(", ".join(names[:_SHOWN])) + (f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else "")
