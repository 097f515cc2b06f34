"""Reading and writing images and video."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .interpolation import interpolate_images, interpolate_video

__all__ = ["interpolate_images", "interpolate_video"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import interpolation  # late, so that the other modules do not wait for PyAV and PyTorch

    return getattr(interpolation, name)
