"""DCNv4 in standard ONNX operators, in float32.

The PyTorch definition exports too, but it is over a hundred steps on sizes that the exporter must follow as formulas,
which takes seconds for each layer. Here the exporter sees one operator, and `translate` replaces it.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from .geometry import point_count


class _Export(threading.local):
    keeps_operator = False


export = _Export()


@contextmanager
def keep_operator() -> Iterator[None]:
    """Makes `torch.export` keep the registered operator under every backend."""
    previous, export.keeps_operator = export.keeps_operator, True
    try:
        yield
    finally:
        export.keeps_operator = previous


def translate(
    value: Any,
    offset_mask: Any,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    offset_scale: float,
    remove_center: bool,
    backend: str,
) -> Any:
    """For `torch.onnx.export`'s `custom_translation_table`. In a new shape, 0 keeps an axis as it is."""
    from onnxscript import FLOAT, opset18

    op: Any = opset18

    def ints(*numbers: int) -> Any:
        return op.Constant(value_ints=numbers)

    def floats(*numbers: float) -> Any:
        return op.Constant(value_floats=[float(number) for number in numbers])

    def as_planes(tensor: Any, count: int) -> Any:
        """From (N, H, W, groups * count) to (N * groups, count, H, W)."""
        return op.Reshape(op.Transpose(tensor, perm=[0, 3, 1, 2]), ints(-1, count, 0, 0))

    (rows, columns), channels = kernel_size, value.shape[3]
    points = point_count((rows, columns), remove_center)
    center_y, center_x = dilation[0] * (rows - 1) // 2, dilation[1] * (columns - 1) // 2
    taps = [(i, j) for i in range(columns) for j in range(rows)]
    if remove_center:
        taps.remove((columns // 2, rows // 2))
    grid = floats(*(step for i, j in taps for step in (i * dilation[1] - center_x, j * dilation[0] - center_y)))

    by_group = as_planes(op.Slice(offset_mask, ints(0), ints(3 * points * groups), ints(3)), 3 * points)
    offsets = op.Reshape(op.Slice(by_group, ints(0), ints(2 * points), ints(1)), ints(0, points, 2, -1))
    weights = op.Reshape(op.Slice(by_group, ints(2 * points), ints(3 * points), ints(1)), ints(0, 1, points, -1))
    shifts = op.Add(op.Transpose(offsets, perm=[0, 1, 3, 2]), op.Reshape(grid, ints(points, 1, 2)))

    # GridSample measures from the map's edge, which is half a pixel before the first centre.
    out_size, zero, one = op.Shape(offset_mask, start=1, end=3), op.Constant(value_int=0), op.Constant(value_int=1)
    vs, us = (op.Cast(op.Range(zero, op.Gather(out_size, axis), one), to=FLOAT.dtype) for axis in (zero, one))
    down = op.Mul(op.Reshape(vs, ints(-1, 1, 1)), floats(0, stride[0]))
    across = op.Mul(op.Reshape(us, ints(-1, 1)), floats(stride[1], 0))
    first = floats(center_x - padding[1] + 0.5, center_y - padding[0] + 0.5)
    anchors = op.Add(op.Reshape(op.Add(down, across), ints(-1, 2)), first)
    places = op.Add(op.Mul(shifts, floats(offset_scale)), anchors)  # (N * groups, points, pixels, 2)
    half_size = op.Mul(op.Cast(op.Gather(op.Shape(value), ints(2, 1)), to=FLOAT.dtype), floats(0.5))
    # Beyond 3 a point is outside any map, and far beyond it a runtime's integers overflow.
    bounds = op.Constant(value_float=-3.0), op.Constant(value_float=3.0)
    places = op.Clip(op.Sub(op.Div(places, half_size), floats(1)), *bounds)

    samples = op.GridSample(as_planes(value, channels // groups), places, align_corners=0, padding_mode="zeros")
    sums = op.ReduceSum(op.Mul(samples, weights), ints(2), keepdims=0)
    return op.Transpose(op.Reshape(sums, op.Concat(ints(-1, channels), out_size, axis=0)), perm=[0, 2, 3, 1])
