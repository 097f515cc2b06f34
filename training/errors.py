"""Which errors are reported in one line, on any rank. Importing this does not load PyTorch."""

import os

# What bad input, a missing file or an unfit machine raises. Anything else is a bug and keeps its traceback.
USER_ERRORS = (ValueError, OSError, RuntimeError, FloatingPointError)


def wants_traceback() -> bool:
    return os.environ.get("WIDEKERNEL_TRACEBACK") == "1"
