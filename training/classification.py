"""The classification task: cross-entropy to train, top-1 accuracy to score."""

import torch.nn.functional as F
from torch import Tensor, nn
from torchmetrics.classification import MulticlassStatScores

from ..models import Description
from .config import TrainConfig
from .task import Batch, Task


class Classification(Task):
    name = "classification"
    monitor = "top1"

    def __init__(self, model: nn.Module, description: Description, config: TrainConfig | None = None) -> None:
        super().__init__(model, description, config)
        self.counts = MulticlassStatScores(len(description.class_names), average="micro")

    def _logits(self, images: Tensor) -> Tensor:
        try:
            return self.model(images)
        except AssertionError as error:  # how timm's models of one fixed size refuse another
            raise ValueError(
                f"{self.description.model_name} refuses images of data.image_size={images.shape[-1]} "
                f"(null takes the model's own size): {error}"
            ) from error

    def compute_loss(self, batch: Batch) -> Tensor:
        assert self.config is not None
        images, labels = batch
        try:
            logits = self._logits(images)
        except ValueError as error:
            if len(images) == 1:  # BatchNorm on a 1x1 map
                raise ValueError(f"data.batch_size=1 is too small for this model and image size: {error}") from error
            raise
        return F.cross_entropy(logits, labels, label_smoothing=self.config.optimizer.label_smoothing)

    def validation_step(self, batch: Batch) -> None:
        images, labels = batch
        logits = self._logits(images)
        # An epoch's last update can ruin the weights without any training loss showing it.
        if not logits.isfinite().all():
            raise FloatingPointError("the model's outputs on the validation data hold NaN or Inf: it has diverged")
        self.counts.update(logits.argmax(1), labels)

    def on_validation_epoch_end(self) -> None:
        correct, *_, samples = self.counts.compute().tolist()
        self.counts.reset()
        self.scores = {"top1": correct / samples, "samples": samples}
        self.log("val/top1", self.scores["top1"], prog_bar=True)
