"""Volume segmentation: trains on patches, and scores Dice on whole volumes, each on the grid of its own file."""

import logging
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from ...errors import InputError
from ...media.files.publishing import atomic_write
from ...media.files.spreadsheet import write_csv
from ...media.plots.fonts import caption
from ...media.volume.overlays import draw_slices, with_legend
from ...models import Checkpoint, Description
from ...models.checkpoints.checkpoint import users_modules
from ...models.segmentation.mednext import VARIANTS, require_monai
from ...models.segmentation.segmenters import takes_volumes
from ...models.segmentation.volume_windows import VolumeWindows
from ..config.schema import EvalConfig, TrainConfig
from ..data.splitting import Purpose
from ..data.volume.config import VolumeData
from ..data.volume.plan import UNLABELLED
from ..data.volume.prepared import WholeVolumes
from ..data.volume.reading import read_volumes
from ..engine.loaders import Batch
from ..engine.run_folder import RunFolder
from .class_report import report_figures
from .dense import IGNORED, DenseObjective, overlap_counts
from .task import Setup, Task, build_model

logger = logging.getLogger(__name__)

_DRAWN = 6  # volumes
_COUNTED_AT_ONCE = 2**24  # voxels


def dice_scores(counts: Tensor) -> Tensor:
    """From `overlap_counts` of each volume to (volumes, classes), without the background.

    NaN where a class is neither labelled nor predicted, and throughout for a class that no volume holds.
    """
    both, predicted, labelled = counts[..., 1:].double().unbind(1)
    return (2 * both / (predicted + labelled)).masked_fill(labelled.sum(0) == 0, math.nan)


class VolumeSegmentation(Task):
    name = "volume_segmentation"
    monitor = "dice"
    score_names = ("dice",)
    data_config = VolumeData
    predicts = "volumes"

    @classmethod
    def set_up_training(cls, config: TrainConfig, checkpoint: Checkpoint | None) -> Setup:
        if config.augmentation:
            raise InputError("the augmentation settings are for classifiers; those of volumes are under data")
        last = RunFolder(Path(config.output_dir or "")).last_checkpoint
        resumed = checkpoint.description if config.resume and checkpoint and checkpoint.path == last else None
        return cls._set_up(config, checkpoint, "train", resumed)

    @classmethod
    def set_up_scoring(cls, config: EvalConfig, checkpoint: Checkpoint | None) -> Setup:
        trained = checkpoint.description if checkpoint else None
        if trained and "spacing" in trained.preprocessing:
            for key in ("spacing", "patch_size", "intensity", "mirror_axes"):
                if getattr(config.data, key) is not None:
                    raise InputError(f"data.{key} cannot be set: the checkpoint records how the model was trained")
        else:
            trained = None
            logger.warning("these weights do not record their preprocessing; check the choice below against it")
        same_data = trained is not None and trained.data.get("root") == config.data.root
        return cls._set_up(config, checkpoint, "validate" if same_data or config.data.held_out else "score", trained)

    @classmethod
    def _set_up(
        cls,
        config: TrainConfig | EvalConfig,
        checkpoint: Checkpoint | None,
        purpose: Purpose,
        trained: Description | None,
    ) -> Setup:
        name = config.model.name
        if not (takes_volumes(name) or users_modules(name)) or config.model.arguments.get("spatial_dims", 3) != 3:
            raise InputError(f"model.name={name} does not segment volumes; choose from {', '.join(VARIANTS)}, in 3-D")
        require_monai()
        data = read_volumes(config.data, purpose, trained, config.trainer.enable_progress_bar)
        sizes = {"in_chans": data.plan.channels, "num_classes": len(data.class_names)}
        if purpose != "train" and not trained:  # the file's own, or its first and last layers would be made anew
            model: Any = build_model(config.model, checkpoint)[0]
            if (own := [model.pretrained_cfg["input_size"][0], model.num_classes]) != list(sizes.values()):
                raise InputError(f"the model has {own} channels and classes, and the data {list(sizes.values())}")
        model, arguments = build_model(config.model, checkpoint, **sizes)
        description = Description(
            cls.name, name, arguments, data.class_names, data.plan.to_dict(), config.data.recorded()
        )
        return Setup(model, description, data.validation, data.train, data.unreadable)

    def __init__(self, model: nn.Module, description: Description, config: TrainConfig | None = None) -> None:
        super().__init__(model, description, config)
        self._drawn: dict[int, Image.Image] = {}

    def on_train_start(self) -> None:
        assert self.config is not None
        recipe = self.config.optimizer
        self.speed_up(DenseObjective(self.model, 1.0, recipe.auxiliary_weight, recipe.label_smoothing, dice_from=1))

    def compute_loss(self, batch: Batch) -> Tensor:
        assert self.fast_loss is not None
        return self.fast_loss(self.training_input(batch), batch[1])[0]

    def score_batch(self, batch: Batch) -> dict[str, Tensor]:
        index = int(batch)
        volumes, config, classes = self._volumes, self.description.data, len(self.description.class_names)
        image, truth = volumes.read(index)
        mirror_axes = volumes.plan.mirror_axes if config["average_mirrors"] else ()
        windows = VolumeWindows(volumes.plan.patch_size, config["overlap"], mirror_axes)
        predicted = windows.segment(lambda x: self.model(x.to(self.dtype)), image, classes, truth.shape, self.device)
        if self.config is None and self.trainer.is_global_zero and len(self._drawn) < _DRAWN:
            masks = {"labels": truth.numpy(), "predicted": predicted.numpy()}
            extent = np.multiply(image.shape[1:], volumes.plan.spacing).tolist()
            self._drawn[index] = draw_slices(
                image[0].numpy(), masks, extent, classes, caption(volumes.name(index), index, "volume")
            )
        counts = torch.zeros(3, classes, dtype=torch.long, device=self.device)
        for guess, labels in zip(*(each.flatten().split(_COUNTED_AT_ONCE) for each in (predicted, truth)), strict=True):
            labels = labels.to(self.device).short()
            counts += overlap_counts(guess.to(self.device), labels.masked_fill_(labels == UNLABELLED, IGNORED), classes)
        return {"counts": counts[None]}

    def summarise(self, values: dict[str, Tensor]) -> dict[str, float]:
        by_class = dice_scores(self._in_order(values)).nanmean(0)
        # Only a shortened pass can meet no class at all.
        return {"dice": by_class.nanmean().nan_to_num().item()}

    def report_details(self, folder: RunFolder | None) -> None:
        counts, names = self._in_order(self.sample_values), self.description.class_names
        scores, holding = dice_scores(counts), (counts[:, 2, 1:] > 0).sum(0).tolist()
        means = [None if math.isnan(mean) else mean for mean in scores.nanmean(0).tolist()]
        figures = zip(names[1:], holding, means, strict=True)
        report_figures(
            [{"class": name, "volumes": count, "dice": mean} for name, count, mean in figures],
            folder,
            "volumes",
            "dice",
        )
        if folder is None:
            return
        table: list[list[Any]] = [["volume", *names[1:]]]
        for index, row in zip(sorted(self.sample_indices), scores.tolist(), strict=True):
            table.append([self._volumes.name(index), *("" if math.isnan(each) else round(each, 6) for each in row)])
        with atomic_write(folder.predictions) as file:
            text = write_csv(table)
            file.write(text.encode("utf-8" if text.isascii() else "utf-8-sig", "backslashreplace"))
        if self._drawn:
            with atomic_write(folder.overlays) as file:
                with_legend(list(self._drawn.values()), names).save(file, "PNG")

    @property
    def _volumes(self) -> WholeVolumes:
        volumes = self.loaders.validation_set
        assert isinstance(volumes, WholeVolumes)
        return volumes

    def _in_order(self, values: dict[str, Tensor]) -> Tensor:
        """So that sums round the same way on any number of ranks."""
        return values["counts"][torch.tensor(self.sample_indices).argsort()]
