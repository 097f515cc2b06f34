"""Reads IDX files, the format of MNIST and its relatives."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ...errors import InputError

_UNSIGNED_BYTES = b"\0\0\x08"


def read_idx(path: Path) -> NDArray[np.uint8]:
    """Read an array of bytes, gzipped or not. torchvision's reader takes only unpacked files."""
    content = path.read_bytes()
    try:
        if content.startswith(b"\x1f\x8b"):
            content = gzip.decompress(content)
        magic, rank = struct.unpack_from("3sB", content)
        if magic != _UNSIGNED_BYTES:
            raise InputError(f"{path} is not an IDX file of bytes")
        shape = struct.unpack_from(f">{rank}I", content, 4)
    except (EOFError, gzip.BadGzipFile, struct.error, zlib.error) as error:
        raise InputError(f"{path} is truncated or damaged: {error}") from error
    values = np.frombuffer(content, np.uint8, offset=4 + 4 * rank)
    if values.size != math.prod(shape):
        raise InputError(f"{path} is truncated or damaged: it holds {values.size} values for the shape {shape}")
    return values.reshape(shape)
