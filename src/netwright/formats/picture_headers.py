"""The size that a picture file declares, which OpenCV would allocate before it reads a pixel."""

import re
import struct
from collections.abc import Callable, Iterator
from contextlib import suppress

JPEG_START, _JPEG_SCAN, JPEG_END = b"\xff\xd8", 0xDA, b"\xff\xd9"
_PNG_START = b"\x89PNG"
_JPEG_MARKER = re.compile(rb"\xff[^\0\x01\xd0-\xd8\xff]")
"""Of a segment with a length. A decoder passes over anything else."""
_JPEG_FRAMES = {*range(0xC0, 0xD0)} - {0xC4, 0xC8, 0xCC}
_PNM = re.compile(rb"P." + rb"(?:\s|#[^\r\n]*+)*+(\d{1,30})" * 2)
_TIFF_NUMBERS = {1: "B", 3: "H", 4: "I", 6: "b", 8: "h", 9: "i", 16: "Q", 17: "q"}
_TIFF_WIDTH, _TIFF_HEIGHT = 256, 257

Size = tuple[int, ...]


def declared_size(data: bytes) -> Size:
    """Width and height; both 0 for another format, or a header that is cut short."""
    for start, read in _READERS.items():
        if data.startswith(start):
            with suppress(KeyError, OverflowError, struct.error):
                return tuple(map(abs, read(data)))
    return 0, 0


def is_unfinished(data: bytes) -> bool:
    if data.startswith(_PNG_START):
        return _is_unfinished_png(data)
    return data.startswith(JPEG_START) and _is_unfinished_jpeg(data)


def _is_unfinished_png(data: bytes) -> bool:
    """OpenCV allocates and clears whatever length a chunk declares."""
    at = 8
    while any(header := data[at : at + 8]):
        at += 12 + int.from_bytes(header[:4], "big")
        if header.endswith(b"IEND"):
            break
    return at > len(data)


def _is_unfinished_jpeg(data: bytes) -> bool:
    """A decoder may paint the rest grey. The segments before the scan can hold whole thumbnails."""
    scan = next((at for kind, at in _jpeg_segments(data) if kind == _JPEG_SCAN), len(data))
    return data.rfind(JPEG_END, scan) < 0


def _jpeg_segments(data: bytes) -> Iterator[tuple[int, int]]:
    """The kind of each, and where its length stands."""
    at = len(JPEG_START)
    while marker := _JPEG_MARKER.search(data, at):
        yield marker[0][1], (at := marker.end())
        at += int.from_bytes(data[at : at + 2], "big")


def _jpeg(data: bytes) -> Size:
    frame = next((at for kind, at in _jpeg_segments(data) if kind in _JPEG_FRAMES), len(data))
    return struct.unpack_from(">HH", data, frame + 3)[::-1]


def _bmp(data: bytes) -> Size:
    return struct.unpack_from("<HH" if data[14:18] == b"\x0c\0\0\0" else "<ii", data, 18)


def _pnm(data: bytes) -> Size:
    return tuple(map(int, sides.groups())) if (sides := _PNM.match(data)) else (0, 0)


def _tiff(data: bytes) -> Size:
    order, is_big = "<" if data.startswith(b"II") else ">", b"+" in data[2:4]
    number, counter = (struct.Struct(order + code) for code in ("QQ" if is_big else "IH"))
    (start,), width = number.unpack_from(data, number.size), 4 + 2 * number.size
    (count,), sides = counter.unpack_from(data, start), {}
    for at in range(start + counter.size, len(data) - width + 1, width)[:count]:
        tag, kind = struct.unpack_from(f"{order}HH", data, at)
        if tag in (_TIFF_WIDTH, _TIFF_HEIGHT) and tag not in sides:
            form = order + _TIFF_NUMBERS[kind]
            (sides[tag],) = struct.unpack_from(form, data, at + 4 + number.size)
    return sides[_TIFF_WIDTH], sides[_TIFF_HEIGHT]


def _webp(data: bytes) -> Size:
    """Each kind of first chunk has the two sides in a row, at some byte and in some bits."""
    forms = {b"VP8 ": (26, 16, 14, 0), b"VP8L": (21, 14, 14, 1), b"VP8X": (24, 24, 24, 1)}
    at, step, bits, less = forms[data[12:16]]
    sides = int.from_bytes(data[at : at + 6], "little")
    return sides % 2**bits + less, (sides >> step) % 2**bits + less


_READERS: dict[bytes | tuple[bytes, ...], Callable[[bytes], Size]] = {
    JPEG_START: _jpeg,
    _PNG_START: lambda data: struct.unpack_from(">II", data, 16),
    b"BM": _bmp,
    b"GIF8": lambda data: struct.unpack_from("<HH", data, 6),
    b"P": _pnm,
    b"RIFF": _webp,
    (b"II", b"MM"): _tiff,
}
