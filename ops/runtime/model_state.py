"""What a captured graph assumes of a model: its attributes, layers and hooks, and where its tensors lie."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor, nn

from .. import torch_internals

# Values that cannot change in place and compare by what they hold.
CONSTANTS = (type(None), bool, int, float, str, torch.dtype, torch.device)

_requires_grad = attrgetter("requires_grad")


class ModelState:
    """Each layer's attributes, and the entries of the dicts and lists among them, which hold parameters and hooks."""

    def __init__(self, model: nn.Module) -> None:
        attributes = [vars(layer) for layer in model.modules()]
        inner = [value for each in attributes for value in each.values() if isinstance(value, (dict, list))]
        self._containers = [*attributes, *inner]
        self._copies = [dict(each) if isinstance(each, dict) else list(each) for each in self._containers]
        self._empty = [each for each in inner if not each]
        self._dicts = [each for each in self._containers if each and isinstance(each, dict)]
        self._lists = [each for each in inner if each and isinstance(each, list)]
        self._values = self._present_values()
        self.tensors = list({id(value): value for value in self._values if isinstance(value, Tensor)}.values())
        self._placement = self._present_placement()

    def is_current(self) -> bool:
        """Runs before every replay, so its loops stay out of Python."""
        values = self._present_values()
        if any(self._empty) or len(values) != len(self._values):
            return False
        if not all(map(is_, values, self._values)) and not all(map(_is_same, values, self._values)):
            return False
        return self._present_placement() == self._placement

    @contextmanager
    def reinstated(self, substitutes: Mapping[int, Tensor]) -> Iterator[None]:
        """Puts the model into this state, with tensors substituted by `id`. Afterwards it is as it was found."""
        found = [each.copy() for each in self._containers]
        try:
            for container, copy in zip(self._containers, self._copies, strict=True):
                _refill(container, copy, substitutes)
            yield
        finally:
            for container, copy in zip(self._containers, found, strict=True):
                _refill(container, copy, {})

    def held_tensors(self) -> set[int]:
        """The `id` of each tensor that the model's attributes hold now."""
        entries = chain.from_iterable(each.values() if isinstance(each, dict) else each for each in self._containers)
        return {id(leaf) for leaf in torch_internals.pytree.tree_leaves(list(entries)) if isinstance(leaf, Tensor)}

    def _present_values(self) -> list[Any]:
        return [*chain.from_iterable(map(dict.values, self._dicts)), *chain.from_iterable(self._lists)]

    def _present_placement(self) -> tuple[list[int], list[bool]]:
        return list(map(Tensor.data_ptr, self.tensors)), list(map(_requires_grad, self.tensors))


def _is_same(now: Any, then: Any) -> bool:
    return now is then or (isinstance(now, CONSTANTS) and type(now) is type(then) and now == then)


def _refill(container: Any, entries: Any, substitutes: Mapping[int, Tensor]) -> None:
    if isinstance(container, list):
        container[:] = [substitutes.get(id(value), value) for value in entries]
        return
    # Entry by entry: another thread may be reading, and some dicts refuse to be cleared.
    for key in container.keys() - entries.keys():
        del container[key]
    for key, value in entries.items():
        value = substitutes.get(id(value), value)
        if key not in container or container[key] is not value:
            container[key] = value
