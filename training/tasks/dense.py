"""The loss and the counts that segmentation shares between images and volumes."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...errors import DivergenceError
from ..data.labelled import IGNORED


class DenseObjective(nn.Module):
    """Returns a batch's loss and the share of its labelled pixels that are right. It never waits for the device.

    The model gives logits (batch, classes, *sides), or a sequence of them with the main ones first. Smaller ones are
    compared with the labels at their own size.

    Args:
        dice_weight: Of the Dice loss, beside cross-entropy's 1.
        auxiliary_weight: Of the second output. Each further one has half that of the one before.
        dice_from: The first class that the Dice loss takes: 1 leaves out a background.
    """

    def __init__(
        self,
        model: nn.Module,
        dice_weight: float = 0.0,
        auxiliary_weight: float = 0.4,
        label_smoothing: float = 0.0,
        dice_from: int = 0,
    ) -> None:
        super().__init__()
        self.model, self.dice_weight, self.auxiliary_weight = model, dice_weight, auxiliary_weight
        self.label_smoothing, self.dice_from = label_smoothing, dice_from

    def forward(self, input: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """`labels` are (batch, *sides), of any integer type."""
        output, labels = self.model(input), labels.long()
        logits, *auxiliary = [output] if isinstance(output, Tensor) else output
        loss = self.loss(logits, labels)
        for level, each in enumerate(auxiliary):
            loss = loss + self.auxiliary_weight / 2**level * self.loss(each, labels_at_size(labels, each.shape[2:]))
        return loss, (logits.detach().argmax(1) == labels).sum() / _labelled(labels)

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        logits = logits.float()
        # PyTorch's own mean is NaN where all is ignored, and has no deterministic form on a GPU.
        each = F.cross_entropy(
            logits, labels, ignore_index=IGNORED, reduction="none", label_smoothing=self.label_smoothing
        )
        loss = each.sum() / _labelled(labels)
        return loss + self.dice_weight * dice_loss(logits, labels, self.dice_from) if self.dice_weight else loss


def dice_loss(logits: Tensor, labels: Tensor, first_class: int = 0) -> Tensor:
    """One less the soft Dice score over the whole batch, averaged over the classes that its labels hold."""
    classes = torch.arange(first_class, logits.shape[1], device=logits.device).view(-1, *[1] * (labels.ndim - 1))
    truth, axes = labels[:, None] == classes, [0, *range(2, logits.ndim)]
    chances = logits.softmax(1)[:, first_class:] * (labels != IGNORED)[:, None]
    labelled = truth.sum(axes)
    dice = 2 * (chances * truth).sum(axes) / (chances.sum(axes) + labelled).clamp(min=1)
    return ((1 - dice) * (labelled > 0)).sum() / (labelled > 0).sum().clamp(min=1)


def overlap_counts(predicted: Tensor, labels: Tensor, classes: int) -> Tensor:
    """(3, classes): how many pixels of each class are in both, predicted, and labelled. Ignored ones are in none.

    Whole numbers, so their sum over samples is the same on any number of ranks.
    """
    # torchmetrics counts with a table of pixels by classes squared under deterministic algorithms.
    kept = labels != IGNORED
    predicted, labels = predicted[kept], labels[kept]
    return torch.stack([each.bincount(minlength=classes) for each in (labels[predicted == labels], predicted, labels)])


def check_finite(logits: Tensor) -> None:
    """An epoch's last update can ruin the weights without any training loss showing it."""
    if not logits.isfinite().all():
        raise DivergenceError("the model's outputs hold NaN or Inf: its weights are damaged, or training diverged")


def labels_at_size(labels: Tensor, size: Sequence[int]) -> Tensor:
    if labels.shape[1:] == tuple(size):
        return labels
    return F.interpolate(labels[:, None].float(), tuple(size), mode="nearest-exact")[:, 0].to(labels.dtype)


def _labelled(labels: Tensor) -> Tensor:
    return (labels != IGNORED).sum().clamp(min=1)
