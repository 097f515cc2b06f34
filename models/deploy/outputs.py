"""Finds the logits among all that a model returns."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ...errors import InputError
from ...ops.torch_internals import pytree

_MAIN_KEYS = ("logits", "out")  # as in transformers and in torchvision


def main_output(output: Any) -> Tensor:
    """The first tensor, or that under a usual key."""
    if isinstance(output, Tensor):
        return output
    named = [output[key] for key in _MAIN_KEYS if key in output] if isinstance(output, Mapping) else []
    if not (tensors := _tensors([named, output])):
        raise InputError(f"the model must return its logits as a tensor, got a {type(output).__name__}")
    return tensors[0]


def auxiliary_outputs(output: Any) -> list[Tensor]:
    """The other tensors of the logits' shape. The rest, such as features, have no loss."""
    main = main_output(output)
    return [each for each in _tensors(output) if each is not main and each.shape == main.shape]


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]
