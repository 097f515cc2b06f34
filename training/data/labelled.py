"""What a source of labelled images hands to training."""

from dataclasses import dataclass, field
from typing import Protocol

from PIL.Image import Image


class LabelledImages(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> tuple[Image, int]: ...


@dataclass(frozen=True)
class Splits:
    train: LabelledImages  # may be empty when read for evaluation
    validation: LabelledImages
    class_names: list[str]
    unreadable: list[str] = field(default_factory=list)  # left out while indexing, each with its cause
