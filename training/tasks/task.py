"""What a task supplies, and what all tasks share: the optimizer's step, scoring, and a self-contained checkpoint."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from lightning import LightningModule
from torch import Tensor, nn

from ...errors import DivergenceError, InputError
from ...models import Checkpoint, Description, create_model
from ...models.checkpoints.checkpoint import DESCRIPTION_KEY
from ...models.layers.growth import AS_SAVED
from ..config.schema import EvalConfig, LoaderConfig, ModelConfig, TrainConfig, WeightsConfig
from ..engine.loaders import Batch, Loaders, Samples
from ..engine.optimization import create_optimizer, create_schedule
from ..engine.ranks import gather
from ..engine.run_folder import RunFolder
from ..engine.speed import FastLoss


@dataclass(frozen=True)
class Setup:
    """A model and the data for it."""

    model: nn.Module
    description: Description
    validation: Samples
    train: Samples | None = None
    unreadable: Sequence[str] = ()  # files that were rejected, and named in the log, while indexing


def build_model(
    config: WeightsConfig, checkpoint: Checkpoint | None, **from_data: Any
) -> tuple[nn.Module, dict[str, Any]]:
    """The configured model, and the arguments with which a checkpoint can rebuild it."""
    inherited = checkpoint.arguments_for(config.name) if checkpoint else {}
    arguments = inherited | config.arguments | from_data
    if isinstance(config, ModelConfig) and config.kernel_size and checkpoint:
        arguments["grow_kernels_to"] = AS_SAVED  # the file may be grown already; engine/growing.py does the rest
    try:
        return create_model(config.name, config.pretrained, checkpoint, **arguments), arguments
    except (AssertionError, TypeError) as error:  # timm checks many arguments with `assert`
        raise InputError(f"the arguments {arguments} do not suit {config.name}: {error}") from error


class Task(LightningModule):
    """A subclass sets the class attributes, writes the first four methods, and gets a line in `registry.py`."""

    name: ClassVar[str]  # checkpoints record it, so it never changes
    monitor: ClassVar[str]  # the score that picks the best checkpoint; higher is better
    data_config: ClassVar[type[LoaderConfig]]
    scoring_defaults: ClassVar[dict[str, Any]] = {}  # `data` keys that evaluation sets unless the user does

    @classmethod
    def set_up_training(cls, config: TrainConfig, checkpoint: Checkpoint | None) -> Setup:
        """Read the data and build the model. `checkpoint` holds the weights to start or resume from."""
        raise NotImplementedError

    @classmethod
    def set_up_scoring(cls, config: EvalConfig, checkpoint: Checkpoint | None) -> Setup:
        """Read the validation data and build the model. Weights that are not ours come with no description."""
        raise NotImplementedError

    def compute_loss(self, batch: Batch) -> Tensor:
        raise NotImplementedError

    def score_batch(self, batch: Batch) -> dict[str, Tensor]:
        """One value per sample under each name."""
        raise NotImplementedError

    def summarise(self, values: dict[str, Tensor]) -> dict[str, float]:
        """The metrics to report, from the values of all samples on all ranks."""
        return {name: per_sample.cpu().double().mean().item() for name, per_sample in values.items()}

    def report_details(self, folder: RunFolder | None) -> None:
        """Log, and write to the folder, what `sample_values` show beyond the metrics."""

    def __init__(self, model: nn.Module, description: Description, config: TrainConfig | None = None) -> None:
        super().__init__()
        self.model = model
        self.description = description
        self.config = config  # None when only scoring
        self.scores: dict[str, float] = {}  # of the latest validation, with `samples`
        self.sample_values: dict[str, Tensor] = {}
        self.fast_loss: FastLoss | None = None  # a subclass may set it for `compute_loss`
        self.channels_last = False  # whether the model gets its input in that memory format
        self.step_settings: list[str] = []  # once training has ended: those that its steps really had
        self._scored: list[dict[str, Tensor]] = []

    @property
    def loaders(self) -> Loaders:
        return self.trainer.datamodule  # type: ignore[attr-defined]

    def configure_optimizers(self) -> torch.optim.Optimizer:
        assert self.config is not None
        limits = self.config.trainer
        # Under fp16's loss scaling, a fused optimizer's gradients are still scaled when they would be clipped.
        may_fuse = self.device.type == "cuda" and self.trainer.precision != "16-mixed"
        optimizer = create_optimizer(self.model, self.config.optimizer, may_fuse)
        steps_per_epoch = math.ceil(self.loaders.batches_per_epoch / limits.accumulate_grad_batches)
        steps = limits.max_epochs * steps_per_epoch if limits.max_epochs > 0 else limits.max_steps
        # Not given to Lightning, which would restore the old length into a resumed run that was given more epochs.
        self.schedule = create_schedule(optimizer, self.config.optimizer, steps)
        return optimizer

    def training_step(self, batch: Batch) -> Tensor:
        self.schedule.step_update(self.global_step)
        return self.compute_loss(batch)

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        # Lightning's own clipping refuses every fused optimizer under autocast.
        if self.config and (limit := self.config.trainer.gradient_clip_val):
            nn.utils.clip_grad_norm_([value for group in optimizer.param_groups for value in group["params"]], limit)

    def on_train_end(self) -> None:
        fast = self.fast_loss
        used = {
            "channels_last": self.channels_last,
            "cuda_graph": fast and fast.replayer and fast.replayer.replays,
            "compile": fast and fast.compiled,
        }
        self.step_settings = [str(self.trainer.precision), *(name for name, is_used in used.items() if is_used)]
        self.fast_loss = None

    def on_validation_start(self) -> None:
        if self.fast_loss:
            self.fast_loss.make_room()

    def validation_step(self, batch: Batch) -> None:
        if len(batch) > 0:
            self._scored.append({name: values.cpu() for name, values in self.score_batch(batch).items()})

    def on_validation_epoch_end(self) -> None:
        parts = defaultdict(list)
        for batches, unreadable in gather(self.trainer, (self._scored, sorted(self.loaders.unreadable))):
            self.loaders.note_unreadable(unreadable)
            for batch in batches:
                for name, values in batch.items():
                    parts[name].append(values)
        self._scored = []
        if not parts:
            raise InputError(f"none of the {len(self.loaders.validation_set)} validation samples can be read")
        self.sample_values = {name: torch.cat(values) for name, values in parts.items()}
        self.scores = self.summarise(self.sample_values) | {"samples": len(next(iter(self.sample_values.values())))}
        if math.isnan(self.scores[self.monitor]):
            raise DivergenceError(f"{self.monitor} on the validation data is NaN: the model has diverged")

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # Under the model's own keys, so that timm and plain PyTorch can load the file too.
        checkpoint["state_dict"] = self.model.state_dict()
        checkpoint[DESCRIPTION_KEY] = self.description.to_dict()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["state_dict"] = {f"model.{key}": value for key, value in checkpoint["state_dict"].items()}
