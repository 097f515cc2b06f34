"""Opens a trained classifier of any origin, with the class names and preprocessing that belong to it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import timm
import torch
from timm.layers import to_2tuple
from torch import Tensor, nn

from ...errors import InputError
from ..checkpoints.checkpoint import Checkpoint, Description, read_checkpoint, users_modules
from ..checkpoints.records import first_layers, image_preprocessing, imagenet_class_names, size_arguments
from ..factory import create_model
from ..image.classifier import classifier_heads
from ..interpolation.interpolators import is_interpolator
from ..segmentation.segmenters import describe_segmenter, is_segmenter, takes_volumes
from ..segmentation.upernet_weights import whole_model_name
from ..video.clips import clip_preprocessing, takes_clips

_WEIGHT_SUFFIXES = (".ckpt", ".pth", ".pt", ".pyth", ".bin", ".tar", ".safetensors")
_TRIAL_SIDE = 48  # of a volume that only checks a result; a whole patch takes minutes on a CPU


@dataclass(frozen=True)
class TrainedClassifier:
    """A model in eval mode, and the description from which it can be rebuilt."""

    model: nn.Module
    description: Description

    @property
    def input_size(self) -> tuple[int, ...]:
        """The shape of one sample. Its last two axes are height and width."""
        return tuple(self.description.preprocessing["input_size"])

    @property
    def sides(self) -> tuple[str, ...]:
        """The names of a sample's last axes, those in space."""
        is_volume = takes_volumes(self.description.model_name) and len(self.input_size) == 4
        return ("depth", "height", "width") if is_volume else ("height", "width")

    @property
    def trial_size(self) -> tuple[int, ...]:
        """The lengths of `sides` at which results are checked: the model's own, but for a volume."""
        own = self.input_size[-len(self.sides) :]
        return tuple(min(side, _TRIAL_SIDE) for side in own) if len(self.sides) == 3 else own

    def random_input(self, batch: int, size: Sequence[int] | None = None) -> Tensor:
        """Repeatable noise on the model's device, whose last axes have `size` or else `trial_size`."""
        size = size or self.trial_size
        shape = (batch, *self.input_size[: -len(size)], *size)
        return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(next(self.model.parameters()))


def load_classifier(
    source: str | os.PathLike[str] | Checkpoint,
    model_name: str | None = None,
    *,
    class_names: Sequence[str] | None = None,
    image_size: int | Sequence[int] | None = None,
    untrained: bool = False,
    segmenters: bool = False,
) -> TrainedClassifier:
    """Open a classifier on the CPU. None of its layers has random weights, unless `untrained` asks for that.

    Args:
        source: A weight file, or the name of a model whose pretrained weights can be downloaded.
        model_name: The model in a timm or official file. Its tag selects the preprocessing.
        class_names: In the order of the logits. Default: the file's, else ImageNet's if the count fits, else numbers.
        image_size: The height and width that images are brought to. Default: as the model was trained.
        untrained: Give a model's name random weights.
        segmenters: Also open a segmentation model, which classifies each pixel.
    """
    checkpoint = None
    if isinstance(source, Checkpoint) or not names_a_model(source):
        checkpoint = source if isinstance(source, Checkpoint) else read_weights(Path(source))
        name = _name_in(checkpoint, model_name)
    elif model_name:
        raise InputError(f"--model names the model in a weight file, and there is no file {source}")
    else:
        name = str(source)
    subject = f"checkpoint {checkpoint.path} holds {name}, which" if checkpoint else name
    if is_interpolator(name):
        raise InputError(f"{subject} is a frame interpolator, not a classifier; `widekernel interpolate` runs it")
    if is_segmenter(name) and not segmenters:
        raise InputError(f"{subject} is a segmentation model, not a classifier")
    if is_segmenter(name) and checkpoint is None and not untrained:
        name = whole_model_name(name)

    recorded = checkpoint.description if checkpoint else None
    arguments = dict(recorded.model_arguments) if recorded else _arguments_for(name, checkpoint, image_size)
    try:
        model: Any = create_model(name, checkpoint is None and not untrained, checkpoint, **arguments).eval()
    except (TypeError, AssertionError) as error:  # how timm refuses arguments
        raise InputError(f"cannot build {name} with {arguments}: {error}") from error
    if checkpoint and not recorded and not _holds_classifier(checkpoint, model):
        raise InputError(f"checkpoint {checkpoint.path} has no classifier layer; fine-tune it on your classes first")

    description = recorded or _describe(name, arguments, model)
    if class_names is not None:
        if len(class_names) != model.num_classes:
            raise InputError(f"got {len(class_names)} class names for the {model.num_classes} classes of {name}")
        description = replace(description, class_names=list(class_names))
    if image_size:
        height, width = to_2tuple(image_size)
        *other_axes, _, _ = description.preprocessing["input_size"]
        resized = description.preprocessing | {"input_size": [*other_axes, height, width]}
        description = replace(description, preprocessing=resized)
    classifier = TrainedClassifier(model, description)
    if image_size and (refusal := size_refusal(classifier, (height, width))):
        raise InputError(f"{name} does not take images of {height}x{width}: {refusal}")
    return classifier


def names_a_model(source: str | os.PathLike[str]) -> bool:
    """A file of the same name wins."""
    if not isinstance(source, str) or os.path.isfile(source) or source.endswith(_WEIGHT_SUFFIXES):
        return False
    is_listed = timm.is_model(source) or is_interpolator(source) or is_segmenter(source)
    return is_listed or source.startswith(("hf-hub:", "local-dir:"))


def size_refusal(classifier: TrainedClassifier, size: Sequence[int]) -> str | None:
    """Why the model cannot run at this height and width, if it cannot."""
    try:
        with torch.no_grad():
            classifier.model(classifier.random_input(1, size))
    except (AssertionError, RuntimeError, ValueError) as error:
        return str(error) or type(error).__name__
    return None


def read_weights(path: Path) -> Checkpoint:
    if path.suffix == ".onnx":
        raise InputError(f"{path} is for an ONNX runtime; name the checkpoint or the .safetensors export")
    try:
        return read_checkpoint(path)
    except FileNotFoundError as error:
        if path.suffix in _WEIGHT_SUFFIXES:
            raise
        raise FileNotFoundError(f"{error}, and no model has that name") from error


def _name_in(checkpoint: Checkpoint, model_name: str | None) -> str:
    if checkpoint.description is None:
        if model_name is None:
            raise InputError(
                f"checkpoint {checkpoint.path} holds weights but does not say for which model; "
                "name that too, as in --model convnext_tiny.fb_in1k"
            )
        return model_name
    if model_name and not checkpoint.describes(model_name):
        raise InputError(f"checkpoint {checkpoint.path} holds {checkpoint.description.model_name}, not {model_name}")
    return checkpoint.description.model_name


def _arguments_for(name: str, checkpoint: Checkpoint | None, image_size: int | Sequence[int] | None) -> dict[str, Any]:
    """What a model needs to be told when no description does it."""
    arguments = size_arguments(name, image_size)
    for layer in first_layers(name):
        weight = _first_weight(checkpoint.state_dict, f"{layer}.weight") if checkpoint else None
        if weight is not None and weight.ndim >= 4 and weight.shape[1] == 1:
            arguments["in_chans"] = 1
    return arguments


def _first_weight(state_dict: dict[str, Tensor], key: str) -> Tensor | None:
    """Under any wrapper's prefix."""
    found = [each for each in state_dict if f".{each}".endswith(f".{key}")]
    return state_dict[min(found, key=len)] if found else None


def _holds_classifier(checkpoint: Checkpoint, model: Any) -> bool:
    """By value, because the file may have had the layer under its authors' name."""
    own = [weight for head in classifier_heads(model) for weight in head.parameters()]
    return bool(own) and all(
        any(
            given.numel() == weight.numel() and torch.equal(given.to(weight).flatten(), weight.flatten())
            for given in checkpoint.state_dict.values()
        )
        for weight in own
        if weight.ndim > 1
    )


def _describe(name: str, arguments: dict[str, Any], model: Any) -> Description:
    if is_segmenter(name):
        return describe_segmenter(name, arguments, model)
    clips = takes_clips(name)
    return Description(
        task="video_classification" if clips else "classification",
        model_name=name,
        model_arguments=arguments | {"num_classes": model.num_classes},
        class_names=_default_class_names(model),
        preprocessing=(clip_preprocessing if clips else image_preprocessing)(model, arguments.get("in_chans")),
        data={"name": "video_folder" if clips else "folder", "root": None, "batch_size": 8 if clips else 32},
        imports=users_modules(name),
    )


def _default_class_names(model: Any) -> list[str]:
    names = model.pretrained_cfg.get("label_names")
    if isinstance(names, (list, tuple)) and len(names) == model.num_classes:
        return [str(name) for name in names]
    return imagenet_class_names(model) or [str(index) for index in range(model.num_classes)]
