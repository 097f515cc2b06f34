"""Reads a folder of images as a clip."""

from collections.abc import Generator, Sequence
from fractions import Fraction
from os import PathLike
from pathlib import Path

from ...errors import InputError
from ..files.listing import numeric_order
from ..image.stills import inspect_stills, list_stills, read_still
from ..limits import frame_rate
from ..notices import Notices
from .clip import Colour, Frame, Picture, Timing
from .colour import planes_to_rgb
from .planes import StoredFrame


class FolderReader:
    """Iterates over a folder's images in numeric order, or over a list of images, `fps` to the second.

    Their sizes are checked at once.
    """

    def __init__(
        self,
        path: str | PathLike[str] | Sequence[str | PathLike[str]],
        fps: Fraction | float | str,
        notices: Notices | None = None,
    ) -> None:
        self.notices = Notices() if notices is None else notices
        rate = frame_rate("fps", fps)
        if isinstance(path, str | PathLike):
            self.path, self.files = Path(path), list_stills(Path(path))
        else:
            self.files = [Path(file) for file in path]
            if _is_misordered_by_a_shell([str(file) for file in self.files]):
                self.files.sort(key=lambda file: numeric_order(str(file)))
                self.notices.add(
                    "the images are listed alphabetically, as by a wildcard, and are read in numeric order"
                )
            self.path = self.files[0]
        still = inspect_stills(self.files)
        if still.transparent:
            self.notices.add(f"{still.transparent}: transparency is left out")
        if still.reduced:
            self.notices.add(f"{still.reduced}: only 8 of its 16 bits can be read; save it as PNG to keep them")
        self.profile = still.profile
        self.picture = Picture(still.width, still.height, Colour(depth=still.depth))
        self.timing = Timing.even(rate, len(self.files))

    def __iter__(self) -> Generator[Frame, None, None]:
        for frame in self.stored():
            yield Frame(planes_to_rgb(frame.planes), frame.time, frame.duration)

    def stored(self, start: Fraction | None = None) -> Generator[StoredFrame, None, None]:
        """The same frames from the one shown at `start`, not converted to floating point."""
        first = int((start or 0) * self.timing.rate)
        for index, file in enumerate(self.files[first:], first):
            planes = read_still(file)
            if planes.size != (self.picture.width, self.picture.height):
                raise InputError(f"{file} decodes to {planes.size[0]}x{planes.size[1]}, unlike the other frames")
            yield StoredFrame(planes, index * self.timing.tick, self.timing.tick)


def _is_misordered_by_a_shell(names: list[str]) -> bool:
    """`*.png` gives 1, 10, 2, or in locales that skip punctuation 10, 1, 2."""
    alphabetical = (sorted(names), sorted(names, key=lambda name: [*filter(str.isalnum, name.lower())]))
    return len(names) > 2 and names in alphabetical and names != sorted(names, key=numeric_order)
