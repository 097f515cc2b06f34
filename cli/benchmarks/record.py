"""Results as JSON."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ...media.files.publishing import published
from .cells import Cell, best_torch_times, speedup


def write_record(path: Path, header: dict[str, Any], cells: Sequence[Cell]) -> None:
    """Each measurement takes one line, so that records stay small and diff well."""
    fields = [f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in header.items()]
    best = best_torch_times(cells)
    entries = [json.dumps(_tidy(_entry(cell, backend, best))) for cell in cells for backend in cell.measurements]
    fields.append('  "results": [\n' + ",\n".join(f"    {entry}" for entry in entries) + "\n  ]")
    path.parent.mkdir(parents=True, exist_ok=True)
    with published(path, overwrite=True) as partial:
        partial.write_text("{\n" + ",\n".join(fields) + "\n}\n")


def _entry(cell: Cell, backend: str, best: dict[str, float]) -> dict[str, Any]:
    measurement, baseline = cell.measurements[backend], cell.measurements.get("torch")
    entry = {
        "name": cell.name,
        **cell.settings,
        "backend": backend,
        **asdict(measurement),
        "total_milliseconds": measurement.total,
        "speedup_over_torch": speedup(measurement, baseline.total if baseline else None),
        "speedup_over_best_torch": speedup(measurement, best.get(cell.work)),
    }
    return {name: value for name, value in entry.items() if value not in (None, [], {})}


def _tidy(value: Any) -> Any:
    """Drops digits that are noise. JSON has no NaN, so that becomes null."""
    if isinstance(value, dict):
        return {name: _tidy(item) for name, item in value.items()}
    if isinstance(value, float):
        return float(f"{value:.4g}") if math.isfinite(value) else None
    return value
