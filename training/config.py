"""The type and the valid range of every setting. Their defaults and meanings are in `configs/`."""

import math
from dataclasses import dataclass
from typing import Any

from ..ops import BACKENDS


def _require(valid: bool, key: str, expected: str, value: object) -> None:
    if not valid:
        raise ValueError(f"{key} must be {expected}, got {value!r}")


@dataclass
class ModelConfig:
    name: str
    pretrained: bool
    checkpoint: str | None
    arguments: dict[str, Any]

    def __post_init__(self) -> None:
        for key, reason in (("num_classes", "the data decides it"), ("features_only", "training needs the logits")):
            if key in self.arguments:
                raise ValueError(f"model.arguments.{key} cannot be set: {reason}")


@dataclass
class DataConfig:
    name: str
    root: str | None
    batch_size: int
    num_workers: int
    image_size: int | None
    crop_pct: float | None
    min_crop_area: float
    flip_probability: float

    def __post_init__(self) -> None:
        _require(self.batch_size > 0, "data.batch_size", "positive", self.batch_size)
        _require(self.num_workers >= 0, "data.num_workers", "0 or more", self.num_workers)
        _require(self.image_size is None or self.image_size > 0, "data.image_size", "positive", self.image_size)
        _require(self.crop_pct is None or 0 < self.crop_pct <= 1, "data.crop_pct", "in (0, 1]", self.crop_pct)
        _require(0 < self.min_crop_area <= 1, "data.min_crop_area", "in (0, 1]", self.min_crop_area)
        _require(0 <= self.flip_probability <= 1, "data.flip_probability", "in [0, 1]", self.flip_probability)


@dataclass
class OptimizerConfig:
    name: str
    lr: float
    weight_decay: float
    warmup_fraction: float
    label_smoothing: float

    def __post_init__(self) -> None:
        _require(0 < self.lr < math.inf, "optimizer.lr", "positive", self.lr)
        _require(self.weight_decay >= 0, "optimizer.weight_decay", "0 or more", self.weight_decay)
        _require(0 <= self.warmup_fraction < 1, "optimizer.warmup_fraction", "in [0, 1)", self.warmup_fraction)
        _require(0 <= self.label_smoothing < 1, "optimizer.label_smoothing", "in [0, 1)", self.label_smoothing)


@dataclass
class TrainerConfig:
    """Arguments of Lightning's Trainer that apply to evaluation too."""

    accelerator: str
    precision: str
    enable_progress_bar: bool


@dataclass
class FitConfig(TrainerConfig):
    max_epochs: int
    max_steps: int
    log_every_n_steps: int

    def __post_init__(self) -> None:
        for key, limit in (("trainer.max_epochs", self.max_epochs), ("trainer.max_steps", self.max_steps)):
            _require(limit > 0 or limit == -1, key, "positive, or -1 for no limit", limit)
        _require(self.max_epochs > 0 or self.max_steps > 0, "trainer.max_steps", "set if trainer.max_epochs is not", -1)
        _require(self.log_every_n_steps > 0, "trainer.log_every_n_steps", "positive", self.log_every_n_steps)


@dataclass
class JobConfig:
    data: DataConfig
    backend: str
    output_dir: str | None

    def __post_init__(self) -> None:
        _require(self.backend in BACKENDS, "backend", f"one of {', '.join(BACKENDS)}", self.backend)


@dataclass
class TrainConfig(JobConfig):
    model: ModelConfig
    optimizer: OptimizerConfig
    trainer: FitConfig
    seed: int
    resume: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        _require(0 <= self.seed < 2**32, "seed", "in [0, 2**32)", self.seed)


@dataclass
class EvalConfig(JobConfig):
    checkpoint: str | None
    trainer: TrainerConfig
