"""`widekernel eval`: scores a checkpoint."""

from ..errors import InputError
from ..training.config.overrides import describe_settings
from ..training.config.schema import EvalConfig
from .hydra_flags import HELP, read_flags, show_config


def main(argv: list[str]) -> None:
    flags, arguments = read_flags(argv)
    if flags.help:
        print("usage: widekernel eval [FLAGS] checkpoint=RUN/checkpoints/best.ckpt [KEY=VALUE ...]")
        print("       widekernel eval model.name=NAME (checkpoint=FILE | model.pretrained=true) [KEY=VALUE ...]\n")
        print(HELP)
        print("The data, its batch size and the preprocessing default to those that the checkpoint records.\n")
        print(describe_settings("eval", EvalConfig))
        return
    if flags.multirun:
        raise InputError("--multirun is for training; run eval once for each value")
    from ..training.evaluate import configure_scoring, evaluate  # late, so that help does not wait for PyTorch

    if flags.cfg:
        show_config("eval", flags, arguments, configure_scoring)
    else:
        evaluate(arguments)
