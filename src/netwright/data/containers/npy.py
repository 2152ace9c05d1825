"""NumPy's files: an `.npy` is one array, and an `.npz` is a ZIP archive of them."""

import lzma
import math
import tokenize
import zipfile
import zlib
from pathlib import Path
from typing import IO

import numpy as np

from netwright.io.files import damaged, reading
from netwright.io.memory_limit import file_size, require_loadable
from netwright.spec.types import Array, Arrays, shape_text

MAGICS = (b"\x93NUMPY", b"PK\x03\x04")
_ZIP_ERRORS = EOFError, OSError, RuntimeError, lzma.LZMAError, zipfile.BadZipFile, zlib.error
_HEADER_ERRORS = LookupError, OverflowError, SyntaxError, TypeError, ValueError, tokenize.TokenError


def read(path: Path) -> Arrays:
    """Return the arrays of an `.npz` file, or that of an `.npy` file, mapped into memory."""
    with reading(path), path.open("rb") as file:
        try:
            if file.read(2) == b"PK":
                return _read_archive(file, path)
            _check_header(file, file_size(path))
            return {"": np.load(path, mmap_mode="r", allow_pickle=False)}
        except (*_ZIP_ERRORS, *_HEADER_ERRORS) as error:
            raise damaged(path, "NumPy arrays", str(error)) from error


def _read_archive(file: IO[bytes], path: Path) -> Arrays:
    def member(info: zipfile.ZipInfo) -> Array:
        with archive.open(info) as packed:
            _check_header(packed, info.file_size)
            return np.lib.format.read_array(packed, allow_pickle=False)

    with zipfile.ZipFile(file) as archive:
        infos = [info for info in archive.infolist() if info.filename.endswith(".npy")]
        if not infos:
            raise ValueError("it is a ZIP archive without any")
        require_loadable(path, sum(info.file_size for info in infos), file_size(path))
        return {info.filename.removesuffix(".npy"): member(info) for info in infos}


def _check_header(file: IO[bytes], size: int) -> None:
    """Refuse an absurd header, since NumPy allocates what it declares before reading anything."""
    file.seek(0)
    is_old = np.lib.format.read_magic(file) == (1, 0)
    read = np.lib.format.read_array_header_1_0 if is_old else np.lib.format.read_array_header_2_0
    shape, _, dtype = read(file)
    if dtype.hasobject:
        raise ValueError("it holds pickled objects")
    needed = math.prod(shape) * dtype.itemsize
    left = size - file.tell()
    if min(shape, default=0) < 0 or (not needed and shape[:1] > (size,)):
        raise ValueError(f"no sample can be {shape_text(shape[1:])} {dtype}")
    if needed > left:
        raise ValueError(f"{shape_text(shape)} values take {needed:,} bytes, but it has {left:,}")
    file.seek(0)
