"""The residual network that X3D and CSN share, under the layer names of PyTorchVideo's checkpoints."""

from collections.abc import Container, Iterable, Sequence
from typing import Any

from timm.layers import DropPath, make_divisible, register_notrace_module
from torch import Tensor, nn

from ...errors import InputError
from ...ops import DepthwiseConv3d
from ...ops.norm.fusion import attempt_squeeze_excite, can_enter, norm_act
from ..image.classifier import Blocks, StagedClassifier
from ..layers.merging import Mergeable, fold_norm
from .clips import check_clips, clip_record, pool_clips

Triple = tuple[int, int, int]  # frames, height, width

# Residual branches start weak, as in RepLKNet.
BRANCH_GAIN = 0.1
SQUEEZE_RATIO = 1 / 16
_HEAD = "5"  # its place in `blocks`, which weight records name, however few stages there are


class Foldable(Mergeable):
    """A layer that lists its convolutions, each with the BatchNorm that follows it."""

    pairs: Sequence[tuple[str, str]] = ()

    def is_merged_in(self, keys: Container[str], prefix: str) -> bool:
        return any(f"{prefix}{conv}.bias" in keys for conv, _ in self.pairs)

    def reparameterize(self) -> None:
        for conv, norm in self.pairs:
            self.set_submodule(norm, fold_norm(self.get_submodule(conv), self.get_submodule(norm)))


def pointwise(in_channels: int, out_channels: int, **factory: Any) -> nn.Conv3d:
    return nn.Conv3d(in_channels, out_channels, 1, bias=False, **factory)


class SqueezeExcite(nn.Module):
    def __init__(self, channels: int, **factory: Any) -> None:
        super().__init__()
        hidden = make_divisible(channels * SQUEEZE_RATIO)
        squeeze, excite = nn.Conv3d(channels, hidden, 1, **factory), nn.Conv3d(hidden, channels, 1, **factory)
        self.block: Any = nn.Sequential(squeeze, nn.ReLU(inplace=True), excite, nn.Sigmoid())

    def forward(self, x: Tensor, act: nn.Module | None = None) -> Tensor:
        squeeze, relu, excite, gate = self.block
        is_plain = (
            can_enter(self.block, nn.Sequential, x) and can_enter(relu, nn.ReLU, x) and can_enter(gate, nn.Sigmoid, x)
        )
        if is_plain and (output := attempt_squeeze_excite(x, squeeze, excite, act)) is not None:
            return output
        x = x * self.block(x.mean((2, 3, 4), keepdim=True))
        return x if act is None else act(x)


class Bottleneck(Foldable):
    """1x1x1, depthwise 3x3x3, 1x1x1. A `gate` comes between the middle norm and its activation."""

    def __init__(
        self,
        in_channels: int,
        inner: int,
        out_channels: int,
        stride: Triple,
        activation: nn.Module,
        gate: nn.Module | None = None,
        **factory: Any,
    ) -> None:
        super().__init__()
        self.conv_a = pointwise(in_channels, inner, **factory)
        self.norm_a = nn.BatchNorm3d(inner, **factory)
        self.conv_b = DepthwiseConv3d(inner, inner, 3, stride, 1, bias=False, **factory)
        norm = nn.BatchNorm3d(inner, **factory)
        self.norm_b: Any = norm if gate is None else nn.Sequential(norm, gate)
        self.act_b = activation
        self.conv_c = pointwise(inner, out_channels, **factory)
        self.norm_c = nn.BatchNorm3d(out_channels, **factory)
        nn.init.constant_(self.norm_c.weight, BRANCH_GAIN)
        self.pairs = (("conv_a", "norm_a"), ("conv_b", "norm_b" if gate is None else "norm_b.0"), ("conv_c", "norm_c"))

    def forward(self, x: Tensor) -> Tensor:
        return norm_act(self.norm_c, self.before_last_norm(x))

    def before_last_norm(self, x: Tensor) -> Tensor:
        x = self.conv_b(norm_act(self.norm_a, self.conv_a(x), "relu"))
        if can_enter(self.norm_b, nn.Sequential, x):
            norm, gate = self.norm_b
            x = norm_act(norm, x)
            return self.conv_c(gate(x, self.act_b) if can_enter(gate, SqueezeExcite, x) else self.act_b(gate(x)))
        return self.conv_c(norm_act(self.norm_b, x, self.act_b))


class ResidualBlock(Foldable):
    """The shortcut has a convolution if the shape changes, and a norm too if the width does."""

    def __init__(self, branch: Bottleneck, drop_path: float, **factory: Any) -> None:
        super().__init__()
        old, new = branch.conv_a.in_channels, branch.conv_c.out_channels
        self.stride = branch.conv_b.stride
        self.branch1_conv = pointwise(old, new, **factory) if old != new or max(self.stride) > 1 else nn.Identity()
        self.branch1_norm = nn.BatchNorm3d(new, **factory) if old != new else nn.Identity()
        self.branch2 = branch
        self.drop_path = DropPath(drop_path)
        self.pairs = (("branch1_conv", "branch1_norm"),) if old != new else ()

    def forward(self, x: Tensor) -> Tensor:
        # With the stride in the convolution, cuDNN takes a slow kernel for the input's gradient.
        frames, rows, columns = self.stride
        kept = x[:, :, ::frames, ::rows, ::columns] if max(self.stride) > 1 else x
        shortcut, branch = norm_act(self.branch1_norm, self.branch1_conv(kept)), self.branch2
        norm, y = (branch.norm_c, branch.before_last_norm(x)) if can_enter(branch, Bottleneck, x) else (None, branch(x))
        return norm_act(norm, y, "relu", residual=shortcut, drop_path=self.drop_path)


class Stage(nn.Module):
    def __init__(self, blocks: Iterable[ResidualBlock]) -> None:
        super().__init__()
        self.res_blocks = Blocks(*blocks)

    def forward(self, x: Tensor) -> Tensor:
        return self.res_blocks(x)


@register_notrace_module
class WindowAverage(nn.Module):
    """The mean at every position of a window, which shrinks to fit a smaller map.

    Unlike `avg_pool3d`, it has a deterministic gradient on a GPU and takes half precision on a CPU.
    """

    def __init__(self, window: Sequence[int]) -> None:
        super().__init__()
        if len(window) != 3 or min(window) < 1:
            raise InputError(f"head_window needs a positive number of frames, rows and columns, got {window}")
        self.window = tuple(window)

    def forward(self, x: Tensor) -> Tensor:
        for axis, length in enumerate(self.window, 2):
            x = x.mean(axis, keepdim=True) if x.shape[axis] <= length else x.unfold(axis, length, 1).mean(-1)
        return x

    def extra_repr(self) -> str:
        return f"window={self.window}"


class ClipResNet(StagedClassifier):
    """`blocks` holds the stem, the stages and the head.

    The authors classify each position of the head's window and average the logits. The classifier is linear, so
    averaging first gives the same.
    """

    def __init__(
        self,
        widths: Sequence[int],
        stem: nn.Module,
        stages: Iterable[Stage],
        pool: nn.Module,
        pooled_width: int,
        num_classes: int,
        in_chans: int,
        global_pool: str,
        drop_rate: float,
    ) -> None:
        super().__init__(widths, in_chans, drop_rate)
        self.head_hidden_size = pooled_width
        for index, stage in enumerate(self.feature_info, 1):
            stage["module"] = f"blocks.{index}"
        body = {str(index): layer for index, layer in enumerate([stem, *stages])}
        if _HEAD in body:
            raise InputError(f"widths may list up to four stages, got {widths}")
        self.blocks: Any = nn.ModuleDict(body | {_HEAD: nn.ModuleDict({"pool": pool})})
        self.reset_classifier(num_classes, global_pool)

    @property
    def stages(self) -> list[nn.Module]:  # type: ignore[override]
        return list(self.blocks.values())[1:-1]

    @property
    def head(self) -> nn.Module:  # type: ignore[override]
        return self.blocks[_HEAD]["proj"]

    def _set_head(self, head: nn.Module) -> None:
        self.blocks[_HEAD]["proj"] = head

    def prune_intermediate_layers(
        self, indices: int | list[int] = 1, prune_norm: bool = False, prune_head: bool = True
    ) -> list[int]:
        if prune_head:
            self.blocks[_HEAD]["pool"] = nn.Identity()
        return super().prune_intermediate_layers(indices, prune_norm, prune_head)

    def group_matcher(self, coarse: bool = False) -> dict[str, Any]:
        stage = rf"^blocks\.([1-{len(self.stages)}])\."
        return {"stem": r"^blocks\.0\.", "blocks": stage if coarse else stage + r"res_blocks\.(\d+)"}

    def _run_stage(self, index: int, x: Tensor) -> Tensor:
        return self.stages[index](x if index > 0 else self.blocks["0"](check_clips(x)))

    def _keep_stages(self, count: int) -> None:
        for key in list(self.blocks)[count + 1 : -1]:
            del self.blocks[key]

    def _pool(self, x: Tensor) -> Tensor:
        return pool_clips(self.global_pool, self.blocks[_HEAD]["pool"](x))


def kinetics_record(size: int, test_size: int, file: str | None = None, **fields: Any) -> dict[str, Any]:
    if file:
        url = f"https://dl.fbaipublicfiles.com/pytorchvideo/model_zoo/kinetics/{file}"
        fields |= {
            "url": url,
            "origin_url": "https://github.com/facebookresearch/pytorchvideo",
            "license": "apache-2.0",
        }
    statistics = {"mean": (0.45,) * 3, "std": (0.225,) * 3}
    return clip_record(
        size, test_input_size=(3, test_size, test_size), classifier="blocks.5.proj", **statistics, **fields
    )
