"""IDX, the array format of MNIST: two zero bytes, a type, a rank, big-endian sizes and values."""

import gzip
import math
import zlib
from pathlib import Path

import numpy as np

from netwright.formats.files import damaged, read_bytes
from netwright.spec.types import Array, shape_text

GZIP_MAGIC = b"\x1f\x8b"
_TYPES = {0x08: ">u1", 0x09: ">i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def recognises(start: bytes) -> bool:
    plain = len(start) > 3 and start[:2] == b"\0\0" and start[2] in _TYPES and start[3] > 0
    return plain or start.startswith(GZIP_MAGIC)


def unpacked(path: Path) -> bytes:
    data = read_bytes(path)
    try:
        return gzip.decompress(data) if data.startswith(GZIP_MAGIC) else data
    except (EOFError, OSError, zlib.error) as error:
        raise damaged(path, "a gzip file", str(error)) from error


def read(path: Path) -> Array:
    data = unpacked(path)
    if not recognises(data) or data.startswith(GZIP_MAGIC) or len(data) < 4 + 4 * data[3]:
        raise damaged(path, "an IDX file", "it has no IDX header")
    dtype, rank = np.dtype(_TYPES[data[2]]), data[3]
    shape = tuple(np.frombuffer(data, ">u4", rank, offset=4).tolist())
    start = 4 + 4 * rank
    expected = math.prod(shape) * dtype.itemsize
    if len(data) - start != expected or rank > 8:
        cause = f"{shape_text(shape)} values take {expected} bytes, but it has {len(data) - start}"
        raise damaged(path, "an IDX file", cause)
    return np.frombuffer(data, dtype, offset=start).reshape(shape)
