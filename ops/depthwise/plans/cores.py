"""Sorts maps into a few classes by width, and fits each class's register tile to the kernel."""

from ...runtime.plan import ceil_div
from ..geometry import Geometry
from .banded import Core

_WHOLE_ROW_TILES = (1, 2, 3, 4, 6, 7, 8)
_HALO_TILES = (5, 6)
_SPARE_REGISTERS = 44  # addresses and counters


def forward_core(geometry: Geometry) -> Core | None:
    """None if the kernel is too wide for the registers."""
    core = _columns(geometry)
    for rows in (4, 2, 1):
        registers = rows * (4 * core.tiles + 2 * core.in_tiles) + 2 * core.band_tiles + _SPARE_REGISTERS
        if registers <= (168 if rows > 1 else 255):
            return core._replace(rows=rows, max_threads=_max_threads(registers))
    return None


def weight_gradient_core(geometry: Geometry) -> Core | None:
    core, height, rows = _columns(geometry), geometry.kernel[1], 4
    diagonals = min(core.band_tiles + 1, core.in_tiles + 2 * ((core.tiles - 1) // 2))
    for most in range(min(height, 7), 0, -1):
        tap_rows = ceil_div(height, ceil_div(height, most))
        operands = 4 * ceil_div(core.tiles, 2) * min(rows, tap_rows) + 2 * core.in_tiles
        registers = 4 * diagonals * tap_rows + operands + _SPARE_REGISTERS
        if registers <= 232 and (4 * diagonals * tap_rows <= 96 or tap_rows == 1):
            return core._replace(rows=rows, tap_rows=tap_rows, max_threads=_max_threads(registers))
    return None


def _columns(geometry: Geometry) -> Core:
    width, padding = geometry.kernel[2], geometry.padding[2]
    left, right = max(0, ceil_div(padding, 8)), max(0, ceil_div(width - 1 - padding, 8))
    needed = ceil_div(max(geometry.size[2], geometry.out_size[2]), 8)
    for tiles in _WHOLE_ROW_TILES:
        if needed <= tiles:
            return Core(tiles, min(left, tiles - 1), min(right, tiles - 1), halo=False, rows=0, max_threads=0)
    needed = ceil_div(geometry.out_size[2], 8)
    tiles = min(_HALO_TILES, key=lambda tiles: ceil_div(needed, tiles) * (tiles + 1))
    return Core(tiles, left, right, halo=True, rows=0, max_threads=0)


def _max_threads(registers: int) -> int:
    """The launch bound that lets the compiler use so many registers."""
    return next(threads for threads, most in ((768, 80), (640, 96), (512, 128), (384, 168), (256, 255)) if registers <= most)
