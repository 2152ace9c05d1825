"""LevelDB databases, read by position in the order of their keys.

The library rewrites a database on opening it, so this reads the files itself. `CURRENT` names a
manifest, which lists the live tables; the writes since are in logs. Of a key's entries, that with
the highest sequence number holds. Every record and block that is read has its checksum verified.
"""

import functools
import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import cramjam
import google_crc32c

from netwright.io.files import damaged, exists, read_bytes, reading
from netwright.io.memory_limit import read_whole

_LOG_BLOCK = 32768
_LOG_HEADER = struct.Struct("<IHB")
_WHOLE, _FIRST, _LAST = 1, 2, 4
_BLOCK_TRAILER = struct.Struct("<BI")
"""Whether a table's block is compressed, and its checksum."""
_CHECKSUM_MASK = 0xA282EAD8
_FOOTER = 48
_TABLE_MAGIC = bytes.fromhex("57fb808b247547db")
_PUT = 1
_LONGEST_KEY = 4096
_LONGEST_NAME = 255
_MOST_COMPRESSION = 22
"""Snappy takes at least 3 bytes for 64."""
_LOG_NUMBER, _DELETED_FILE, _NEW_FILE, _OLD_LOG_NUMBER = 2, 6, 7, 9
# What follows each tag of a manifest: n is a number, b a length and that many bytes.
_EDITS = {1: "b", 2: "n", 3: "n", 4: "n", 5: "nb", 6: "nn", 7: "nnnbb", 9: "n"}


class _Position(NamedTuple):
    """The position of a value: an entry in a block of a table."""

    file: Path
    offset: int
    size: int
    entry: int


_Entry = tuple[bytes, int, _Position | bytes | None]
"""A key, its sequence number, and its value, the position of that, or None for a deletion."""


def recognises(folder: Path) -> bool:
    """Tell whether a folder holds a LevelDB."""
    return exists(folder / "CURRENT") and any(folder.glob("MANIFEST-*"))


class Database:
    """A LevelDB's live records. The keys are kept in memory, and tables are read on demand."""

    def __init__(self, folder: Path) -> None:
        newest: dict[bytes, _Entry] = {}
        for entry in _entries(folder):
            if entry[0] not in newest or entry[1] > newest[entry[0]][1]:
                newest[entry[0]] = entry
        live = [(key, value) for key in sorted(newest) if (value := newest[key][2]) is not None]
        self._keys = [key for key, _ in live]
        self._values = [value for _, value in live]
        self._block = functools.lru_cache(maxsize=16)(_block)

    def __len__(self) -> int:
        return len(self._keys)

    def key(self, index: int) -> bytes:
        return self._keys[index]

    def value(self, index: int) -> bytes:
        if isinstance(position := self._values[index], bytes):
            return position
        with _blamed(position.file):
            return self._block(position.file, position.offset, position.size)[position.entry][1]


class _Cursor(io.BytesIO):
    """A reader of LevelDB's varints and of strings that start with their length."""

    def take(self, count: int) -> bytes:
        if len(data := self.read(count)) < count:
            raise EOFError
        return data

    def number(self) -> int:
        number = shift = 0
        while (byte := self.take(1)[0]) >= 128:
            if shift > 63:
                raise OverflowError
            number |= (byte - 128) << shift
            shift += 7
        return number | byte << shift

    def string(self) -> bytes:
        return self.take(self.number())


class _ChecksumError(Exception):
    """A record or a block differs from what was written. The argument is its offset."""


def _verify(data: bytes, stored: int, offset: int) -> None:
    """Compare with a stored checksum, which is the CRC-32C rotated by 15 bits plus a constant."""
    crc = google_crc32c.value(data)
    if ((crc >> 15 | crc << 17) + _CHECKSUM_MASK) % 2**32 != stored:
        raise _ChecksumError(offset)


@contextmanager
def _blamed(file: Path) -> Iterator[None]:
    """Turn the errors of parsing into an input error that names the file."""
    try:
        yield
    except _ChecksumError as error:
        cause = f"the data at byte {error.args[0]:,} does not match its checksum"
        raise damaged(file, "part of a LevelDB", cause) from None
    except (EOFError, LookupError, OverflowError, ValueError, cramjam.DecompressionError):
        raise damaged(file, "part of a LevelDB", "it is cut short or damaged") from None


def _entries(folder: Path) -> Iterator[_Entry]:
    """Yield every entry of the live tables and logs, including the superseded ones."""
    name = read_bytes(folder / "CURRENT", _LONGEST_NAME).decode(errors="replace").strip()
    manifest = folder / Path(name).name
    with _blamed(manifest):
        tables, first_log, old_log = _live_files(manifest)
    for number in sorted(tables):
        file = folder / f"{number:06d}.sst"
        file = file if exists(file) else file.with_suffix(".ldb")
        with _blamed(file):
            yield from _table_entries(file)
    for file in folder.glob("*.log"):
        if file.stem.isdecimal() and (int(file.stem) >= first_log or int(file.stem) == old_log):
            with _blamed(file):
                yield from _log_entries(file)


def _live_files(manifest: Path) -> tuple[set[int], int, int]:
    """Replay a manifest. Return the numbers of the live tables, the log and the log before."""
    tables: set[tuple[int, ...]] = set()
    logs: dict[int, int] = {_LOG_NUMBER: 0, _OLD_LOG_NUMBER: 0}
    for record in _log_records(manifest):
        edit = _Cursor(record)
        while edit.tell() < len(record):
            tag = edit.number()
            values = [edit.number() if kind == "n" else len(edit.string()) for kind in _EDITS[tag]]
            if tag == _NEW_FILE:
                tables.add(tuple(values[:2]))
            elif tag == _DELETED_FILE:
                tables.discard(tuple(values))
            elif tag in logs:
                logs[tag] = values[0]
    return {number for _, number in tables}, logs[_LOG_NUMBER], logs[_OLD_LOG_NUMBER]


def _log_records(file: Path) -> Iterator[bytes]:
    """Yield the records of a log or a manifest, each joined from its fragments."""
    fragments: list[bytes] = []
    for kind, fragment in _log_fragments(read_whole(file)):
        is_start = kind in (_WHOLE, _FIRST)
        if any(fragments) if is_start else not fragments:  # a fragment is missing
            raise ValueError
        fragments.append(fragment)
        if kind in (_WHOLE, _LAST):
            yield b"".join(fragments)
            fragments.clear()
    if fragments:
        raise EOFError


def _log_fragments(data: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield the kind and the bytes of each fragment. None of them crosses a block."""
    end = len(data.rstrip(b"\0"))  # a writer may reserve more than it fills
    for start in range(0, end, _LOG_BLOCK):
        block = _Cursor(data[start : start + _LOG_BLOCK])
        while (offset := start + block.tell()) < end:
            if _LOG_BLOCK - block.tell() < _LOG_HEADER.size:
                break
            checksum, length, kind = _LOG_HEADER.unpack(block.take(_LOG_HEADER.size))
            fragment = block.take(length)
            _verify(bytes([kind]) + fragment, checksum, offset)
            yield kind, fragment


def _log_entries(file: Path) -> Iterator[_Entry]:
    for batch in map(_Cursor, _log_records(file)):
        first, count = struct.unpack("<QI", batch.take(12))
        for sequence in range(first, first + count):
            kind = batch.take(1)[0]
            key = batch.string()
            yield key, sequence, batch.string() if kind == _PUT else None


def _table_entries(file: Path) -> Iterator[_Entry]:
    with reading(file), file.open("rb") as table:
        table.seek(max(table.seek(0, io.SEEK_END) - _FOOTER, 0))
        footer = _Cursor(table.read())
    if not footer.getvalue().endswith(_TABLE_MAGIC):
        raise EOFError
    *_, index_offset, index_size = (footer.number() for _ in range(4))
    end = 0
    for _, pointer in _block(file, index_offset, index_size):
        handle = _Cursor(pointer)
        if (offset := handle.number()) < end:  # or a small file could repeat a block without end
            raise ValueError
        end = offset + (size := handle.number())
        for entry, (key, _) in enumerate(_block(file, offset, size)):
            sequence, kind = divmod(int.from_bytes(key[-8:], "little"), 256)
            yield key[:-8], sequence, _Position(file, offset, size, entry) if kind == _PUT else None


def _block(file: Path, offset: int, size: int) -> list[tuple[bytes, bytes]]:
    """Return the keys and values in a block of a table.

    A key is stored as the part that it does not share with the one before.
    """
    with reading(file), file.open("rb") as table:
        if offset + size + _BLOCK_TRAILER.size > table.seek(0, io.SEEK_END):
            raise EOFError
        table.seek(offset)
        data = table.read(size + _BLOCK_TRAILER.size)
    is_compressed, checksum = _BLOCK_TRAILER.unpack_from(data, size)
    _verify(data[: size + 1], checksum, offset)
    if is_compressed and cramjam.snappy.decompress_raw_len(data) > _MOST_COMPRESSION * size:
        raise ValueError
    data = bytes(cramjam.snappy.decompress_raw(data[:size])) if is_compressed else data[:size]
    end = len(data) - 4 * (int.from_bytes(data[-4:], "little") + 1)  # before the restart points
    block = _Cursor(data)
    entries = []
    key = b""
    while block.tell() < end:
        shared, unshared, length = block.number(), block.number(), block.number()
        if len(key := key[:shared] + block.take(unshared)) > _LONGEST_KEY:
            raise ValueError
        entries.append((key, block.take(length)))
    return entries
