"""`widekernel train`: trains a model."""

from functools import partial

from ..media.terminal import show
from ..training.config.overrides import compose, describe_settings, split_overrides
from ..training.config.schema import TrainConfig
from .hydra_flags import HELP, read_flags, show_config


def main(argv: list[str]) -> None:
    flags, arguments = read_flags(argv)
    if flags.help:
        print("usage: widekernel train [FLAGS] model=replknet [KEY=VALUE ...]\n")
        print(f"  --multirun, -m             KEY=A,B trains once for each value\n{HELP}")
        show(describe_settings("train", TrainConfig, split_overrides(arguments)))
        return
    if flags.cfg:
        show_config("train", flags, arguments, partial(compose, "train", TrainConfig))
        return
    from ..training.sweeps import asks_for_sweep, sweep  # late, so that help does not wait for PyTorch and Lightning
    from ..training.train import train

    if flags.multirun or asks_for_sweep(arguments):
        sweep(arguments)
    else:
        train(arguments)
