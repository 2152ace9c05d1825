"""HDF5 files, as arrays by their paths within the file."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from netwright.formats.files import damaged, read_bytes, replacing, require, writing
from netwright.spec.types import Array, Arrays

MAGIC = b"\x89HDF\r\n\x1a\n"


def recognises(path: Path) -> bool:
    return read_bytes(path, len(MAGIC)) == MAGIC


def _open(path: Path, mode: str) -> Any:
    import h5py  # slow to import, and seldom needed

    return h5py.File(path, mode, locking=False)


@contextmanager
def blamed(path: Path) -> Iterator[None]:
    try:
        yield
    except (KeyError, OSError, RuntimeError, TypeError, ValueError) as error:
        raise damaged(path, "an HDF5 file", str(error)) from error


def opened(path: Path) -> Any:
    with blamed(require(path)):
        return _open(path, "r")


def names(path: Path) -> list[str]:
    with opened(path) as file, blamed(path):
        return list(file)


def read(path: Path) -> Arrays:
    arrays: Arrays = {}

    def add(name: str, item: Any) -> None:
        if hasattr(item, "dtype"):
            arrays[name] = np.asarray(item[()])

    with opened(path) as file, blamed(path):
        file.visititems(add)
    return arrays


def write(path: Path, arrays: Mapping[str, Any]) -> None:
    with replacing(path) as partial, _open(partial, "w") as file:
        for name, array in arrays.items():
            file[name] = array


def append(path: Path, arrays: Mapping[str, Array], *, anew: bool) -> None:
    """Add rows to each dataset."""
    with writing(path), _open(path, "w" if anew else "a") as file:
        for name, rows in arrays.items():
            if anew:
                file.create_dataset(name, data=rows, maxshape=(None, *rows.shape[1:]))
            else:
                file[name].resize(len(file[name]) + len(rows), axis=0)
                file[name][-len(rows) :] = rows
