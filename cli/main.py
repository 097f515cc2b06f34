"""The `widekernel` command: hands the arguments to `cli/<subcommand>.py` and reports its errors."""

import importlib
import os
import select
import sys

from .. import __version__
from ..media.terminal import show
from ..training.errors import describe, is_user_error, wants_traceback

SUBCOMMANDS = {
    "train": "train a model",
    "eval": "score a checkpoint",
    "predict": "classify images or videos, or write masks of images or volumes",
    "export": "write a classifier for deployment, as safetensors or ONNX",
    "erf": "draw the effective receptive field of one model or several",
    "interpolate": "raise a video's frame rate, or make the image between two",
    "bench": "time operators and models on each backend",
    "info": "show versions, devices, compilers and the kernel cache",
}


def _usage() -> str:
    rows = "\n".join(f"  {name:<13}{summary}" for name, summary in SUBCOMMANDS.items())
    forms = "usage: widekernel COMMAND [ARGUMENTS]\n       widekernel --version"
    return f"{forms}\n\n{rows}\n\n`widekernel COMMAND --help` lists the arguments."


def _reader_left() -> bool:
    """Whether the broken pipe is standard output, as after `| head`, and not one to a worker or a file."""
    if not hasattr(select, "poll"):
        return False
    pipe = select.poll()
    pipe.register(1, select.POLLERR)
    return bool(pipe.poll(0))


def main(argv: list[str] | None = None) -> int:
    """Run one subcommand and return its exit status. `WIDEKERNEL_TRACEBACK=1` shows where an error came from."""
    argv = sys.argv[1:] if argv is None else argv
    if not argv:
        print(_usage(), file=sys.stderr)
        return 2
    name, *arguments = argv
    if name in ("-h", "--help"):
        print(_usage())
        return 0
    if name == "--version":
        print(f"widekernel {__version__}")
        return 0
    if name not in SUBCOMMANDS:
        print(f"error: unknown command {name!r}; choose from {', '.join(SUBCOMMANDS)}", file=sys.stderr)
        return 2
    try:
        # Imported late, so that no subcommand waits for another one's libraries.
        status = importlib.import_module(f".{name}", __package__).main(arguments) or 0
        print(end="", flush=True)  # a failure to write would otherwise come at exit, past the handlers
        return status
    except KeyboardInterrupt as stop:
        show("; ".join(filter(None, ["interrupted", str(stop)])), sys.stderr)
        return 130
    except Exception as error:
        if isinstance(error, BrokenPipeError) and _reader_left():
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Python flushes once more at exit
            return 141  # as if by SIGPIPE
        if wants_traceback() or not is_user_error(error):
            raise
        show(f"error: {describe(error)}", sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
