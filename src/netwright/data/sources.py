"""From a feed's `source` to its store."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from netwright.data import datasets
from netwright.data.array_stores import NUMPY_MAGICS, open_csv, open_idx, open_numpy
from netwright.data.picture_stores import PictureStore, folder_entries, list_entries
from netwright.data.pictures import SUFFIXES
from netwright.data.record_stores import DatumStore, Hdf5Store, KvFileStore, RecordIoStore
from netwright.data.store import Store
from netwright.formats import hdf5, idx, leveldb, lmdb
from netwright.formats.files import read_bytes, read_lines, require
from netwright.formats.mxnet import recordio
from netwright.formats.paths import DATASET_PREFIX, Finder
from netwright.formats.singa import kvfile
from netwright.spec.feed import Feed, StoreFormat
from netwright.spec.findings import InputError, Place, refusal

_OPENERS: dict[StoreFormat, Callable[[Path, Feed], Store]] = {
    "csv": open_csv,
    "idx": open_idx,
    "kvfile": KvFileStore,
    "leveldb": DatumStore,
    "lmdb": DatumStore,
    "numpy": open_numpy,
    "recordio": RecordIoStore,
}


def open_store(
    feed: Feed, classes: Sequence[str] = (), path_map: Mapping[str, str] | None = None
) -> Store:
    if not feed.source:
        raise no_source(feed)
    known_classes: tuple[str, ...] = ()
    if feed.source.startswith(DATASET_PREFIX):
        feed, known_classes = datasets.locate(feed)
    path = require(Path(feed.source), feed.at("source"))

    match format_of(feed):
        case "folder":
            store: Store = PictureStore(path, folder_entries(path), feed, classes, {})
        case "list":
            entries = list_entries(path, labelled=feed.labelled)
            store = PictureStore(path, entries, feed, classes, path_map or {})
        case "hdf5":
            store = Hdf5Store(path, feed, Finder(path_map or {}, path.parent))
        case other:
            store = _OPENERS[other](path, feed)
    if not len(store):
        raise refusal("empty-data", "it holds no records", Place(path))
    store.classes = store.classes or known_classes
    return store


def no_source(feed: Feed, phase: str = "PHASE") -> InputError:
    fix = f"give Darknet's .data file with --data FILE, or --set data.{phase}.source=PATH"
    return refusal(
        "missing-data", f"no data is named for '{feed.name}'", feed.at("source"), fix=fix
    )


def format_of(feed: Feed) -> StoreFormat:
    path = Path(feed.source)
    if feed.format != "auto":
        return feed.format
    if path.is_dir():
        return (
            "lmdb" if lmdb.recognises(path) else "leveldb" if leveldb.recognises(path) else "folder"
        )
    start = read_bytes(path, 16)
    if start.startswith(NUMPY_MAGICS):
        return "numpy"
    if start.startswith(recordio.MAGIC):
        return "recordio"
    if start.startswith(hdf5.MAGIC):
        return "hdf5"
    if idx.recognises(start):
        return "idx"
    if kvfile.recognises(start):
        return "kvfile"
    rows = [line for _, line in read_lines(path) if line.strip(",;\t ")][-20:]
    if rows and all(row.endswith((".h5", ".hdf5")) for row in rows):
        return "hdf5"
    numbers = [row for row in rows if set(row) <= set('0123456789+-\N{MINUS SIGN}.eE,;|\t "')]
    names_pictures = any(suffix in row.lower() for row in rows for suffix in SUFFIXES)
    is_table = 3 * len(numbers) >= len(rows) > 0 or path.suffix in (".csv", ".tsv")
    return "csv" if is_table and not names_pictures else "list"
