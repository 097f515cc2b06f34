"""What a source of labelled images hands to training."""

from dataclasses import dataclass
from typing import Protocol

from PIL.Image import Image


class LabelledImages(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> tuple[Image, int]: ...


@dataclass(frozen=True)
class Splits:
    train: LabelledImages
    validation: LabelledImages
    class_names: list[str]
