"""`widekernel eval`: scores a checkpoint."""

from ..training.config.overrides import describe_settings
from ..training.config.schema import EvalConfig


def main(argv: list[str]) -> None:
    if "-h" in argv or "--help" in argv:
        print("usage: widekernel eval checkpoint=RUN/checkpoints/best.ckpt [KEY=VALUE ...]")
        print("       widekernel eval model.name=NAME (checkpoint=FILE | model.pretrained=true) [KEY=VALUE ...]\n")
        print("The data, its batch size and the preprocessing default to those that the checkpoint records.\n")
        print(describe_settings("eval", EvalConfig))
        return
    from ..training.evaluate import evaluate  # late, so that help does not wait for PyTorch, timm and Lightning

    evaluate(argv)
