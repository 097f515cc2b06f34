"""Reading and writing video."""

from .. import pyav  # noqa: F401  # raises a clear error before any of these modules imports `av`
