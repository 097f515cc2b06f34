"""`widekernel train`: trains a model."""

from ..media.terminal import show
from ..training.config.overrides import describe_settings, split_overrides
from ..training.config.schema import TrainConfig

_SWEEP_FLAGS = ("-m", "--multirun")


def main(argv: list[str]) -> None:
    settings = [argument for argument in argv if argument not in ("-h", "--help", *_SWEEP_FLAGS)]
    if "-h" in argv or "--help" in argv:
        print("usage: widekernel train [--multirun] model=replknet [KEY=VALUE ...]\n")
        print("With --multirun (-m), KEY=A,B trains once for each value.\n")
        show(describe_settings("train", TrainConfig, split_overrides(settings)))
        return
    from ..training.sweeps import sweep  # late, so that help does not wait for PyTorch, timm and Lightning
    from ..training.train import train

    if any(flag in argv for flag in _SWEEP_FLAGS):
        sweep(settings)
    else:
        train(argv)
