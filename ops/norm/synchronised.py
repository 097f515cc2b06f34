"""BatchNorm over the batches of several processes: they exchange their sums between the two kernels of each pass.

The messages are those of `nn.SyncBatchNorm`, so a rank that runs PyTorch's layer can take part.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, distributed

from .. import backends, binding, layout, modes
from ..binding import Gradients, Operands
from . import batch, plans
from .cuda import Maps


def attempt(operands: Operands, options: batch.Options, group: Any) -> Tensor | None:
    """As `batch.OPERATOR.attempt`, over the processes of `group`."""
    if not modes.is_eager(*operands) or not operands[0].numel():
        return None
    call = _bindings(operands, (options, group))
    return None if call is None else binding.run(call, operands)


class _Call:
    def __init__(self, passes: batch.BatchPasses, options: batch.Options, group: Any) -> None:
        self._passes, self._options, self._group = passes, options, group
        maps: Maps = passes.maps
        problem, gpu, ranks = maps.problem, maps.gpu, distributed.get_world_size(group)
        self._new_records = gpu.allocator((ranks, 2 * problem.channels + 1), torch.float32)
        self._merge = gpu.bind(plans.forward(problem, gpu.properties, maps.statistics.records, with_maps=False))
        self._forward = gpu.bind(plans.forward(problem._replace(source=plans.RANKS), gpu.properties, ranks))
        self._backward = gpu.bind(plans.backward(problem, gpu.properties, records=1))

    def forward(self, operands: Operands, needed: Sequence[bool] | None) -> tuple[Tensor, Operands]:
        maps, leading = self._passes.maps, self._passes.leading(operands)
        own, moments, records, output = maps.new_moments(), maps.new_moments(), self._new_records(), maps.new_output()
        self._merge(*leading, None, None, None, maps.record_statistics(leading[:1], operands[8:]), own, output)
        if distributed.get_backend(self._group) == "gloo":
            distributed.all_gather(list(records), own, self._group)
        else:
            distributed.all_gather_into_tensor(records.view(1, -1), own, self._group)
        self._forward(*leading, *operands[6:], records, moments, output)
        backends.note_run("custom")
        return output, (*batch.OPERATOR.for_backward(operands, self._options), moments)

    def backward(self, grad_output: Tensor, saved: Operands, needed: Sequence[bool]) -> Gradients:
        maps, leading, moments = self._passes.maps, self._passes.leading(saved), saved[-1]
        dense = layout.dense(grad_output, maps.output_format)
        launch, new_records, _ = maps.gradient_sums
        records, of_maps = new_records(), maps.new_map_gradients(leading, needed)
        launch(*leading, moments, dense, records, *of_maps)
        # Parameters get this rank's gradients, which DDP then averages.
        of_vectors = [maps.new_vector() if need else None for need in needed[3:6]]
        maps.parameter_gradients(*leading, moments, dense, records, *of_maps, *of_vectors)
        sums = records.sum(0)
        if needed[0]:
            distributed.all_reduce(sums, group=self._group)
        if needed[0] or of_maps[1] is not None:
            self._backward(*leading, moments, dense, sums, *of_maps, None, None, None)
        if needed[1] and of_maps[1] is None:
            of_maps[1] = grad_output
        return *of_maps, None, *of_vectors, None, None, None

    def traced_backward(self, grad_output: Tensor, saved: Operands, needed: Sequence[bool]) -> Gradients:
        if torch.is_grad_enabled():
            raise NotImplementedError("SyncBatchNorm has no second derivative")
        return self.backward(grad_output.clone(), saved, needed)


def _bind(operands: Operands, options_and_group: tuple[batch.Options, Any]) -> _Call | None:
    local: Any = batch.OPERATOR.bindings(operands, options_and_group[0])
    return local and _Call(local.passes, *options_and_group)


_bindings = binding.Bindings(_bind)
