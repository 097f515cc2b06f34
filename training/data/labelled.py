"""What a source of labelled images or videos hands to training."""

from dataclasses import dataclass, field
from typing import Any, Protocol


class LabelledImages(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> tuple[Any, int]:
        """A PIL image, or for video a `Video`, and its class."""


@dataclass(frozen=True)
class Splits:
    train: LabelledImages  # may be empty when read for evaluation
    validation: LabelledImages
    class_names: list[str]
    unreadable: list[str] = field(default_factory=list)  # left out while indexing, each with its cause
