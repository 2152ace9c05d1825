"""From a feed's `source` to its store."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from netwright.data.containers import csv, idx, leveldb, lmdb, npy
from netwright.data.datasets import named
from netwright.data.datasets.arrays import open_csv, open_idx, open_numpy
from netwright.data.datasets.base import Selection, Store
from netwright.data.datasets.boxes import BoxStore
from netwright.data.datasets.faults import readable, report
from netwright.data.datasets.images import (
    PictureStore,
    bare_entries,
    folder_entries,
    list_entries,
    word_entries,
)
from netwright.data.datasets.records import DatumStore, Hdf5Store, KvFileStore, RecordIoStore
from netwright.data.images.decoding import SUFFIXES
from netwright.findings import Finding, InputError, Place, refusal
from netwright.formats.mxnet import recordio
from netwright.formats.singa import kvfile
from netwright.io import hdf5
from netwright.io.files import read_bytes, read_text, require
from netwright.io.paths import DATASET_PREFIX, Finder
from netwright.spec.feed import Feed, StoreFormat

_OPENERS: dict[StoreFormat, Callable[[Path, Feed], Store]] = {
    "csv": open_csv,
    "idx": open_idx,
    "kvfile": KvFileStore,
    "leveldb": DatumStore,
    "lmdb": DatumStore,
    "numpy": open_numpy,
    "recordio": RecordIoStore,
}
_LAST_LINES = 40
"""Those that tell what kind of text a source is."""


def open_store(
    feed: Feed,
    classes: Sequence[str] = (),
    path_map: Mapping[str, str] | None = None,
    findings: list[Finding] | None = None,
) -> Store:
    """Given `findings`, the faults of single lines go there, and the store opens without them."""
    if not feed.source:
        raise no_source(feed)
    known_classes = feed.label_words
    if feed.source.startswith(DATASET_PREFIX):
        feed, known_classes = named.locate(feed)
    path = require(Path(feed.source), feed.at("source"))

    found: list[Finding] = []
    try:
        store = _opened(path, feed, classes, path_map or {}, found)
    except InputError as error:
        raise InputError(*found, *error.findings) from None
    if not len(store):
        report(found, None)
        raise refusal("empty-data", "it holds no records", Place(path))
    report(found, findings)
    store.classes = store.classes or known_classes
    return store


def _opened(
    path: Path,
    feed: Feed,
    classes: Sequence[str],
    path_map: Mapping[str, str],
    found: list[Finding],
) -> Store:
    kind = format_of(feed)
    if kind not in ("folder", "list"):
        if feed.boxes or feed.label_words:
            message = f"boxes and label_words need a list or a folder of pictures, not {kind}"
            raise refusal("bad-value", message, feed.at("source"))
        finder = Finder(path_map, path.parent)
        store = Hdf5Store(path, feed, finder) if kind == "hdf5" else _OPENERS[kind](path, feed)
        if feed.skip_bad and store.labels is None:
            return Selection(store, readable(path, store.record, len(store), found))
        return store

    path_map = {} if kind == "folder" else path_map
    if feed.boxes:
        return BoxStore(path, bare_entries(path), feed, classes, path_map, found)
    if feed.label_words:
        entries = (
            word_entries(path, feed.label_words, found) if feed.labelled else bare_entries(path)
        )
    elif kind == "folder":
        entries = folder_entries(path)
    else:
        entries = list_entries(path, labelled=feed.labelled, findings=found)
    return PictureStore(path, entries, feed, classes, path_map, found)


def no_source(feed: Feed, phase: str = "PHASE") -> InputError:
    fix = f"give Darknet's .data file with --data FILE, or --set data.{phase}.source=PATH"
    return refusal(
        "missing-data", f"no data is named for '{feed.name}'", feed.at("source"), fix=fix
    )


def format_of(feed: Feed) -> StoreFormat:
    path = Path(feed.source)
    if feed.format == "list" and path.is_dir():  # a setting has replaced the list
        return "folder"
    if feed.format != "auto":
        return feed.format
    if path.is_dir():
        return (
            "lmdb" if lmdb.recognises(path) else "leveldb" if leveldb.recognises(path) else "folder"
        )
    start = read_bytes(path, 16)
    if start.startswith(npy.MAGICS):
        return "numpy"
    if start.startswith(recordio.MAGIC):
        return "recordio"
    if start.startswith(hdf5.MAGIC):
        return "hdf5"
    if idx.recognises(start):
        return "idx"
    if kvfile.recognises(start):
        return "kvfile"
    if feed.boxes or feed.label_words:
        return "list"
    last = read_text(path).rstrip(",;\t \n").rsplit("\n", _LAST_LINES)[-_LAST_LINES:]
    rows = [line.strip() for line in last if line.strip(",;\t ")]
    if rows and all(row.lower().endswith((".h5", ".hdf5")) for row in rows):
        return "hdf5"
    names_pictures = any(suffix in row.lower() for row in rows for suffix in SUFFIXES)
    return "csv" if csv.recognises(path, rows) and not names_pictures else "list"
