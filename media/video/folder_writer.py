"""Writes a stream of frames to a folder of numbered PNG files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..files.publishing import published_folder
from ..image.stills import write_still
from .clip import Colour, Picture, Timing, upright
from .planes import StoredFrame


class FolderWriter:
    """Takes frames inside `opened()`. Images have no rotation tag, so they are turned as a player would turn them."""

    def __init__(self, path: Path, picture: Picture, timing: Timing, profile: bytes | None = None) -> None:
        self.path = path
        self.colour = Colour(depth=16 if picture.colour.depth > 8 else 8)
        self.frames = 0
        self._matrix, self._profile = picture.display_matrix, profile
        self._digits = max(6, len(str(timing.frames)))

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Leaving without an error publishes the folder."""
        with published_folder(self.path) as self._partial:
            yield

    def write_stored(self, frame: StoredFrame) -> None:
        self.frames += 1
        file = self._partial / f"{self.frames:0{self._digits}}.png"
        try:
            write_still(file, file.suffix, upright(frame.planes.arrays[0], self._matrix), self._profile)
        except OSError as error:
            raise OSError(f"cannot write {self.path / file.name}: {error.strerror or error}") from error
