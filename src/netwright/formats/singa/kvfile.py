"""SINGA's kvfile: entries of `u64 key length, key, u64 value length, value`, back to back."""

import threading
import weakref
from array import array
from pathlib import Path
from typing import BinaryIO

import numpy as np
from google.protobuf.message import DecodeError

from netwright.findings import InputError
from netwright.formats.proto.wire import LONGEST, pack_floats, unpack_floats
from netwright.formats.singa.wire import Record
from netwright.io.files import damaged, reading
from netwright.spec.types import Array, Shape

_LENGTH_BYTES = 8


def recognises(start: bytes) -> bool:
    """Return whether a file starts with the length of a short key."""
    return len(start) > _LENGTH_BYTES and not any(start[2:_LENGTH_BYTES])


class KvFile:
    """A kvfile, whose records are read in any order. Only their offsets are kept in memory."""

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
                self._file.seek(self._value_length(len(self) - 1), 1)

    def __len__(self) -> int:
        return len(self._starts)

    def read(self, index: int) -> tuple[Array, int, Shape]:
        """Return a record's values as one row, its label, and the shape that it states."""
        with self._lock, reading(self.path):
            self._file.seek(self._starts[index])
            data = self._file.read(self._value_length(index))
        try:
            record = Record.FromString(data)
            floats = unpack_floats(record.data)
        except (DecodeError, ValueError):
            raise self._damaged(index, "is not a record") from None
        values = floats if floats.size else np.frombuffer(record.pixel, np.uint8)
        return values, record.label, tuple(record.shape)

    def describe(self, index: int) -> str:
        return f"record {index} (at byte {self._starts[index]})"

    def _value_length(self, index: int) -> int:
        key_length = self._length(index)
        self._file.seek(key_length, 1)
        length = self._length(index)
        if not length and not key_length:
            raise self._damaged(index, "is nothing but zeros")
        if length > LONGEST:
            raise self._damaged(index, f"claims {length:,} bytes, more than any record has")
        return length

    def _length(self, index: int) -> int:
        data = self._file.read(_LENGTH_BYTES)
        length = int.from_bytes(data, "little")
        left = self._size - self._file.tell()
        if len(data) < _LENGTH_BYTES or length > left:
            cause = f"is cut short: it needs {length} bytes, and {left} are left"
            raise self._damaged(index, cause)
        return length

    def _damaged(self, index: int, problem: str) -> InputError:
        return damaged(self.path, "a kvfile", f"{self.describe(index)} {problem}")


def append(file: BinaryIO, key: str, values: Array, label: int | None, *, shape: bool) -> None:
    """Write one record: bytes as pixels, anything else as float32."""
    record = Record(label=label, shape=values.shape if shape else ())
    if values.dtype == np.uint8:
        record.pixel = values.tobytes()
    else:
        record.data.extend(pack_floats(values))
    for part in (key.encode(), record.SerializeToString()):
        file.write(len(part).to_bytes(_LENGTH_BYTES, "little"))
        file.write(part)
