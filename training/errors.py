"""Which errors are reported in one line, on any rank. Importing this does not load PyTorch."""

import os
import sys

from ..errors import UserError

USER_ERRORS = (UserError, OSError, MemoryError)


def is_user_error(error: BaseException) -> bool:
    """Whether bad input, the file system or a lack of memory caused it. Anything else is a bug."""
    return isinstance(error, USER_ERRORS) or _is_out_of_memory(error)


def describe(error: BaseException) -> str:
    if isinstance(error, UserError) or not _is_out_of_memory(error):
        return str(error)
    detail = str(error).partition("\n")[0]
    return "out of memory; try a smaller batch or input size" + (f" ({detail})" if detail else "")


def wants_traceback() -> bool:
    return os.environ.get("WIDEKERNEL_TRACEBACK") == "1"


def _is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, RuntimeError) and sys.modules.get("torch"):  # PyTorch's CPU allocator has no class of its own
        from ..models.memory import is_out_of_memory

        return is_out_of_memory(error)
    return isinstance(error, MemoryError)
