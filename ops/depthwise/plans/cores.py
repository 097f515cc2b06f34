"""Sorts maps into a few classes by width, and fits each class's register tile to the kernel."""

from ...runtime.plan import ceil_div
from ..geometry import Geometry
from .banded import Core

_WHOLE_ROW_TILES = (1, 2, 3, 4, 6, 7, 8)
_HALO_TILES = (5, 6)
_REGISTERS_BY_THREADS = {768: 80, 640: 96, 512: 128, 384: 168, 256: 255}


def forward_core(geometry: Geometry) -> Core | None:
    """None if the kernel is too wide for the registers."""
    core = _columns(geometry)
    for rows in (8, 4, 2) if core.tiles == 1 else (4, 2):
        # Sums, the window, two bands, and addresses.
        registers = rows * (4 * core.tiles + 2 * core.in_tiles) + 4 * core.band_tiles + 6 * min(rows, 4) + 12
        if registers <= (168 if rows > 2 else 255):
            return core._replace(rows=rows, max_threads=_max_threads(registers))
    return None


def weight_gradient_core(geometry: Geometry) -> Core | None:
    """Takes as many shifts at once as fit the registers. None if not even one does."""
    core, count = _columns(geometry), geometry.kernel[1] + 1
    rows = 2 if core.halo else 8 if core.tiles == 1 else 4
    for most in range(min(count, 4 if core.tiles == 2 else 8), 0, -1):
        shifts = ceil_div(count, ceil_div(count, most))
        sums = 4 * core.band_tiles * shifts
        # Sums, the rows of dy and one of x, and addresses.
        registers = sums + 2 * rows * core.tiles + 2 * core.in_tiles + 44
        if registers <= 255 and (sums <= 84 or shifts <= 2):
            return core._replace(rows=rows, shifts=shifts, max_threads=_max_threads(registers))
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
    return next(threads for threads, most in _REGISTERS_BY_THREADS.items() if registers <= most)
