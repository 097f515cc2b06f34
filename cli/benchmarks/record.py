"""Results as JSON."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from .cells import Cell


def write_record(path: Path, header: dict[str, Any], cells: Sequence[Cell]) -> None:
    """Each measurement takes one line, so that records stay small and diff well."""
    fields = [f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in header.items()]
    entries = [json.dumps(_tidy(_entry(cell, backend))) for cell in cells for backend in cell.measurements]
    fields.append('  "results": [\n' + ",\n".join(f"    {entry}" for entry in entries) + "\n  ]")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("{\n" + ",\n".join(fields) + "\n}\n")


def _entry(cell: Cell, backend: str) -> dict[str, Any]:
    measurement, target = cell.measurements[backend], cell.targets.get(backend)
    entry = {
        "name": cell.name,
        **cell.settings,
        "backend": backend,
        **asdict(measurement),
        "total_milliseconds": measurement.total,
        "speedup_over_torch": cell.speedup(backend),
        "target": target and {name: value for name, value in target._asdict().items() if value},
        "met": cell.met(backend),
    }
    return {name: value for name, value in entry.items() if value not in (None, [], {})}


def _tidy(value: Any) -> Any:
    """Drops digits that are noise. JSON has no NaN, so that becomes null."""
    if isinstance(value, dict):
        return {name: _tidy(item) for name, item in value.items()}
    if isinstance(value, float):
        return float(f"{value:.4g}") if math.isfinite(value) else None
    return value
