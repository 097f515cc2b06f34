"""Classification of images that have any number of labels: binary cross-entropy to train, mAP to score."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchmetrics.functional.classification import binary_average_precision

from ..data.image.tagged import read_tagged_splits
from ..data.labelled import Splits
from ..engine.loaders import Batch
from ..engine.run_folder import RunFolder
from .class_report import report_figures, write_predictions
from .classification import Classification, Objective

THRESHOLD = 0.5


class BinaryObjective(Objective):
    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """A class's weight applies to its positive samples, and so not to the smoothing of the others."""
        targets = labels * (1 - self.label_smoothing) + self.label_smoothing / 2
        weights = None if self.class_weights is None else 1 + labels * (self.class_weights - 1)
        return F.binary_cross_entropy_with_logits(logits.float(), targets.float(), weights)

    def accuracy(self, logits: Tensor, labels: Tensor) -> Tensor:
        return ((logits >= 0) == (labels >= THRESHOLD)).float().mean()


class MultiLabel(Classification):
    name = "multi_label"
    monitor = "map"
    score_names = ("map", "macro_f1", "accuracy", "loss")
    multi_label = True
    objective = BinaryObjective
    accuracy_name = "accuracy"

    @staticmethod
    def _read_splits(data: Any, class_names: list[str] | None, for_training: bool) -> Splits:
        return read_tagged_splits(data, class_names, for_training)

    def score_batch(self, batch: Batch) -> dict[str, Tensor]:
        images, labels = batch
        logits = self._checked_logits(images)
        losses = F.binary_cross_entropy_with_logits(logits, labels.float(), reduction="none")
        return {"labels": labels > 0, "logits": logits, "loss": losses.mean(1)}

    def summarise(self, values: dict[str, Tensor]) -> dict[str, float]:
        """A class with no validation image has no average precision, and is left out of the means."""
        present = [row for row in self._class_figures(values) if row["samples"]]
        means = {"map": "average_precision", "macro_f1": "f1"}
        scores = {name: sum(row[key] for row in present) / max(len(present), 1) for name, key in means.items()}
        correct = (values["logits"] >= 0) == values["labels"]
        return scores | {"accuracy": correct.double().mean().item(), "loss": values["loss"].double().mean().item()}

    def report_details(self, folder: RunFolder | None) -> None:
        report_figures(self._class_figures(self.sample_values), folder)
        if folder:
            names, probabilities = self.description.class_names, self.sample_values["logits"].sigmoid()

            def listed(marks: Tensor) -> list[str]:
                return ["; ".join(names[number] for number in row.nonzero()[:, 0].tolist()) for row in marks]

            least_sure = torch.maximum(probabilities, 1 - probabilities).amin(1).tolist()
            write_predictions(
                self, folder, listed(self.sample_values["labels"]), listed(probabilities >= THRESHOLD), least_sure
            )

    def _class_figures(self, values: dict[str, Tensor]) -> list[dict[str, Any]]:
        figures = []
        for name, labels, logits in zip(
            self.description.class_names, values["labels"].T, values["logits"].T, strict=True
        ):
            samples, chosen, correct = (int(each.sum()) for each in (labels, logits >= 0, labels & (logits >= 0)))
            # Ranks in place of probabilities, which would tie where the sigmoid saturates.
            ranks = logits.unique(return_inverse=True)[1].double() / len(logits)
            figures.append(
                {
                    "class": name,
                    "samples": samples,
                    "recall": correct / samples if samples else None,
                    "precision": correct / chosen if chosen else None,
                    "f1": 2 * correct / (samples + chosen) if samples + chosen else None,
                    "average_precision": binary_average_precision(ranks, labels.long()).item() if samples else None,
                }
            )
        return figures
