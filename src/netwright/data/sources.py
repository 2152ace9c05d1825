"""From a feed's `source` to its store."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from netwright.data import datasets
from netwright.data.array_stores import open_csv, open_idx, open_numpy
from netwright.data.picture_stores import PictureStore, folder_entries, list_entries
from netwright.data.record_stores import KvFileStore
from netwright.data.store import Store
from netwright.formats import idx
from netwright.formats.files import exists, read_bytes, read_lines, require
from netwright.formats.paths import DATASET_PREFIX
from netwright.formats.singa import kvfile
from netwright.spec.document import validate
from netwright.spec.feed import Feed, StoreFormat
from netwright.spec.findings import Place, refusal
from netwright.spec.job import Job

_OPENERS: dict[StoreFormat, Callable[[Path, Feed], Store]] = {
    "csv": open_csv,
    "idx": open_idx,
    "kvfile": KvFileStore,
    "numpy": open_numpy,
}


def open_store(
    feed: Feed, classes: Sequence[str] = (), path_map: Mapping[str, str] | None = None
) -> Store:
    known_classes: tuple[str, ...] = ()
    if feed.source.startswith(DATASET_PREFIX):
        feed, known_classes = datasets.locate(feed)
    path = require(Path(feed.source), feed.at("source"))

    match format_of(path) if feed.format == "auto" else feed.format:
        case "folder":
            store: Store = PictureStore(path, folder_entries(path), feed, classes, {})
        case "list":
            entries = list_entries(path, labelled=feed.labelled)
            store = PictureStore(path, entries, feed, classes, path_map or {})
        case other:
            store = _OPENERS[other](path, feed)
    if not len(store):
        raise refusal("empty-data", "it holds no records", Place(path))
    store.classes = store.classes or known_classes
    return store


def format_of(path: Path) -> StoreFormat:
    if path.is_dir():
        return "folder"
    start = read_bytes(path, 16)
    if start.startswith((b"\x93NUMPY", b"PK\x03\x04")):
        return "numpy"
    if idx.recognises(start):
        return "idx"
    if kvfile.recognises(start):
        return "kvfile"
    rows = [line for _, line in read_lines(path) if line.strip(",;\t ")][-20:]
    numeric = [row for row in rows if set(row) <= set('0123456789+-\N{MINUS SIGN}.eE,;|\t "')]
    return "csv" if 3 * len(numeric) >= len(rows) > 0 else "list"


def completed(job: Job) -> Job:
    """The job with what it leaves to its data: the shape of the records and the class names."""
    classes = job.classes
    for feed in job.feeds("train")[:1]:
        if feed.source.startswith(DATASET_PREFIX):
            classes = classes or datasets.classes_of(feed)
        elif (
            not classes and feed.format in ("auto", "folder", "list") and exists(Path(feed.source))
        ):
            named = format_of(Path(feed.source)) in ("folder", "list")
            classes = open_store(feed, (), job.path_map).classes if named else ()

    shapes = {feed.name: feed.shape for feed in job.feeds("train") if feed.shape}

    def shaped(feed: Feed) -> Feed:
        if feed.shape:
            return feed
        if feed.name not in shapes:
            shapes[feed.name] = open_store(feed, classes, job.path_map).shape
        return validate(Feed, feed.but(shape=shapes[feed.name]).document())

    return job.with_feeds(shaped).but(classes=classes)
