"""Reading what an image file declares, which OpenCV would allocate before it reads a pixel."""

import io
import struct
from contextlib import suppress

from PIL import (
    BmpImagePlugin,
    GifImagePlugin,
    Image,
    ImageFile,
    JpegImagePlugin,
    PngImagePlugin,
    PpmImagePlugin,
    TiffImagePlugin,
    WebPImagePlugin,
)

IMAGE_COMMENT = "Drawn by netwright"
"""The comment in each image that we write, so that none is mistaken for the user's own."""
JPEG_START, JPEG_END = b"\xff\xd8", b"\xff\xd9"
UNREADABLE = (
    *(ArithmeticError, EOFError, LookupError, OSError, SyntaxError, TypeError, ValueError),
    *(struct.error, Image.DecompressionBombError, Warning),
)
"""What Pillow raises for a file that it cannot read."""
_PNG_START = b"\x89PNG"
_READERS = (
    JpegImagePlugin.JpegImageFile,
    PngImagePlugin.PngImageFile,
    BmpImagePlugin.BmpImageFile,
    PpmImagePlugin.PpmImageFile,
    TiffImagePlugin.TiffImageFile,
    GifImagePlugin.GifImageFile,
    WebPImagePlugin.WebPImageFile,
)


class Header:
    """The start of an image file, as Pillow reads it without decoding a pixel."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._file = io.BytesIO(data)
        self.image = _opened(self._file)
        """The lazy image, or None if Pillow does not know this kind."""
        self._end = self._file.tell() if self.image else 0
        self.size = self.image.size if self.image else _tiff_size(data)
        """The width and the height, or zeros if they are unknown."""

    @property
    def is_unfinished(self) -> bool:
        """Whether the file ends before its image does, which a decoder may paint grey."""
        if self._data.startswith(_PNG_START):
            return _is_unfinished_png(self._data)
        # A JPEG's header can hold whole thumbnails, each with an end of its own.
        return self._data.startswith(JPEG_START) and self._data.rfind(JPEG_END, self._end) < 0


def _opened(file: io.BytesIO) -> ImageFile.ImageFile | None:
    """Open an image lazily with the readers that `Image.open` would try.

    `Image.open` itself adds a limit on pixels, which large photographs exceed and which can be
    lifted only for the whole process.
    """
    for reader in _READERS:
        file.seek(0)
        with suppress(*UNREADABLE):
            return reader(file)
    return None


def _tiff_size(data: bytes) -> tuple[int, int]:
    """Return the size of a TIFF that Pillow has no mode for, such as one of three floats."""
    with suppress(*UNREADABLE):
        is_big = b"+" in data[2:4]
        tags = TiffImagePlugin.ImageFileDirectory_v2(data[: 16 if is_big else 8])
        file = io.BytesIO(data)
        file.seek(tags.next)
        tags.load(file)
        return int(tags[TiffImagePlugin.IMAGEWIDTH]), int(tags[TiffImagePlugin.IMAGELENGTH])
    return 0, 0


def _is_unfinished_png(data: bytes) -> bool:
    """Tell whether a chunk overruns the file. OpenCV would allocate and clear all its length."""
    at = 8
    while any(header := data[at : at + 8]):
        at += 12 + int.from_bytes(header[:4], "big")
        if header.endswith(b"IEND"):
            break
    return at > len(data)
