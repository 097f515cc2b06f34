"""BatchNorm for the early layers of a video model, which have few channels of millions of values each.

PyTorch's GPU kernels sum each channel in one thread block, which then leaves most of the GPU idle. Here every clip
has blocks of its own, and their sums are joined as `SyncBatchNorm` joins those of several GPUs, by the same kernels.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

# Below this, the further launches cost the host more than the GPU gains.
FEWEST_VALUES_PER_CHANNEL = 500_000


class ClipBatchNorm(nn.BatchNorm3d):
    """The same function and state as `nn.BatchNorm3d`."""

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and x.is_cuda and self._gains_from_splitting(x)):
            return super().forward(x)
        assert self.num_batches_tracked is not None
        self.num_batches_tracked.add_(1)
        return _NormaliseByClip.apply(x, self.weight, self.bias, self)

    def _gains_from_splitting(self, x: Tensor) -> bool:
        return (
            not torch.compiler.is_compiling()
            and self.num_features * FEWEST_VALUES_PER_CHANNEL <= x.numel() < 2**31
            and x.ndim == 5
            and x.shape[1] == self.num_features
            and x.is_contiguous()
            and self.affine
            and self.track_running_stats
            and self.momentum is not None
            and self.weight.dtype == torch.float32
            and x.dtype in (torch.float32, torch.bfloat16)  # these kernels' sums overflow in fp16, unlike cuDNN's
        )


class _NormaliseByClip(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor, layer: Any) -> Tensor:
        clips, channels = x.shape[:2]
        rows = x.view(1, clips * channels, -1)
        means, invstds = (values.view(clips, channels) for values in torch.batch_norm_stats(rows, layer.eps))
        counts = means.new_full((clips,), rows.shape[2])
        mean, invstd = torch.batch_norm_gather_stats_with_counts(
            x, means, invstds, layer.running_mean, layer.running_var, layer.momentum, layer.eps, counts
        )
        context.save_for_backward(x, weight, mean, invstd)
        return torch.batch_norm_elemt(x, weight, bias, mean, invstd, layer.eps)

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        x, weight, mean, invstd = context.saved_tensors
        clips, channels = x.shape[:2]
        gradient = gradient.contiguous()
        rows = [values.view(1, clips * channels, -1) for values in (gradient, x)]
        sums = torch.batch_norm_backward_reduce(
            rows[0], rows[1], mean.repeat(clips), invstd.repeat(clips), weight.repeat(clips), True, False, False
        )
        total, centred_total = (values.view(clips, channels).sum(0) for values in sums[:2])
        count = x.new_full((1,), x.numel() // channels, dtype=torch.int32)
        grad_input = torch.batch_norm_backward_elemt(gradient, x, mean, invstd, weight, total, centred_total, count)
        return grad_input, centred_total * invstd, total, None
