"""Draws time against kernel size from a record of `widekernel bench`. Needs `pip install matplotlib`.

widekernel bench kernel-sizes --output benchmarks/results/kernel-sizes.json
python benchmarks/plot.py benchmarks/results/kernel-sizes.json -o docs/kernel-sizes.png
"""

import argparse
import json
import math
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

Times = dict[int, float]  # milliseconds by kernel size, NaN where the measurement failed

# Each backend's label and colour. The colours stay apart under colour blindness.
LINES = {
    "custom": ("widekernel", "#0072b2"),
    "cudnn": ("cuDNN", "#d55e00"),
    "torch": ("PyTorch", "#555555"),
}
LABEL_GAP = 0.065  # of the axes' height


def read_times(results: list[dict[str, Any]]) -> dict[str, Times]:
    if not results or not all(len(set(entry.get("kernel", ()))) == 1 and "stride" in entry for entry in results):
        raise ValueError("it must hold depthwise convolutions with square kernels, and nothing else")
    for key in ("shape", "stride", "dtype", "layout"):
        if len({str(entry[key]) for entry in results}) > 1:
            raise ValueError(f"its rows must differ in the kernel alone, but they have more than one {key}")
    times: dict[str, Times] = {}
    for entry in sorted(results, key=lambda entry: entry["kernel"]):
        if entry["backend"] in LINES:
            # A wrong result has a time too.
            time = math.nan if "failure" in entry else entry["total_milliseconds"]
            times.setdefault(entry["backend"], {})[entry["kernel"][0]] = time
    if len({size for line in times.values() for size in _valid(line)}) < 2:
        raise ValueError(f"it needs valid times of {', '.join(LINES)} at two kernel sizes or more")
    return times


def draw(record: dict[str, Any]) -> Figure:
    times, row = read_times(record["results"]), record["results"][0]
    # Its own white ground keeps it readable on a dark page.
    figure = Figure(
        figsize=(7.2, 3.8), dpi=160, facecolor="white", layout=ConstrainedLayoutEngine(h_pad=0.08, w_pad=0.12)
    )
    axes = figure.subplots()
    for backend, line in times.items():
        axes.plot(list(line), list(line.values()), "o-", color=LINES[backend][1], linewidth=2, markersize=4)
    axes.set_yscale("log")
    axes.set_xticks(sorted({size for line in times.values() for size in line}))
    axes.set(xlabel="Kernel size", ylabel="Milliseconds (log scale)")
    axes.margins(x=0.02, y=0.08)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.tick_params(which="both", length=0)
    axes.grid(axis="y", color="#e4e4e4")
    axes.spines[["left", "top", "right"]].set_visible(False)
    _label_lines(axes, times)

    shape = "\N{MULTIPLICATION SIGN}".join(map(str, row["shape"]))
    figure.suptitle("Depthwise convolution, forward and both gradients", x=0.017, ha="left", weight="bold")
    axes.set_title(f"{record['device']}, input {shape}, {row['dtype']}, {row['layout']}", loc="left", size=10)
    failed = [
        f"{LINES[backend][0]} at {', '.join(map(str, sizes))}"
        for backend, line in times.items()
        if (sizes := [size for size, time in line.items() if math.isnan(time)])
    ]
    if failed:
        figure.supxlabel(f"Failed, so not drawn: {'; '.join(failed)}", x=0.017, ha="left", size=9)
    return figure


def _valid(line: Times) -> Times:
    return {size: time for size, time in line.items() if not math.isnan(time)}


def _label_lines(axes: Axes, times: dict[str, Times]) -> None:
    """In the right margin, level with each line's last point, and moved up where two would overlap."""
    low, high = axes.get_ylim()
    ends = [(*max(valid.items()), backend) for backend, line in times.items() if (valid := _valid(line))]
    largest, height = max(ends)[0], -math.inf
    for size, time, backend in sorted(ends, key=lambda end: end[1]):
        name, colour = LINES[backend]
        height = max(math.log(time / low, high / low), height + LABEL_GAP)
        text = f"{name}, {float(f'{time:.3g}'):g} ms" + f" at {size}" * (size < largest)
        axes.text(1.01, height, text, transform=axes.transAxes, color=colour, va="center", weight="bold")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("record", type=Path, help="from `widekernel bench kernel-sizes --output`")
    parser.add_argument("-o", "--output", type=Path, required=True, help="a .png, .svg or .pdf file")
    options = parser.parse_args(arguments)
    try:
        draw(json.loads(options.record.read_bytes())).savefig(options.output)
    except (KeyError, TypeError, AttributeError, json.JSONDecodeError) as error:
        parser.error(f"{options.record} is not a record of `widekernel bench`: {error!r}")
    except (OSError, ValueError) as error:
        parser.error(f"cannot draw {options.record}: {error}")


if __name__ == "__main__":
    main()
