"""benchmarks/plot.py, on records of invented times."""

import json
import math
import runpy
from pathlib import Path

import pytest
from widekernel.cli.benchmarks import rows
from widekernel.cli.benchmarks.cells import Cell, Measurement
from widekernel.cli.benchmarks.record import write_record

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture(scope="module")
def plot():
    return runpy.run_path(str(BENCHMARKS / "plot.py"))


def test_a_failed_measurement_is_named_and_not_drawn(plot, tmp_path):
    def cell(row):
        settings = {"shape": row.shape, "kernel": row.kernel, "stride": row.stride, "dtype": "bf16", "layout": "any"}
        wrong = Measurement(milliseconds={"forward": 9.0}, failure="disagrees" if row.kernel == (7, 7) else None)
        return Cell(row.name, settings, {"custom": Measurement(milliseconds={"forward": 1.0}), "cudnn": wrong})

    write_record(tmp_path / "record.json", {"device": "Some GPU"}, list(map(cell, rows.select_rows(["kernel-sizes"]))))
    figure = plot["draw"](json.loads((tmp_path / "record.json").read_text()))
    (axes,) = figure.axes
    assert [[size for size, time in line.get_xydata() if math.isnan(time)] for line in axes.lines] == [[], [7]]
    assert figure.get_supxlabel().endswith("cuDNN at 7") and axes.get_title("left").startswith("Some GPU")


def test_the_published_record_is_drawn(plot, tmp_path):
    plot["main"]([str(BENCHMARKS / "results/kernel-sizes.json"), "-o", str(tmp_path / "plot.png")])
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ("results/operators-fp32.json", "more than one shape"),
        ("results/sepconv.json", "square"),
        ("plot.py", "not a record"),
    ],
)
def test_other_records_are_refused(plot, tmp_path, capsys, record, message):
    with pytest.raises(SystemExit):
        plot["main"]([str(BENCHMARKS / record), "-o", str(tmp_path / "plot.png")])
    assert message in capsys.readouterr().err
