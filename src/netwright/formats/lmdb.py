"""LMDB databases, read by position in the order of their keys."""

import threading
import weakref
from collections.abc import Iterable
from pathlib import Path

import lmdb

from netwright.formats.files import damaged, exists, replacing

DATA_FILE = "data.mdb"
_EXPECTED = "an LMDB"
_RECORDS_PER_COMMIT = 1000

# The library refuses to open one file twice in a process.
_open: "weakref.WeakValueDictionary[tuple[int, int], Database]" = weakref.WeakValueDictionary()
_opening = threading.Lock()


def recognises(folder: Path) -> bool:
    return exists(folder / DATA_FILE)


def opened(folder: Path) -> "Database":
    status = (folder / DATA_FILE).stat()
    with _opening:
        if (database := _open.get(key := (status.st_dev, status.st_ino))) is None:
            _open[key] = database = Database(folder / DATA_FILE)
        return database


class Database:
    """Read-only and without a lock file, so that nothing in the folder changes."""

    def __init__(self, file: Path) -> None:
        self._file = file
        try:
            self._environment = lmdb.open(str(file), subdir=False, readonly=True, lock=False)
            needed = (self._environment.info()["last_pgno"] + 1) * self._environment.stat()["psize"]
            if (size := file.stat().st_size) < needed:  # reading on would end the process
                raise damaged(file, _EXPECTED, f"it has {size:,} of its {needed:,} bytes")
            with self._environment.begin() as transaction:
                self.keys: list[bytes] = list(transaction.cursor().iternext(values=False))
        except lmdb.Error as error:
            raise damaged(file, _EXPECTED, str(error)) from error

    def value(self, index: int) -> bytes:
        try:
            with self._environment.begin() as transaction:
                return bytes(transaction.get(self.keys[index]) or b"")
        except lmdb.Error as error:
            raise damaged(self._file, _EXPECTED, f"record {index}: {error}") from error


def write(folder: Path, records: Iterable[tuple[bytes, bytes]]) -> None:
    """The keys have to rise."""
    with replacing(folder / DATA_FILE) as partial:
        try:
            with lmdb.open(str(partial), subdir=False, lock=False, sync=False) as environment:
                pending, size = [], 0
                for record in records:
                    pending.append(record)
                    size += 2 * sum(map(len, record)) + 64  # pages may be half empty
                    if len(pending) == _RECORDS_PER_COMMIT:
                        _commit(environment, pending, size)
                _commit(environment, pending, size)
        except lmdb.Error as error:
            raise OSError(str(error)) from error


def _commit(environment: lmdb.Environment, records: list[tuple[bytes, bytes]], size: int) -> None:
    environment.set_mapsize(2 * size + (1 << 26))
    with environment.begin(write=True) as transaction:
        transaction.cursor().putmulti(records, append=True)
    records.clear()
