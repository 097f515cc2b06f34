"""Writes a classifier in its inference form. The file is kept only if it reproduces the model's outputs."""

import copy
import os
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import nn

from ..errors import InputError, UnavailableError
from ..media.files.publishing import check_output, published
from ..models import TrainedClassifier, load_model, merge_for_inference
from ..models.checkpoints.checkpoint import write_safetensors
from ..models.deploy.folding import TOLERANCE, count_norms, difference
from ..models.deploy.onnx_export import require_onnx, to_onnx
from ..models.deploy.outputs import main_output

SUFFIXES = (".safetensors", ".onnx")


@dataclass(frozen=True)
class ExportReport:
    norms_before: int
    norms_after: int
    any_resolution: bool | None  # of an ONNX graph
    errors: dict[tuple[int, ...], float]  # relative L2, of the file against the unmerged model, by input shape
    output_shape: tuple[int, ...] = ()  # for one sample of the classifier's `trial_size`


def check_format(output: Path, fixed_size: bool) -> None:
    if output.suffix not in SUFFIXES:
        raise InputError(f"the output {output} must end in {' or '.join(SUFFIXES)}")
    if output.suffix == ".onnx":
        require_onnx()
    elif fixed_size:
        raise InputError(f"--fixed-size is for ONNX graphs, and the output is {output}")


def export(
    classifier: TrainedClassifier, output: str | os.PathLike[str], *, fixed_size: bool = False, overwrite: bool = False
) -> ExportReport:
    """Merge branches, fold BatchNorm, and write the format that the suffix of `output` names.

    `fixed_size` keeps an ONNX graph to the model's own height and width.
    """
    output = Path(output)
    check_format(output, fixed_size)
    check_output(output, overwrite=overwrite)
    with torch.no_grad():
        result = classifier.model(classifier.random_input(1))
    if not isinstance(result, torch.Tensor):  # the file gives the logits alone
        classifier = replace(classifier, model=copy.deepcopy(classifier.model))
        classifier.model.register_forward_hook(_keep_logits)
    merged = merge_for_inference(classifier.model, classifier.random_input(2))
    graph = to_onnx(classifier, merged, fixed_size) if output.suffix == ".onnx" else None
    with published(output, overwrite=overwrite) as partial:
        if graph:
            partial.write_bytes(graph.content)
        errors = graph.errors if graph else _write_checked_safetensors(classifier, merged, partial)
    any_resolution = graph.any_resolution if graph else None
    shape = tuple(main_output(result).shape[1:])
    return ExportReport(count_norms(classifier.model), count_norms(merged), any_resolution, errors, shape)


def _keep_logits(model: nn.Module, inputs: tuple, output: object) -> torch.Tensor:
    return main_output(output)


def _write_checked_safetensors(
    classifier: TrainedClassifier, merged: nn.Module, path: Path
) -> dict[tuple[int, ...], float]:
    write_safetensors(path, merged.state_dict(), classifier.description)
    input = classifier.random_input(2)
    with torch.no_grad():
        error = difference(main_output(load_model(path).to(input)(input)), classifier.model(input))
    if error > TOLERANCE:
        raise UnavailableError(f"read back, the exported model differs by {error:.1e}, so nothing was written")
    return {tuple(input.shape): error}
