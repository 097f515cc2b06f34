"""The type and the valid range of every setting. Their defaults and meanings are in `configs/`.

`--help` composes these and each task's `data` keys, so their modules import no PyTorch.
"""

import math
import re
from dataclasses import dataclass, field
from typing import Any, ClassVar

from ...errors import InputError

BACKENDS = ("auto", "custom", "cudnn", "torch")  # `ops.BACKENDS`, whose import would load PyTorch
EXTRA = "extra"  # the field in which a section keeps the keys that it does not know


def require(valid: bool, key: str, expected: str, value: object) -> None:
    if not valid:
        raise InputError(f"{key} must be {expected}, got {value!r}")


@dataclass
class WeightsConfig:
    """Which model to build, in training and in evaluation."""

    name: str
    pretrained: bool
    arguments: dict[str, Any]

    def __post_init__(self) -> None:
        for key, reason in (("num_classes", "the data decides it"), ("features_only", "training needs the logits")):
            if key in self.arguments:
                raise InputError(f"model.arguments.{key} cannot be set: {reason}")
        # timm builds a model with these, which then fails in its first step.
        require(self.arguments.get("global_pool") != "", "model.arguments.global_pool", "a kind of pooling", "")
        for key, rate in self.arguments.items():
            if re.fullmatch(r"\w*drop\w*_rate", key) and isinstance(rate, int | float):
                require(0 <= rate <= 1, f"model.arguments.{key}", "in [0, 1]", rate)


@dataclass
class ModelConfig(WeightsConfig):
    checkpoint: str | None
    kernel_size: Any  # a number, a list of them, or None
    freeze_backbone: bool
    grad_checkpointing: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.kernel_size is not None:
            from ...models.layers.growth import check_kernel_size

            check_kernel_size(self.kernel_size, "model.kernel_size")


@dataclass
class LoaderConfig:
    """The `data` keys that every task has. Each task adds its own in a subclass."""

    path_keys: ClassVar[tuple[str, ...]] = ("root",)  # taken literally, and made absolute
    built_keys: ClassVar[tuple[str, ...]] = ()  # they name code to run, so a checkpoint never supplies them
    aliases: ClassVar[dict[str, str]] = {}  # this task's counterparts of other tasks' `data` files

    name: str  # that of its file in configs/data
    root: str | None
    batch_size: int
    num_workers: int

    def __post_init__(self) -> None:
        require(self.batch_size > 0, "data.batch_size", "positive", self.batch_size)
        require(self.num_workers >= -1, "data.num_workers", "0 or more, or -1 for automatic", self.num_workers)

    @property
    def validation_batch_size(self) -> int:
        return self.batch_size

    def recorded(self) -> dict[str, Any]:
        """The keys that a checkpoint keeps, so that evaluation finds the same validation samples."""
        return {"name": self.name, "root": self.root, "batch_size": self.batch_size}


@dataclass
class AugmentationConfig:
    mixup: float
    cutmix: float
    shift: int
    flip_probability: float
    erase_probability: float
    preload: bool
    vertical_flip_probability: float = 0.0

    def __post_init__(self) -> None:
        for key in ("mixup", "cutmix", "shift"):
            require(0 <= getattr(self, key) < math.inf, f"augmentation.{key}", "0 or more", getattr(self, key))
        for key in ("flip_probability", "vertical_flip_probability", "erase_probability"):
            require(0 <= getattr(self, key) <= 1, f"augmentation.{key}", "in [0, 1]", getattr(self, key))


@dataclass
class OptimizerConfig:
    name: str
    lr: float
    weight_decay: float
    warmup_fraction: float
    label_smoothing: float
    layer_decay: float | None
    ema_decay: float | None
    new_tap_rate: float = 0.03
    momentum: float | None = None
    betas: list[float] | None = None
    schedule: str = "cosine"
    schedule_arguments: dict[str, Any] = field(default_factory=dict)
    auxiliary_weight: float = 0.4
    extra: dict[str, Any] = field(default_factory=dict)  # for the optimizer's constructor
    backbone_rate: float = 1.0
    pixel_loss: str = "error"  # interpolators only, as is motion_weight
    motion_weight: float = 0.04

    def __post_init__(self) -> None:
        require(0 < self.lr < math.inf, "optimizer.lr", "positive", self.lr)
        require(self.lr <= 1e36, "optimizer.lr", "small enough for float32", self.lr)
        require(self.weight_decay >= 0, "optimizer.weight_decay", "0 or more", self.weight_decay)
        require(0 <= self.warmup_fraction < 1, "optimizer.warmup_fraction", "in [0, 1)", self.warmup_fraction)
        require(0 <= self.label_smoothing < 1, "optimizer.label_smoothing", "in [0, 1)", self.label_smoothing)
        require(0 <= self.new_tap_rate <= 1, "optimizer.new_tap_rate", "in [0, 1]", self.new_tap_rate)
        require(0 < self.backbone_rate <= 1, "optimizer.backbone_rate", "in (0, 1]", self.backbone_rate)
        layers, average = self.layer_decay, self.ema_decay
        require(layers is None or 0 < layers <= 1, "optimizer.layer_decay", "in (0, 1] or null", layers)
        require(average is None or 0 < average < 1, "optimizer.ema_decay", "in (0, 1) or null", average)
        require(self.momentum is None or 0 <= self.momentum < 1, "optimizer.momentum", "in [0, 1)", self.momentum)
        require(all(0 <= beta < 1 for beta in self.betas or ()), "optimizer.betas", "in [0, 1)", self.betas)
        require(0 <= self.auxiliary_weight < math.inf, "optimizer.auxiliary_weight", "0 or more", self.auxiliary_weight)
        require(self.pixel_loss in ("error", "psnr"), "optimizer.pixel_loss", "error or psnr", self.pixel_loss)
        require(0 <= self.motion_weight < math.inf, "optimizer.motion_weight", "0 or more", self.motion_weight)


@dataclass
class LoggerConfig:
    tensorboard: bool = False
    extra: dict[str, Any] = field(default_factory=dict)  # loggers, each with a _target_


@dataclass
class TrainerConfig:
    """Where a model runs, in training and in evaluation."""

    accelerator: str
    devices: int
    num_nodes: int
    precision: str
    enable_progress_bar: bool
    extra: dict[str, Any] = field(default_factory=dict, kw_only=True)  # for Lightning's Trainer

    def __post_init__(self) -> None:
        require(self.devices > 0 or self.devices == -1, "trainer.devices", "positive, or -1 for all", self.devices)
        require(self.num_nodes > 0, "trainer.num_nodes", "positive", self.num_nodes)

    @property
    def ranks(self) -> int:
        return self.devices * self.num_nodes


@dataclass
class FitConfig(TrainerConfig):
    max_epochs: int
    max_steps: int
    accumulate_grad_batches: int
    gradient_clip_val: float | None
    sync_batchnorm: bool
    channels_last: bool | None
    cuda_graph: bool | None
    compile: bool
    deterministic: bool
    log_every_n_steps: int
    check_val_every_n_epoch: int
    save_every_n_minutes: float

    def __post_init__(self) -> None:
        super().__post_init__()
        for key, limit in (("trainer.max_epochs", self.max_epochs), ("trainer.max_steps", self.max_steps)):
            require(limit > 0 or limit == -1, key, "positive, or -1 for no limit", limit)
        require(self.max_epochs > 0 or self.max_steps > 0, "trainer.max_steps", "set if trainer.max_epochs is not", -1)
        for key in ("accumulate_grad_batches", "log_every_n_steps", "check_val_every_n_epoch"):
            require(getattr(self, key) > 0, f"trainer.{key}", "positive", getattr(self, key))
        clip, minutes = self.gradient_clip_val, self.save_every_n_minutes
        require(clip is None or clip > 0, "trainer.gradient_clip_val", "positive or null", clip)
        require(minutes >= 0, "trainer.save_every_n_minutes", "0 or more", minutes)

    @property
    def syncs_batchnorm(self) -> bool:
        return self.sync_batchnorm and self.ranks > 1

    @property
    def saves_checkpoints(self) -> bool:
        return bool(self.extra.get("enable_checkpointing") is not False and not self.extra.get("fast_dev_run"))


@dataclass
class JobConfig:
    task: str
    data: Any  # the task's subclass of LoaderConfig
    trainer: TrainerConfig
    backend: str
    output_dir: str | None
    imports: list[str] = field(default_factory=list, kw_only=True)
    extra: dict[str, Any] = field(default_factory=dict, kw_only=True)  # the user's own keys

    def __post_init__(self) -> None:
        require(self.backend in BACKENDS, "backend", f"one of {', '.join(BACKENDS)}", self.backend)


@dataclass
class TrainConfig(JobConfig):
    trainer: FitConfig
    model: ModelConfig
    optimizer: OptimizerConfig
    logger: LoggerConfig
    seed: int
    resume: bool
    augmentation: AugmentationConfig | None = None  # classifiers only
    callbacks: dict[str, Any] = field(default_factory=dict)
    monitor: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 <= self.seed < 2**32, "seed", "in [0, 2**32)", self.seed)
        self.monitor = self.monitor and self.monitor.removeprefix("val/")


@dataclass
class EvalConfig(JobConfig):
    checkpoint: str | None
    model: WeightsConfig
