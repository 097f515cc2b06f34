"""Converts a trained model to an ONNX graph of standard operators, and checks it in onnxruntime."""

import importlib.util
import json
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import timm.layers.padding
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.export import Dim
from torch.overrides import TorchFunctionMode

from ...errors import InputError, UnavailableError
from ...ops import use_backend
from ...ops.dcnv4 import onnx_form
from ..segmentation.segmenters import is_segmenter
from ..video.clip_resnet import WindowAverage
from .folding import TOLERANCE, difference
from .trained import TrainedClassifier, size_refusal

logger = logging.getLogger(__name__)

OPSET = 18
INPUT, OUTPUT = "images", "logits"
MAX_BYTES = 2**31 - 2**24  # protobuf's limit on one file, less room for the graph
# The exporter fixes any axis that it sees at length 1, as the last feature map of a small image has.
_TRACED_SIZE = {2: (160, 192), 3: (32, 48, 64)}
_LARGER_BY = {2: ((33, 18), (64, 37)), 3: ((3, 2, 0), (16, 5, 1))}
_MOST_TERMS = 150


@dataclass(frozen=True)
class OnnxGraph:
    content: bytes
    any_resolution: bool
    errors: dict[tuple[int, ...], float]  # against PyTorch, by input shape


def require_onnx() -> None:
    if missing := [name for name in ("onnx", "onnxscript", "onnxruntime") if not importlib.util.find_spec(name)]:
        raise UnavailableError(f"ONNX export needs {', '.join(missing)}: pip install 'widekernel[onnx]'")


def to_onnx(classifier: TrainedClassifier, merged: nn.Module, fixed_size: bool = False) -> OnnxGraph:
    """The graph of `merged`, which must agree with `classifier`. Its resolution is free where the model allows."""
    require_onnx()
    weight_bytes = sum(tensor.nbytes for tensor in merged.state_dict().values())
    if weight_bytes > MAX_BYTES:
        raise InputError(f"an ONNX file holds at most 2 GiB, and the weights take {weight_bytes / 2**30:.1f}")
    own, trial = classifier.input_size[-len(classifier.sides) :], classifier.trial_size
    # Odd, even and unequal sides: the graph silently drops whatever the exporter assumed about them.
    others = [[side + more for side, more in zip(trial, each, strict=True)] for each in _LARGER_BY[len(own)]]
    # A head's window shrinks to fit, and the graph would keep the choice that it made at the traced size.
    fixed_size = fixed_size or any(isinstance(layer, WindowAverage) for layer in merged.modules())
    if not fixed_size and not any(size_refusal(classifier, size) for size in others):
        try:
            traced = [max(pair) for pair in zip(trial, _TRACED_SIZE[len(own)], strict=True)]
            return _checked_graph(classifier, merged, traced, [(1, trial), (3, others[0]), (1, others[1])], True)
        except RuntimeError as error:
            logger.warning("the graph takes only %s images. With a free resolution, %s", "x".join(map(str, own)), error)
    return _checked_graph(classifier, merged, own, [(1, own), (3, own)], False)


def _checked_graph(
    classifier: TrainedClassifier,
    merged: nn.Module,
    traced_size: Sequence[int],
    trials: list[tuple[int, Any]],
    any_resolution: bool,
) -> OnnxGraph:
    import onnx

    description, free_sides = classifier.description, classifier.sides if any_resolution else ()
    graph = _trace(merged, classifier.random_input(2, traced_size), free_sides, is_segmenter(description.model_name))
    facts: dict[str, Any] = {"class_names": description.class_names, "preprocessing": description.preprocessing}
    facts |= {"multi_label": True} if description.multi_label else {}
    onnx.helper.set_model_props(graph, {key: json.dumps(value) for key, value in facts.items()})
    content = graph.SerializeToString()
    inputs = [classifier.random_input(batch, size) for batch, size in trials]
    errors = {}
    for input, got in zip(inputs, _run(content, inputs), strict=True):
        with torch.no_grad():
            errors[tuple(input.shape)] = error = difference(got, classifier.model(input).cpu())
        if error > TOLERANCE:
            raise UnavailableError(f"onnxruntime differs from PyTorch by {error:.1e} on input {list(input.shape)}")
    return OnnxGraph(content, any_resolution, errors)


def _trace(model: nn.Module, example: Tensor, free_sides: Sequence[str], is_dense: bool) -> Any:
    axes = {0: "batch"} | dict(enumerate(free_sides, example.ndim - len(free_sides)))
    try:
        with use_backend("torch"), torch.no_grad(), _quiet_exporter(), _simple_same_padding():
            with _GiveUpOnHardSizes(), _AxisByAxisNorm(), onnx_form.keep_operator():
                program = torch.export.export(model, (example,), dynamic_shapes=(dict.fromkeys(axes, Dim.DYNAMIC),))
            converted: Any = torch.onnx.export(
                program,
                input_names=[INPUT],
                output_names=[OUTPUT],
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
                custom_translation_table={torch.ops.widekernel.dcnv4.default: onnx_form.translate},
            )
    except Exception as error:  # the exporter has many kinds, with pages of advice for its own developers
        cause = error.__cause__ or error
        summary = str(cause).strip().partition("\n")[0][:200]
        raise UnavailableError(f"PyTorch cannot export the model ({type(cause).__name__}: {summary})") from error
    graph = converted.model_proto
    _name_axes(graph, axes, is_dense)
    if foreign := sorted({node.op_type for node in graph.graph.node if node.domain not in ("", "ai.onnx")}):
        raise UnavailableError(f"the graph needs operators that are not standard ONNX: {', '.join(foreign)}")
    for part in (graph.graph, *graph.graph.node):
        part.ClearField("metadata_props")  # stack traces, with the paths of this machine
    return graph


def _name_axes(graph: Any, axes: dict[int, str], is_dense: bool) -> None:
    taken, given = (part[0].type.tensor_type.shape.dim for part in (graph.graph.input, graph.graph.output))
    for axis, name in axes.items():
        taken[axis].dim_param = name
        if axis == 0 or is_dense:
            given[axis].dim_param = name
    graph.graph.ClearField("value_info")  # inner shapes under the exporter's names; runtimes infer their own


def _run(content: bytes, inputs: list[Tensor]) -> list[Tensor]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4  # errors arrive as exceptions
    try:
        session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
        return [torch.from_numpy(session.run([OUTPUT], {INPUT: input.cpu().numpy()})[0]) for input in inputs]
    except Exception as error:  # its errors share no base class
        raise UnavailableError(f"onnxruntime cannot run the graph: {error}") from error


class _GiveUpOnHardSizes(TorchFunctionMode):
    """The exporter keeps each size as a formula of the input's. On windows and long formulas it takes hours."""

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        reshapes = func in (Tensor.reshape, Tensor.view, torch.reshape)
        self._check(args[1:] if reshapes else ())
        result = func(*args, **(kwargs or {}))
        self._check(result.shape if isinstance(result, Tensor) else ())
        return result

    def _check(self, sizes: Sequence[Any]) -> None:
        for formula in (size.node.expr for size in sizes if isinstance(size, torch.SymInt)):
            if len(formula.free_symbols) > 2 or _count_terms(formula) > _MOST_TERMS:
                raise RuntimeError("it cuts the map into windows, or its sizes are too hard to follow")


class _AxisByAxisNorm(TorchFunctionMode):
    """onnxruntime sums a channel in one fp32 run. Over a volume with flat parts, that loses three digits."""

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        return (_volume_norm if func is F.group_norm else func)(*args, **(kwargs or {}))


def _volume_norm(input: Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Tensor:
    if input.dim() != 5 or num_groups != input.shape[1] or weight is None or bias is None:
        return F.group_norm(input, num_groups, weight, bias, eps)

    def mean(x: Tensor) -> Tensor:
        return x.mean(4, keepdim=True).mean(3, keepdim=True).mean(2, keepdim=True)

    centred = input - mean(input)
    return centred * (weight.view(-1, 1, 1, 1) * (mean(centred * centred) + eps).rsqrt()) + bias.view(-1, 1, 1, 1)


@lru_cache(256)
def _count_terms(formula: Any) -> int:
    return 1 + sum(map(_count_terms, formula.args))


@contextmanager
def _simple_same_padding() -> Iterator[None]:
    """timm's formula for the padding of its `tf_` models would triple in length at every strided layer."""

    def same_padding(length: Any, kernel_size: int, stride: int, dilation: int) -> Any:
        # Equal to timm's, but in whole numbers and mostly without `max`, so that `length` cancels out.
        reach = (kernel_size - 1) * dilation + 1
        padding = (length - 1) // stride * stride + reach - length
        return padding if reach >= stride else max(padding, 0)

    original = timm.layers.padding.get_same_padding
    timm.layers.padding.get_same_padding = same_padding  # type: ignore[assignment]
    try:
        yield
    finally:
        timm.layers.padding.get_same_padding = original


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """It warns of its own use of PyTorch and of packages that the graph does not need."""
    previous = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(previous)
