"""IDX, the array format of MNIST: two zero bytes, a type, a rank, big-endian sizes and values."""

import gzip
import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedIOBase
from pathlib import Path

import numpy as np

from netwright.io.files import damaged, read_bytes, reading
from netwright.io.memory_limit import file_size, require_loadable
from netwright.spec.types import Array, Shape, shape_text

GZIP_MAGIC = b"\x1f\x8b"
_TYPES = {0x08: ">u1", 0x09: ">i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_MOST_AXES = 8
_CHUNK = 2**24


def recognises(start: bytes) -> bool:
    """Tell whether these first bytes are those of an IDX file, or of any gzip file."""
    plain = len(start) > 3 and start[:2] == b"\0\0" and start[2] in _TYPES and start[3] > 0
    return plain or start.startswith(GZIP_MAGIC)


@contextmanager
def unpacked(path: Path) -> Iterator[BufferedIOBase]:
    """Open a file for reading, and decompress it if it is a gzip file."""
    with reading(path), gzip.open(path) if _is_packed(path) else path.open("rb") as file:
        try:
            yield file
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise damaged(path, "a gzip file", str(error)) from error


def read(path: Path) -> Array:
    """Return the array in an IDX file.

    A plain file is mapped into memory. Of a compressed one, no more is unpacked than it declares.
    """
    with unpacked(path) as file:
        dtype, shape = _header(file, path)
        expected = math.prod(shape) * dtype.itemsize
        left = file_size(path) - file.tell()
        needs = f"{shape_text(shape)} values take {expected} bytes"
        if not _is_packed(path):
            if left != expected:
                raise damaged(path, "an IDX file", f"{needs}, but it has {left}")
            if expected:
                return np.memmap(path, dtype, "r", file.tell(), shape)
        require_loadable(path, expected, file_size(path))
        data = bytearray()
        while chunk := file.read(min(expected + 1 - len(data), _CHUNK)):
            data += chunk
    if len(data) != expected:
        actual = len(data) if len(data) < expected else "more"
        raise damaged(path, "an IDX file", f"{needs}, but it has {actual}")
    return np.frombuffer(data, dtype).reshape(shape)


def _is_packed(path: Path) -> bool:
    return read_bytes(path, len(GZIP_MAGIC)) == GZIP_MAGIC


def _header(file: BufferedIOBase, path: Path) -> tuple[np.dtype[np.generic], Shape]:
    start = file.read(4)
    rank = start[3] if recognises(start) and not start.startswith(GZIP_MAGIC) else 0
    if not 0 < rank <= _MOST_AXES or len(sizes := file.read(4 * rank)) < 4 * rank:
        raise damaged(path, "an IDX file", "it has no IDX header")
    shape = tuple(np.frombuffer(sizes, ">u4").tolist())
    if not all(shape[1:]) or math.prod(shape[1:]) >= 2**48:
        raise damaged(path, "an IDX file", f"no sample can be {shape_text(shape[1:])}")
    return np.dtype(_TYPES[start[2]]), shape
