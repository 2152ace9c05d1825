"""RecordIO: records that each start with a magic word and a length, and the images in them."""

import struct
import threading
import weakref
from array import array
from pathlib import Path
from typing import BinaryIO

import numpy as np

from netwright.findings import InputError
from netwright.io.files import damaged, reading

MAGIC = struct.pack("<I", 0xCED7230A)
_WHOLE, _FIRST, _MIDDLE, _LAST = range(4)
_LENGTH_BITS = 29
_HEADER = struct.Struct("<IfQQ")
"""The header of an image's record: the count of further labels, the label, and two ids."""


class RecordFile:
    """A RecordIO file, read in any order. Records are found by their lengths, with no `.idx`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = threading.Lock()
        self._starts = array("q")
        with reading(path):
            self._size = path.stat().st_size
            self._file = path.open("rb")
            weakref.finalize(self, self._file.close)
            while (start := self._file.tell()) < self._size:
                self._starts.append(start)
                self._parts(len(self) - 1, read=False)

    def __len__(self) -> int:
        return len(self._starts)

    def read(self, index: int) -> bytes:
        with self._lock, reading(self.path):
            self._file.seek(self._starts[index])
            return MAGIC.join(self._parts(index, read=True))

    def image(self, index: int) -> tuple[bytes, list[float]]:
        """Return a record's encoded image and its labels."""
        data = self.read(index)
        count, label, *_ = _HEADER.unpack(data[: _HEADER.size].ljust(_HEADER.size, b"\0"))
        if (end := _HEADER.size + 4 * count) > len(data):
            raise self.damaged(index, "is too short for an image's header")
        return data[end:], np.frombuffer(data[_HEADER.size : end], "<f4").tolist() or [label]

    def describe(self, index: int) -> str:
        return f"record {index} (at byte {self._starts[index]})"

    def damaged(self, index: int, problem: str) -> InputError:
        return damaged(self.path, "RecordIO", f"{self.describe(index)} {problem}")

    def _parts(self, index: int, *, read: bool) -> list[bytes]:
        """Read or skip the parts of a record, which is cut wherever it holds the magic word."""
        parts: list[bytes] = []
        while True:
            header = self._file.read(8)
            flag, length = divmod(int.from_bytes(header[4:], "little"), 1 << _LENGTH_BITS)
            if header[:4] != MAGIC or flag not in ((_MIDDLE, _LAST) if parts else (_WHOLE, _FIRST)):
                raise self.damaged(index, "does not start as a record does")
            left = self._size - self._file.tell()
            if len(header) < 8 or length > left:
                cause = f"is cut short: it needs {length} bytes, and {left} are left"
                raise self.damaged(index, cause)
            parts.append(self._file.read(length) if read else b"")
            self._file.seek(-length % 4 + (0 if read else length), 1)
            if flag in (_WHOLE, _LAST):
                return parts


def append(file: BinaryIO, data: bytes) -> None:
    """Write one record, cut into parts wherever it holds the magic word."""
    words = np.frombuffer(data[: len(data) // 4 * 4], "<u4")
    cuts = (4 * np.flatnonzero(words == int.from_bytes(MAGIC, "little"))).tolist()
    flags = [_FIRST, *[_MIDDLE] * (len(cuts) - 1), _LAST] if cuts else [_WHOLE]
    for flag, start, stop in zip(flags, [-4, *cuts], [*cuts, len(data)], strict=True):
        part = data[start + 4 : stop]
        file.write(MAGIC + struct.pack("<I", flag << _LENGTH_BITS | len(part)))
        file.write(part + bytes(-len(part) % 4))


def append_image(file: BinaryIO, number: int, label: float, image: bytes) -> None:
    """Write an encoded image and its label as one record."""
    append(file, _HEADER.pack(0, label, number, 0) + image)
