"""PyAV, or an error that a user can act on. Jobs on still images never import this."""

from ..errors import UnavailableError


class PyAVUnavailable(UnavailableError, ImportError):
    """Also an ImportError, for programs that try to import the video modules."""


try:
    import av
except ImportError as error:
    cause = " ".join(str(error).split())
    raise PyAVUnavailable(f"video needs PyAV, which cannot be imported ({cause}); run `pip install av`") from error

__all__ = ["av"]
