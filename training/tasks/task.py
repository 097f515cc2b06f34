"""What a task supplies, and what all tasks share: the optimizer's step, scoring, and a self-contained checkpoint."""

import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from lightning import LightningModule
from timm.models import split_model_name_tag
from torch import Tensor, nn

from ...errors import DivergenceError, InputError
from ...models import Checkpoint, Description, create_model
from ...models.checkpoints.checkpoint import DESCRIPTION_KEY
from ...models.layers.growth import AS_SAVED
from ...ops.layout import memory_format
from ..config.schema import EvalConfig, LoaderConfig, ModelConfig, TrainConfig, WeightsConfig
from ..data.config import DataConfig
from ..data.custom import build_tensor_dataset
from ..engine.loaders import Batch, Loaders, Samples
from ..engine.optimization import create_optimizer, create_schedule
from ..engine.ranks import gather
from ..engine.replayed_optimizer import ReplayedStep
from ..engine.run_folder import RunFolder
from ..engine.speed import FastLoss, suits_graph, uses_channels_last, uses_graph
from .registry import DEFINED

logger = logging.getLogger(__name__)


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
    if not (config.pretrained or checkpoint) and (split_model_name_tag(config.name)[1] or ":" in config.name):
        logger.warning("%s starts from random weights; add model.pretrained=true for those that it names", config.name)
    try:
        return create_model(config.name, config.pretrained, checkpoint, **arguments), arguments
    except (AssertionError, TypeError) as error:  # timm checks many arguments with `assert`
        raise InputError(f"the arguments {arguments} do not suit {config.name}: {error}") from error


class Task(LightningModule):
    """A subclass sets `monitor`, and writes `compute_loss` and `score_batch`.

    By default it takes the samples of `data=custom` as they are. For other data it also sets `data_config`, and
    writes the two `set_up` methods.
    """

    name: ClassVar[str]  # checkpoints record it, so it never changes. Default: the class's dotted path
    monitor: str = "loss"  # the score that picks the best checkpoint, unless the config names another
    score_names: ClassVar[tuple[str, ...]] = ()  # if given, a wrong `monitor` is refused before training
    lower_is_better: ClassVar[tuple[str, ...]] = ("loss",)
    data_config: ClassVar[type[LoaderConfig]] = DataConfig
    scoring_defaults: ClassVar[dict[str, Any]] = {}  # `data` keys that evaluation sets unless the user does
    model_arguments: ClassVar[dict[str, Any]] = {}  # for the default set-up, such as num_classes
    predicts: ClassVar[str | None] = None  # what `widekernel predict` makes: a file's name in cli/predictors

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "name" not in vars(cls):
            cls.name = f"{cls.__module__}.{cls.__qualname__}"
        if "score_names" not in vars(cls) and vars(cls).keys() & {"score_batch", "summarise"}:
            cls.score_names = ()
        DEFINED[cls.name] = cls

    @classmethod
    def set_up_training(cls, config: TrainConfig, checkpoint: Checkpoint | None) -> Setup:
        """Read the data and build the model. `checkpoint` holds the weights to start or resume from."""
        return replace(cls._set_up_on_tensors(config, checkpoint), train=build_tensor_dataset(config.data, "train")[0])

    @classmethod
    def set_up_scoring(cls, config: EvalConfig, checkpoint: Checkpoint | None) -> Setup:
        """Read the validation data and build the model. Weights that are not ours come with no description."""
        return cls._set_up_on_tensors(config, checkpoint)

    @classmethod
    def _set_up_on_tensors(cls, config: TrainConfig | EvalConfig, checkpoint: Checkpoint | None) -> Setup:
        if config.data.name != "custom":
            raise InputError(f"task={cls.name} needs data=custom, or its own set_up_training and set_up_scoring")
        validation, shape = build_tensor_dataset(config.data, "val")
        model, arguments = build_model(config.model, checkpoint, **cls.model_arguments)
        description = Description(
            cls.name, config.model.name, arguments, [], {"input_size": shape}, config.data.recorded()
        )
        return Setup(model, description, validation)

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
        self.monitor = (config and config.monitor) or self.monitor
        self.training_scores: dict[str, Tensor] = {}  # `compute_loss` may set scalars to log beside the loss
        self.scores: dict[str, float] = {}  # of the latest validation, with `samples`
        self.sample_values: dict[str, Tensor] = {}
        self.sample_indices: list[int] = []  # in the validation data, of the rows of `sample_values`
        self.fast_loss: FastLoss | None = None  # `speed_up` sets it, for `compute_loss`
        self.channels_last = False  # whether the model gets its input in that memory format
        self.step_settings: list[str] = []  # once training has ended: those that its steps really had
        self._scored: list[tuple[list[int], dict[str, Tensor]]] = []
        if self.score_names and config:
            self._check_monitor(self.score_names)

    @property
    def loaders(self) -> Loaders:
        return self.trainer.datamodule  # type: ignore[attr-defined]

    def is_as_good(self, score: float, other: float) -> bool:
        return score <= other if self.monitor in self.lower_is_better else score >= other

    def speed_up(self, objective: nn.Module) -> None:
        """In `on_train_start`: make `fast_loss`, which runs `objective` under the `trainer` keys for speed."""
        assert self.config is not None
        config, precision = self.config, str(self.trainer.precision)
        self.channels_last = uses_channels_last(config, self.model, self.device, precision)
        graph = uses_graph(config, self.device, by_default=suits_graph(config, self.model))
        self.fast_loss = FastLoss(objective, config.data.batch_size, graph, config.trainer.compile)

    def training_input(self, batch: Batch) -> Tensor:
        """What the model takes of a training batch."""
        return self.in_layout(batch[0])

    def in_layout(self, input: Tensor) -> Tensor:
        return input.to(memory_format=memory_format(input.ndim, True)) if self.channels_last else input

    def configure_optimizers(self) -> torch.optim.Optimizer:
        assert self.config is not None
        limits = self.config.trainer
        # Under fp16's loss scaling, a fused optimizer's gradients are still scaled when they would be clipped.
        may_fuse = self.device.type == "cuda" and self.trainer.precision != "16-mixed"
        optimizer = create_optimizer(self.model, self.config.optimizer, may_fuse)
        if may_fuse and self.config.optimizer.name in ("muon", "nmuon") and limits.cuda_graph is not False:
            optimizer.step = ReplayedStep(optimizer)  # type: ignore[method-assign]
        steps_per_epoch = math.ceil(self.loaders.batches_per_epoch / limits.accumulate_grad_batches)
        steps = limits.max_epochs * steps_per_epoch if limits.max_epochs > 0 else limits.max_steps
        # Not given to Lightning, which would restore the old length into a resumed run that was given more epochs.
        self.schedule = create_schedule(optimizer, self.config.optimizer, steps, steps_per_epoch)
        return optimizer

    def training_step(self, batch: Batch) -> Tensor:
        self.schedule.step_update(self.global_step)
        loss = self.compute_loss(batch)
        for key in ("channels_last", "cuda_graph", "compile") if self.config and not self.fast_loss else ():
            if getattr(self.config and self.config.trainer, key):
                raise InputError(f"trainer.{key}=true has no effect, since task={self.name} does not call speed_up")
        return loss

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        # Lightning's own clipping refuses every fused optimizer under autocast.
        if self.config and (limit := self.config.trainer.gradient_clip_val):
            by_value = self.config.trainer.extra.get("gradient_clip_algorithm") == "value"
            clip: Any = nn.utils.clip_grad_value_ if by_value else nn.utils.clip_grad_norm_
            clip([value for group in optimizer.param_groups for value in group["params"]], limit)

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
            scored = {name: values.cpu() for name, values in self.score_batch(batch).items()}
            if whole := [name for name, values in scored.items() if values.ndim == 0]:
                raise InputError(f"score_batch must give a value for each sample, and {whole[0]} is one for the batch")
            self._scored.append((self.loaders.validation_indices, scored))

    def on_validation_epoch_end(self) -> None:
        parts, self.sample_indices = defaultdict(list), []
        for batches, unreadable in gather(self.trainer, (self._scored, sorted(self.loaders.unreadable))):
            self.loaders.note_unreadable(unreadable)
            for indices, batch in batches:
                self.sample_indices += indices
                for name, values in batch.items():
                    parts[name].append(values)
        self._scored = []
        if not parts:
            raise InputError(f"none of the {len(self.loaders.validation_set)} validation samples can be read")
        self.sample_values = {name: torch.cat(values) for name, values in parts.items()}
        self.scores = self.summarise(self.sample_values) | {"samples": len(next(iter(self.sample_values.values())))}
        self._check_monitor([name for name in self.scores if name != "samples"])
        if math.isnan(self.scores[self.monitor]):
            raise DivergenceError(f"{self.monitor} on the validation data is NaN: the model has diverged")
        # For callbacks. `Progress` writes them to the loggers, at the step that they belong to.
        self.log_dict({f"val/{name}": value for name, value in self.scores.items() if name != "samples"}, logger=False)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # Under the model's own keys, so that timm and plain PyTorch can load the file too.
        checkpoint["state_dict"] = self.model.state_dict()
        checkpoint[DESCRIPTION_KEY] = self.description.to_dict()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["state_dict"] = {f"model.{key}": value for key, value in checkpoint["state_dict"].items()}

    def _check_monitor(self, names: Sequence[str]) -> None:
        if self.monitor not in names:
            raise InputError(f"monitor must be one of the task's scores, {', '.join(names)}; got {self.monitor!r}")
