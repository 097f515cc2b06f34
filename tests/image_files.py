"""Writes PNG and TIFF files byte by byte, in forms that Pillow cannot write."""

import struct
import zlib

import numpy as np

# For each EXIF orientation, the stored pixels that show as the upright ones.
STORED = {
    1: lambda upright: upright,
    2: lambda upright: upright[:, ::-1],
    3: lambda upright: upright[::-1, ::-1],
    4: lambda upright: upright[::-1],
    5: lambda upright: upright.swapaxes(0, 1),
    6: lambda upright: np.rot90(upright),
    7: lambda upright: upright[::-1, ::-1].swapaxes(0, 1),
    8: lambda upright: np.rot90(upright, -1),
}


def _rows(samples, bits, order):
    """Each row's bytes, of samples shaped (height, width, channels)."""
    flat = samples.reshape(len(samples), -1)
    if bits % 8:
        digits = (flat[..., None] >> np.arange(bits)[::-1]) & 1
        return [np.packbits(row.astype(np.uint8)).tobytes() for row in digits]
    return [row.astype(f"{order}{'f' if flat.dtype.kind == 'f' else 'u'}{bits // 8}").tobytes() for row in flat]


def png_chunk(kind, content):
    return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))


def png(samples, bits, orientation=1, late_exif=False, transparent=None):
    height, width, channels = samples.shape
    header = struct.pack(">IIBBBBB", width, height, bits, {1: 0, 2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    exif = png_chunk(b"eXIf", b"MM\0*" + struct.pack(">IHHHIHHI", 8, 1, 274, 3, 1, orientation, 0, 0))
    key = b"" if transparent is None else png_chunk(b"tRNS", struct.pack(f">{channels}H", *transparent))
    data = png_chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row for row in _rows(samples, bits, ">"))))
    body = data + exif if late_exif else exif + data
    return b"\x89PNG\r\n\x1a\n" + png_chunk(b"IHDR", header) + key + body + png_chunk(b"IEND", b"")


def tiff(samples, bits, photometric, orientation=1, order="<", compressed=False, planar=False, extra=None):
    height, width, channels = samples.shape
    planes = np.split(samples, channels, 2) if planar else [samples]
    strips = [(zlib.compress if compressed else bytes)(b"".join(_rows(plane, bits, order))) for plane in planes]
    lengths = [len(strip) for strip in strips]
    tags = {256: [width], 257: [height], 258: [bits] * channels, 259: [8 if compressed else 1], 262: [photometric]}
    tags |= {273: np.cumsum([8, *lengths[:-1]]), 274: [orientation], 277: [channels], 278: [height], 279: lengths}
    tags |= {284: [1 + planar]} | ({} if extra is None else {338: [extra]})
    tags |= {339: [3 if samples.dtype.kind == "f" else 1] * channels}
    body, entries = b"".join(strips), b""
    body += bytes(len(body) % 2)
    for tag, values in tags.items():
        packed = struct.pack(f"{order}{len(values)}H", *values)
        if len(packed) > 4:
            body, packed = body + packed, struct.pack(f"{order}I", 8 + len(body))
        entries += struct.pack(f"{order}HHI4s", tag, 3, len(values), packed)
    header = struct.pack(f"{order}2sHI", b"II" if order == "<" else b"MM", 42, 8 + len(body))
    return header + body + struct.pack(f"{order}H", len(tags)) + entries + bytes(4)
