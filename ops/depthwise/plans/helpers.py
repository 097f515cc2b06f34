"""Launches of the small kernels that run before or after a convolution's own."""

from math import gcd, prod

import torch

from .... import moves
from ...runtime.plan import Launch, ceil_div, divisors
from .variants import variant


def sum_splits(totals: int, splits: int, dtype: torch.dtype) -> Launch:
    threads = 32 * min(32, ceil_div(splits, 4))
    return Launch(variant("sum_splits", dtype), (ceil_div(totals, 32), 1, 1), threads, 8 * threads, (totals, splits))


def transpose(matrices: int, rows: int, columns: int, dtype: torch.dtype) -> Launch:
    tiles, widest = (ceil_div(rows, 64), ceil_div(columns, 64)), 16 // dtype.itemsize
    sizes = (rows, columns, *divisors(*tiles), gcd(columns, widest), gcd(rows, widest))
    shared_bytes = 64 * (64 * dtype.itemsize + max(4, dtype.itemsize))
    return Launch(variant("transpose", dtype), (matrices * prod(tiles), 1, 1), 128, shared_bytes, sizes)


__getattr__ = moves.attributes_of(__name__)
