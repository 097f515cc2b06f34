"""`widekernel train`: trains a model."""

from ..training.config import TrainConfig
from ..training.overrides import describe_settings
from ..training.train import train


def main(argv: list[str]) -> None:
    if "-h" in argv or "--help" in argv:
        print("usage: widekernel train model=replknet [KEY=VALUE ...]\n")
        print(describe_settings("train", TrainConfig))
    else:
        train(argv)
