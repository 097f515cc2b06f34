"""Which implementation runs an operator, and a record of those that did."""

from collections.abc import Iterator
from contextlib import contextmanager

BACKENDS = ("auto", "custom", "cudnn", "torch")

_chosen = "auto"
_records: list[set[str]] = []


def resolve(backend: str | None) -> str:
    if backend is None:
        return _chosen
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(BACKENDS)}, got {backend!r}")
    return backend


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Sets the backend of every call that names none."""
    global _chosen
    previous, _chosen = _chosen, resolve(name)
    try:
        yield
    finally:
        _chosen = previous


@contextmanager
def record_backends() -> Iterator[set[str]]:
    """Yields a set that collects the backends that really run, on any thread."""
    record: set[str] = set()
    _records.append(record)
    try:
        yield record
    finally:
        _records[:] = [other for other in _records if other is not record]


def note_run(backend: str) -> None:
    for record in _records:
        record.add(backend)
