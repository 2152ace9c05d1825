"""The files that a job reads, which no output may replace."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from netwright.data.containers import lmdb
from netwright.data.datasets.base import Store
from netwright.data.datasets.boxes import BoxStore
from netwright.data.datasets.images import PictureStore
from netwright.data.datasets.records import Hdf5Store
from netwright.data.datasets.sources import open_store
from netwright.findings import InputError, listening
from netwright.io import hdf5
from netwright.io.files import read_lines
from netwright.io.paths import Finder
from netwright.spec.feed import Feed
from netwright.spec.job import Job
from netwright.spec.types import PHASES

_DATABASE_FILES = lmdb.DATA_FILE, "CURRENT", "MANIFEST-*", "*.ldb", "*.log", "*.sst"


def config_files(job: Job) -> Iterator[Path]:
    """Yield the files that the job and its layers are written in."""
    files = {job.at().file, *(layer.at().file for layer in job.layers)}
    return (Path(file) for file in files if file)


def named_files(job: Job) -> Iterator[Path]:
    """Yield the files that the job names: its weights, datasets, lists and statistics."""
    specs = job.preprocess, *_feeds(job)
    named = (getattr(spec, name) for spec in specs for name in spec.path_fields)
    return (Path(file) for file in (*job.weights, *named) if file and isinstance(file, str))


def all_files(job: Job) -> Iterator[Path]:
    """Yield every file that training reads, down to each image. This opens the datasets."""
    yield from config_files(job)
    yield from named_files(job)
    for feed in _feeds(job):
        if store := _opened(feed, job):
            yield from dataset_files(store, Finder(job.path_map, store.path.parent))


def dataset_files(store: Store, finder: Finder) -> Iterator[Path]:
    """Yield the files that a dataset consists of. `finder` finds those that a list names."""
    yield store.path
    if isinstance(store, BoxStore):
        yield from (labels.path for labels in store.label_files.values())
    if isinstance(store, PictureStore):
        yield from map(store.file, range(len(store)))
    elif store.path.is_dir():
        yield from (file for pattern in _DATABASE_FILES for file in store.path.glob(pattern))
    elif isinstance(store, Hdf5Store) and not hdf5.recognises(store.path):
        yield from (finder.find(line) for _, line in read_lines(store.path))


def _feeds(job: Job) -> list[Feed]:
    return [feed for phase in PHASES for feed in job.data.of(phase)]


def _opened(feed: Feed, job: Job) -> Store | None:
    """Open a dataset in silence: whoever reads its samples reports what is wrong with it."""
    with suppress(InputError), listening(lambda _: None):
        return open_store(feed.but(skip_bad=False), job.classes, job.path_map, [])
    return None
