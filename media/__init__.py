"""Reading and writing images and video."""

from typing import TYPE_CHECKING, Any

from .. import moves

if TYPE_CHECKING:
    from .interpolation.pipeline import interpolate_images, interpolate_video

__all__ = ["interpolate_images", "interpolate_video"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        return moves.attributes_of(__name__)(name)
    from .interpolation import pipeline  # late, so that the other modules do not wait for PyAV and PyTorch

    return getattr(pipeline, name)
