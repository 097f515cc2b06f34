"""Gives any timm model its inference form, and gives a fresh model the form that such weights need."""

import copy
import logging
from collections import Counter, OrderedDict
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from timm.layers import BatchNormAct2d, SyncBatchNormAct
from timm.utils import reparameterize_model
from torch import Tensor, nn
from torchvision.ops import FrozenBatchNorm2d

from ...errors import DivergenceError, InputError
from ...ops import accelerate, torch_internals
from ...ops.subclassing import original_class
from ..layers.merging import fold_statistics, is_plain_convolution, match_merged_form

logger = logging.getLogger(__name__)

# Relative L2 error between two forms of one model in fp32. Rounding gives about 1e-6, a wrong eps 1e-3.
TOLERANCE = 1e-4

_TIMM_MERGING = ("fuse", "reparameterize", "switch_to_deploy")
# Exact types: a subclass may do anything.
_NORMS = (
    *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm),
    *(BatchNormAct2d, SyncBatchNormAct, FrozenBatchNorm2d),
)


def tensors_in(output: Any) -> list[Tensor]:
    """Those in lists, tuples and dicts, at any depth."""
    return [leaf for leaf in torch_internals.pytree.tree_leaves(output) if isinstance(leaf, Tensor)]


def difference(got: Any, want: Any) -> float:
    """The largest relative L2 error among the tensors of two outputs. It is infinite for another shape or NaN."""
    got, want = tensors_in(got), tensors_in(want)
    if [each.shape for each in got] != [each.shape for each in want]:
        return torch.inf
    return max(map(_relative_error, got, want), default=0.0)


def _relative_error(got: Tensor, want: Tensor) -> float:
    got, want = got.detach().cpu().double(), want.detach().cpu().double()  # Apple's GPUs have no float64
    error = (got - want).norm() / want.norm().clamp_min(1e-30)
    return error.nan_to_num(torch.inf, torch.inf).item()


def merge_for_inference(model: nn.Module, example: Tensor) -> nn.Module:
    """A copy in eval mode, with branches merged and every BatchNorm that alone reads a convolution folded into it.

    Each step is checked on the input `example`. One that would change the outputs is left out, with a warning.
    The model may return a tensor, or lists, tuples and dicts of them.
    """
    merged = copy.deepcopy(model).eval()
    with torch.no_grad():
        want = merged(example)
    _check_outputs(want)
    steps = {"merge branches": _merge_branches, "fold BatchNorm": lambda model: _fold_norms(model, example)}
    for purpose, step in steps.items():
        attempt = copy.deepcopy(merged).eval()  # a copy of an FX feature extractor is back in train mode
        try:
            step(attempt)
            with torch.no_grad():
                error = difference(attempt(example), want)
        except (RuntimeError, AssertionError, AttributeError, ValueError) as failure:  # grown or pruned kernels
            logger.warning("cannot %s in this model, so that step is left out: %s", purpose, failure)
            continue
        if error <= TOLERANCE:
            merged = attempt
        else:
            logger.warning("to %s would change this model's outputs by %.1e, so that step is left out", purpose, error)
    return merged


def _check_outputs(output: Any) -> None:
    if not (tensors := tensors_in(output)):
        raise InputError(
            f"the model must return tensors, or lists, tuples and dicts of them; got {type(output).__name__}"
        )
    if not all(each.isfinite().all() for each in tensors):
        raise DivergenceError("the model's outputs hold NaN or Inf: its weights are damaged, or training diverged")
    if not any(each.numel() for each in tensors):
        logger.warning("the model finds nothing in the example, so merging goes unchecked; give it a real image")


def count_norms(model: nn.Module) -> int:
    return sum(isinstance(layer, nn.modules.batchnorm._BatchNorm) for layer in model.modules())


def match_form(model: nn.Module, state_dict: dict[str, Tensor], own_file: bool) -> None:
    """Merge and fold what `state_dict` holds merged and folded. `own_file`: it is known to be of this architecture."""
    match_merged_form(state_dict, model)
    if not (mismatched := model.state_dict().keys() ^ state_dict.keys()) or all(map(is_counter, mismatched)):
        return
    if any(hasattr(layer, method) for layer in model.modules() for method in _TIMM_MERGING):
        attempt = copy.deepcopy(model)
        _merge_branches(attempt)
        if _count_unknown(state_dict, attempt) < _count_unknown(state_dict, model):
            training = model.training
            _merge_branches(model)
            model.train(training)
    _match_folded_norms(model, state_dict, own_file)


def is_counter(key: str) -> bool:
    return key.endswith(".num_batches_tracked")


def _merge_branches(model: nn.Module) -> None:
    accelerate(reparameterize_model(model.eval(), inplace=True)).eval()


def _count_unknown(state_dict: Mapping[str, Tensor], model: nn.Module) -> int:
    """How far the file is from the model, leaving aside BatchNorm and biases, which folding may still explain."""
    own = model.state_dict()
    norms = {name for name, layer in model.named_modules() if original_class(layer) in _NORMS}
    missing = [key for key in own if key not in state_dict and key.rpartition(".")[0] not in norms]
    return len(missing) + sum(key not in own for key in state_dict)


def _match_folded_norms(model: nn.Module, state_dict: Mapping[str, Tensor], own_file: bool) -> None:
    layers: dict[str, Any] = dict(model.named_modules())
    present = {key.rpartition(".")[0] for key in state_dict}
    gone = [name for name, layer in layers.items() if _is_foldable(layer) and name not in present]
    gained_bias = [
        layer
        for name, layer in layers.items()
        if is_plain_convolution(layer) and layer.bias is None and f"{name}.bias" in state_dict
    ]
    # A convolution that had a bias all along shows no trace of folding, and a norm may be missing by accident.
    if len(gone) == len(gained_bias) or (own_file and len(gone) > len(gained_bias)):
        for layer in gained_bias:
            layer.bias = nn.Parameter(layer.weight.new_zeros(layer.out_channels))
        for name in gone:
            _remove_norm(model, name)


def _is_foldable(layer: Any) -> bool:
    return original_class(layer) in _NORMS and layer.running_mean is not None


def _remove_norm(model: nn.Module, name: str) -> None:
    norm = model.get_submodule(name)
    # timm's norms end with dropout and an activation, which stay under their names.
    rest = nn.Sequential(OrderedDict(norm.named_children())) if list(norm.children()) else nn.Identity()
    model.set_submodule(name, rest.train(norm.training))


def _fold_norms(model: nn.Module, example: Tensor) -> None:
    if not any(map(_is_foldable, model.modules())):
        return  # the search keeps every activation, which for a volume takes many GB
    for convolution, name in _foldable_pairs(model, example):
        fold_statistics(convolution, model.get_submodule(name))
        _remove_norm(model, name)


def _foldable_pairs(model: nn.Module, example: Tensor) -> list[tuple[nn.Module, str]]:
    """Convolutions with the name of the norm that is their only reader. Autograd's graph shows who reads what."""
    calls: Counter[nn.Module] = Counter()
    made_by: dict[Any, nn.Module] = {}
    read_by: dict[nn.Module, Any] = {}

    def note_convolution(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        calls[layer] += 1
        made_by[output.grad_fn] = layer

    def note_norm(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        calls[layer] += 1
        read_by[layer] = inputs[0].grad_fn

    with ExitStack() as hooks, torch.enable_grad():
        for layer in model.modules():
            if is_plain_convolution(layer):
                hooks.enter_context(layer.register_forward_hook(note_convolution))
            elif _is_foldable(layer):
                hooks.enter_context(layer.register_forward_pre_hook(note_norm))
        # A detector takes a list of images.
        sample = torch_internals.pytree.tree_map(lambda each: each.detach().requires_grad_(), example[:1])
        readers = _count_readers(tensors_in(model(sample)))
    for layer in model.modules():
        if isinstance(cache := getattr(layer, "attention_bias_cache", None), dict):
            cache.clear()  # timm's attention keeps tensors of that graph, which cannot be copied

    names = {layer: name for name, layer in model.named_modules()}
    return [
        (made_by[node], names[norm])
        for norm, node in read_by.items()
        if node in made_by and readers[node] == calls[norm] == calls[made_by[node]] == 1
    ]


def _count_readers(outputs: list[Tensor]) -> Counter[Any]:
    readers: Counter[Any] = Counter(output.grad_fn for output in outputs if output.grad_fn)
    waiting: list[Any] = list(readers)
    while waiting:
        for node, _ in waiting.pop().next_functions:
            if node is not None:
                readers[node] += 1
                if readers[node] == 1:
                    waiting.append(node)
    return readers
