"""What a source of labelled images or videos hands to training."""

from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from .label_checks import respellings

IGNORED = -1  # the label of a pixel or voxel that neither the loss nor a score sees


class LabelledImages(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> tuple[Any, int]:
        """A PIL image, or for video a `Video`, and its class."""


def sample_name(samples: Any, index: int) -> str:
    """Its file, or its index if it has none."""
    name = getattr(samples, "name", None)
    return str(name(index) if callable(name) else index)


@dataclass(frozen=True)
class Splits:
    train: LabelledImages  # may be empty when read for evaluation
    validation: LabelledImages
    class_names: list[str]
    unreadable: list[str] = field(default_factory=list)  # left out while indexing, each with its cause

    def spelt_as(self, class_names: list[str]) -> "Splits":
        """With a checkpoint's names for the same whole numbers. Release 0.1.0 saved the label 1.0 as 1."""
        spelt = respellings(self.class_names, set(class_names))
        names = [spelt.get(name, name) for name in self.class_names]
        return replace(self, class_names=names) if names == class_names else self
