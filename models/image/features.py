"""What `features_only=True` makes of our classifiers, under each of timm's values of `feature_cls`."""

from typing import Any

from timm.models import FeatureDictNet, FeatureHookNet, FeatureListNet
from timm.models._features import FeatureGetterNet, feature_take_indices
from timm.models._features_fx import FeatureGraphNet
from torch import Tensor, nn

from ...errors import InputError


class FeatureList(FeatureGetterNet):
    """The chosen stages' outputs, from a classifier that has lost the layers after them."""

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        self.model.set_grad_checkpointing(enable)  # type: ignore[operator]


class FeatureDict(FeatureList):
    """The same under timm's keys: each stage's index, as a string."""

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        return dict(zip(map(str, self.feature_info.out_indices), super().forward(x), strict=True))


class HookedFeatures(FeatureHookNet):
    """timm's own would checkpoint nothing."""

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        self.body.set_grad_checkpointing(enable)  # type: ignore[operator, union-attr]


# timm's list and dict classes run a model's children in turn, and ours keep their stages in lists.
_EXTRACTORS: dict[Any, Any] = {
    **dict.fromkeys(("getter", FeatureGetterNet, "list", FeatureListNet), FeatureList),
    **dict.fromkeys(("dict", FeatureDictNet), FeatureDict),
    **dict.fromkeys(("hook", "hooks", FeatureHookNet), HookedFeatures),
    "fx": FeatureGraphNet,
}


def extract_features(model: Any, out_indices: Any = None, feature_cls: Any = "getter") -> nn.Module:
    """Wrap `model`, which this uses up. The maps come in the order of the stages, and `feature_info` says so."""
    kind = feature_cls.lower() if isinstance(feature_cls, str) else feature_cls
    if isinstance(kind, str) and kind not in _EXTRACTORS:
        raise InputError(f"feature_cls must be 'getter', 'list', 'dict', 'hook' or 'fx', got {feature_cls!r}")
    count = len(model.feature_info)
    try:
        taken, _ = feature_take_indices(count, out_indices)
    except (AssertionError, ValueError):
        raise InputError(f"out_indices must choose among the model's {count} stages, got {out_indices}") from None
    return _EXTRACTORS.get(kind, kind)(model, out_indices=sorted(set(taken)))
