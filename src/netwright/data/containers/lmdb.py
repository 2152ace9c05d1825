"""LMDB databases, read by position in the order of their keys.

The library trusts every page, and a damaged one ends the process, so this reads the file itself.
It is a B+ tree of pages. The first two are meta pages, and the newer one gives the root.
"""

import bisect
import errno
import os
import struct
import threading
import weakref
from array import array
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import lmdb

from netwright.formats.proto.wire import LONGEST
from netwright.io.files import damaged, exists, reading, replacing

DATA_FILE = "data.mdb"
_RECORDS_PER_COMMIT = 1000

_MAGIC = 0xBEEFC0DE
_META = struct.Struct("<II16xI44x32xQQQQ")
_PAGE_END = struct.Struct("<HH2x")
"""The end of a page's header: the page's kind, and where the offsets of its nodes end."""
_NODE = struct.Struct("<IHH")
"""A value's length and flags, which in a branch are a page's number; and the key's length."""
_BRANCH, _LEAF, _KINDS = 1, 2, 0x6F
_OVERFLOW = 1
"""The flag of a value that has pages of its own."""


class _Form(NamedTuple):
    """The layout of pages in one version of the format."""

    header: int
    """The length of a page's header."""
    origin: int
    """The position in a page from which its offsets count."""
    alignment: int
    """The alignment of a value behind its key."""


_FORMS = {1: _Form(16, 0, 1), 3: _Form(24, 24, 2)}
"""The layouts of LMDB 0.9 and 1.0, by the version that a file states."""


class _Meta(NamedTuple):
    """The fields of a meta page that are needed to read the tree."""

    magic: int
    version: int
    page_size: int
    entries: int
    root: int
    last_page: int
    transaction: int


def recognises(folder: Path) -> bool:
    """Tell whether a folder holds an LMDB."""
    return exists(folder / DATA_FILE)


class Database:
    """An LMDB's records. Only the leaves' positions are kept in memory, and no file changes."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / DATA_FILE
        self._lock = threading.Lock()
        self._leaves = array("q")  # the page number of each leaf
        self._starts = array("q", [0])  # the index of its first record
        with self._blamed("its header"):
            self._size = self._path.stat().st_size
            self._file = self._path.open("rb", buffering=0)
            weakref.finalize(self, self._file.close)
            self._form, meta = self._header()
        self._page_size = meta.page_size
        with self._blamed("its tree of pages"):
            if self._size >= (full := (meta.last_page + 1) * meta.page_size):
                self._find_leaves(meta)
            elif not self._holds_every_record(meta):
                raise damaged(self._path, "an LMDB", f"it has {self._size:,} of its {full:,} bytes")

    def __len__(self) -> int:
        return self._starts[-1]

    def key(self, index: int) -> bytes:
        with self._blamed(f"record {index}"):
            node = self._node(index)
            return node[_NODE.size :][: _NODE.unpack_from(node)[2]]

    def value(self, index: int) -> bytes:
        with self._blamed(f"record {index}"):
            value = self._value_of(self._node(index))
            return value if isinstance(value, bytes) else self._read(value.start, len(value))

    def _value_of(self, node: bytes) -> bytes | range:
        """Return a node's value, or its position in the file if it has pages of its own."""
        length, flags, key = _NODE.unpack_from(node)
        start = _NODE.size + key + -key % self._form.alignment
        if flags == _OVERFLOW and length <= LONGEST:
            (page,) = struct.unpack_from("<Q", node, start)
            start = page * self._page_size + self._form.header
            return range(start, start + length)
        if flags or start + length > len(node):
            raise ValueError
        return node[start : start + length]

    def _holds_every_record(self, meta: _Meta) -> bool:
        """Find the leaves of a file that ends early, as it may where its last pages are free."""
        try:
            self._find_leaves(meta)
        except ValueError:
            return False
        pages = map(self._page, self._leaves)
        nodes = (self._node_of(page, slot) for _, count, page in pages for slot in range(count))
        values = map(self._value_of, nodes)
        return all(value.stop <= self._size for value in values if isinstance(value, range))

    @contextmanager
    def _blamed(self, part: str) -> Iterator[None]:
        """Turn the errors of parsing into an input error that names this part of the file."""
        try:
            yield
        except OSError:  # only now, since `reading` asks the system whether the file exists
            with reading(self._path):
                raise
        except (ValueError, struct.error):
            raise damaged(self._path, "an LMDB", f"{part} is damaged") from None

    def _read(self, start: int, length: int) -> bytes:
        if start + length > self._size:
            raise ValueError
        with self._lock:
            self._file.seek(start)
            return self._file.read(length)

    def _header(self) -> tuple[_Form, _Meta]:
        """Return the layout of the pages, and the newer of the two meta pages."""
        for version, form in _FORMS.items():
            first = _Meta(*_META.unpack(self._read(form.header, _META.size)))
            if first[:2] == (_MAGIC, version) and first.page_size in (2**n for n in range(9, 17)):
                other = _Meta(*_META.unpack(self._read(first.page_size + form.header, _META.size)))
                if other[:3] == first[:3]:
                    return form, max(first, other, key=lambda meta: meta.transaction)
        raise ValueError

    def _find_leaves(self, meta: _Meta) -> None:
        waiting = [meta.root] if meta.entries else []
        seen = bytearray(min(meta.last_page + 1, self._size // self._page_size))
        while waiting:
            if (number := waiting.pop()) >= len(seen) or seen[number]:
                raise ValueError
            seen[number] = True
            kind, count, page = self._page(number)
            if kind == _LEAF:
                self._leaves.append(number)
                self._starts.append(len(self) + count)
            else:
                nodes = (self._node_of(page, slot) for slot in reversed(range(count)))
                waiting += (int.from_bytes(node[:6], "little") for node in nodes)
        if len(self) != meta.entries:
            raise ValueError

    def _page(self, number: int) -> tuple[int, int, bytes]:
        """Return a page's kind, its number of nodes and its bytes, which start with its number."""
        page = self._read(number * self._page_size, self._page_size)
        header, origin, _ = self._form
        flags, end = _PAGE_END.unpack_from(page, header - _PAGE_END.size)
        has_number = int.from_bytes(page[:8], "little") == number
        is_in_bounds = header <= origin + end <= len(page)
        if not (has_number and is_in_bounds) or flags & _KINDS not in (_BRANCH, _LEAF):
            raise ValueError
        return flags & _KINDS, (origin + end - header) // 2, page

    def _node(self, index: int) -> bytes:
        leaf = bisect.bisect_right(self._starts, index) - 1
        return self._node_of(self._page(self._leaves[leaf])[2], index - self._starts[leaf])

    def _node_of(self, page: bytes, slot: int) -> bytes:
        """Return a page from the start of one of its nodes to its end."""
        (offset,) = struct.unpack_from("<H", page, self._form.header + 2 * slot)
        return page[self._form.origin + offset :]


def write(folder: Path, records: Iterable[tuple[bytes, bytes]]) -> None:
    """Write a new LMDB from keys and values. The keys have to be in rising order."""
    with replacing(folder / DATA_FILE) as partial:
        try:
            with lmdb.open(str(partial), subdir=False, lock=False, sync=False) as environment:
                pending = []
                size = 0
                for record in records:
                    pending.append(record)
                    size += 2 * sum(map(len, record)) + 64  # pages may be half empty
                    if len(pending) == _RECORDS_PER_COMMIT:
                        _commit(environment, pending, size)
                _commit(environment, pending, size)
        except lmdb.Error as error:
            # Before its version 3, the library gives the system's error only in words.
            codes = (code for code in errno.errorcode if str(error).endswith(os.strerror(code)))
            code = next(codes, None)
            raise (OSError(code, str(error)) if code else OSError(str(error))) from error


def _commit(environment: lmdb.Environment, records: list[tuple[bytes, bytes]], size: int) -> None:
    environment.set_mapsize(2 * size + (1 << 26))
    with environment.begin(write=True) as transaction:
        transaction.cursor().putmulti(records, append=True)
    records.clear()
