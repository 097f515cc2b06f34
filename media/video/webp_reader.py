"""Reads an animated WebP as a clip. FFmpeg decodes only still ones, so Pillow does it."""

from collections.abc import Generator
from fractions import Fraction
from itertools import accumulate
from pathlib import Path

import numpy as np
from PIL import ImageSequence

from ..image.images import as_rgb, opened_image
from ..limits import check_size
from ..notices import Notices
from .clip import Colour, Picture, Timing
from .planes import Planes, StoredFrame

_MILLISECOND = Fraction(1, 1000)
_TOO_SHORT, _INSTEAD = 10, 100  # browsers show a frame of up to 10 ms for 100


class WebpReader:
    def __init__(self, path: Path, notices: Notices) -> None:
        self.path, lengths = path, []
        with opened_image(path) as image:
            check_size(path, *image.size)
            for frame in ImageSequence.Iterator(image):
                frame.load()  # which is what reads its duration
                lengths.append(frame.info["duration"] if frame.info["duration"] > _TOO_SHORT else _INSTEAD)
                if frame.mode == "RGBA" and frame.getchannel("A").getextrema()[0] != 255:
                    notices.add(f"{path}: transparency is left out")
            self.picture = Picture(*as_rgb(image.copy()).size, Colour())
        self._times = [time * _MILLISECOND for time in accumulate(lengths, initial=0)]
        end, count = self._times[-1], len(lengths)
        if max(lengths) - min(lengths) <= 1:  # an even rate, rounded to milliseconds
            self._times = [end * index / count for index in range(count + 1)]
            self.timing = Timing.even(count / end, count)
        else:
            self.timing = Timing(Fraction(1000, sorted(lengths)[count // 2]), _MILLISECOND, Fraction(0), end, count)

    def stored(self, start: Fraction | None = None) -> Generator[StoredFrame, None, None]:
        """All frames, whatever `start`, since each is drawn over the one before."""
        with opened_image(self.path) as image:
            for index, frame in enumerate(ImageSequence.Iterator(image)):
                time, following = self._times[index : index + 2]
                yield StoredFrame(Planes((np.array(as_rgb(frame.copy())),), Colour()), time, following - time)
