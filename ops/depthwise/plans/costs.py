"""The constants of the time estimate, fitted by least squares to timings of many tilings on an H200."""

from typing import NamedTuple


class Costs(NamedTuple):
    """In cycles. Instructions take those of one of a multiprocessor's four schedulers."""

    launch: float
    sum_splits: float
    block: float
    turn: float
    warp_turn: float
    load_latency: float
    hidden_latency: float  # what lookahead leaves of it
    mma: float
    matrix_load: float
    item: float
    task_row: float
    tap: float  # building the table, or writing the totals
    place: float
    access: float
    pixel_pair: float
    lone_warp: float  # how much slower a warp is than its scheduler
    lone_task: float
    lone_staging: float
    byte: float
    lone_byte: float
    read_request: float
    write_request: float
    moved: float  # what movers leave of the requests


FORWARD = Costs(
    launch=8850,
    sum_splits=0,
    block=147,
    turn=74,
    warp_turn=35.3,
    load_latency=974,
    hidden_latency=0.44,
    mma=5.24,
    matrix_load=5.21,
    item=98.6,
    task_row=108,
    tap=29.4,
    place=54.9,
    access=6.37,
    pixel_pair=1.68,
    lone_warp=1.02,
    lone_task=517,
    lone_staging=1.82,
    byte=0.00492,
    lone_byte=0.0372,
    read_request=0.855,
    write_request=1.91,
    moved=0.905,
)
WEIGHT_GRADIENT = Costs(
    launch=4290,
    sum_splits=6960,
    block=2990,
    turn=189,
    warp_turn=76.4,
    load_latency=666,
    hidden_latency=0.233,
    mma=4.74,
    matrix_load=5.98,
    item=4.08,
    task_row=47.2,
    tap=119,
    place=39.8,
    access=9.93,
    pixel_pair=9.48,
    lone_warp=1.06,
    lone_task=303,
    lone_staging=2.81,
    byte=0.0132,
    lone_byte=0.0339,
    read_request=0.941,
    write_request=0,
    moved=1,
)
