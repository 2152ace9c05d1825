"""Datasets in the binary formats of other frameworks."""

import bisect
import functools
import itertools
import math
import os
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from netwright.data.containers import leveldb, lmdb
from netwright.data.datasets.base import Dataset
from netwright.data.datasets.faults import first_readable
from netwright.data.images import decoding
from netwright.data.images.resizing import as_sample
from netwright.findings import InputError, Location, input_error, note, suggestion
from netwright.formats.caffe.wire import Datum
from netwright.formats.mxnet.recordio import RecordFile
from netwright.formats.singa.kvfile import KvFile
from netwright.io import hdf5
from netwright.io.files import read_lines, require
from netwright.io.paths import Finder
from netwright.spec.data_source import DataSource
from netwright.spec.types import Array, shape_text

_OPEN_FILES = 64
"""The most files of an HDF5 list that stay open. Each has caches, and uses a file descriptor."""


class KvFileDataset(Dataset):
    """SINGA's records in a kvfile."""

    def __init__(self, path: Path, data_source: DataSource) -> None:
        self.path = path
        self._file = KvFile(path)
        self.shape = data_source.shape or ()
        if data_source.shape is None and len(self):
            values, _, stated = self._file.read(0)
            if stated and (min(stated) < 1 or math.prod(stated) != values.size or stated[8:]):
                message = (
                    f"its {values.size} values do not fill its shape, {shape_text(stated[:9])}"
                )
                raise input_error(
                    "bad-record", f"{self._file.describe(0)}: {message}", Location(path)
                )
            self.shape = (1, *stated) if len(stated) == 2 else stated or values.shape

    def __len__(self) -> int:
        return len(self._file)

    def sample(self, index: int) -> tuple[Array, float]:
        values, label, _ = self._file.read(index)
        return self.reshaped(index, values), label

    def locate(self, index: int) -> tuple[Location, str]:
        return Location(self.path), self._file.describe(index)


class DatumDataset(Dataset):
    """Caffe's records, in an LMDB or a LevelDB: bytes, floats, or an image file each."""

    def __init__(self, path: Path, data_source: DataSource) -> None:
        self.path = path
        self._data_source = data_source
        self._database = lmdb.Database(path) if lmdb.recognises(path) else leveldb.Database(path)
        self.shape = data_source.shape or (
            first_readable(self.sample, len(self))[0].shape if len(self) else ()
        )
        self._data_source = data_source.with_changes(shape=self.shape)

    def __len__(self) -> int:
        return len(self._database)

    def sample(self, index: int) -> tuple[Array, float]:
        datum = self._datum(index)
        if datum.encoded:
            if (image := decoding.decoded(datum.data, self._data_source.decoding)) is None:
                raise self._damaged(index, "holds no image that can be decoded")
            values = as_sample(image, self._data_source)
        else:
            values = self._raw_values(index, datum)
        source = self._data_source
        keeps_size = source.shape is None or (source.resize == "none" and source.crop)
        return values if keeps_size else self.reshaped(index, values), datum.label

    def label(self, index: int) -> float:
        return float(self._datum(index).label)

    def encoded(self, index: int) -> bytes | None:
        datum = self._datum(index)
        return datum.data if datum.encoded else None

    def _datum(self, index: int) -> Any:
        try:
            return Datum.FromString(self._database.value(index))
        except (DecodeError, ValueError):
            raise self._damaged(index, "is no Datum") from None

    def _raw_values(self, index: int, datum: Any) -> Array:
        flat = np.frombuffer(datum.data, np.uint8) if datum.data else np.float32(datum.float_data)
        try:
            values: Array = flat.reshape(datum.channels, datum.height, datum.width)
        except ValueError:
            raise self._damaged(index, "is no Datum, or does not fill its shape") from None
        if not values.size:
            raise self._damaged(index, "is empty")
        return values

    def locate(self, index: int) -> tuple[Location, str]:
        key = self._database.key(index).decode(errors="replace")
        return Location(self.path), f"record {index} (key {key:.60})"

    def _damaged(self, index: int, problem: str) -> InputError:
        location, record = self.locate(index)
        return input_error("bad-record", f"{record} {problem}", location)


class RecordIoDataset(Dataset):
    """MXNet's image files with their labels. Of several labels, the first is taken."""

    def __init__(self, path: Path, data_source: DataSource) -> None:
        self.path = path
        self._file = RecordFile(path)
        self._data_source = data_source
        if len(self) and (count := len(self._file.image(0)[1])) > 1:
            note(
                "no-effect",
                f"its records have {count} labels, and the first is used",
                Location(path),
            )
        self.shape = data_source.shape or (
            first_readable(self.sample, len(self))[0].shape if len(self) else ()
        )
        self._data_source = data_source.with_changes(shape=self.shape)

    def __len__(self) -> int:
        return len(self._file)

    def sample(self, index: int) -> tuple[Array, float]:
        data, labels = self._file.image(index)
        if (image := decoding.decoded(data, self._data_source.decoding)) is None:
            raise self._file.damaged(index, "holds no image that can be decoded")
        return as_sample(image, self._data_source), labels[0]

    def label(self, index: int) -> float:
        return self._file.image(index)[1][0]

    def encoded(self, index: int) -> bytes:
        return self._file.image(index)[0]

    def locate(self, index: int) -> tuple[Location, str]:
        return Location(self.path), self._file.describe(index)


class Hdf5Dataset(Dataset):
    """The rows of the HDF5 datasets that are named like the data source's values and labels.

    They are in one file, or in the files that a list names.
    """

    def __init__(self, path: Path, data_source: DataSource, finder: Finder) -> None:
        self.path = path
        names = [data_source.name, data_source.label_name][: 1 + data_source.labelled]
        self._files = [path]
        if not hdf5.recognises(path):
            lines = read_lines(path)
            self._files = [require(finder.find(text), Location(path, line)) for line, text in lines]
        self._datasets = functools.lru_cache(_OPEN_FILES)(functools.partial(_datasets, names=names))
        shapes = [self._datasets(file)[0].shape for file in self._files]
        self._starts = [0, *itertools.accumulate(shape[0] for shape in shapes)]
        stored_shape = shapes[0][1:] if shapes else ()
        self.shape = stored_shape if data_source.shape is None else data_source.shape

    def __len__(self) -> int:
        return self._starts[-1]

    def sample(self, index: int) -> tuple[Array, float]:
        number, row = self._row(index)
        with hdf5.blamed(file := self._files[number]):
            values, *label = (np.asarray(dataset[row]) for dataset in self._datasets(file))
        return self.reshaped(index, values), float(label[0].flat[0]) if label else 0

    def locate(self, index: int) -> tuple[Location, str]:
        number, row = self._row(index)
        return Location(self._files[number]), f"row {row}"

    def _row(self, index: int) -> tuple[int, int]:
        """Return the number of the file that holds a sample, and its row there."""
        number = bisect.bisect_right(self._starts, index) - 1
        return number, index - self._starts[number]


def _datasets(path: Path, names: list[str]) -> list[Array]:
    """Open the HDF5 datasets of these names, and refuse them unless each row has a label."""
    file = hdf5.opened(path)
    with hdf5.blamed(path):
        for name in names:
            dataset = file.get(name)
            if not getattr(dataset, "shape", ()) or dataset.dtype.kind not in "biuf":
                message = f"it has no dataset '{name}' with rows of numbers"
                fix = suggestion(name, map(os.fsdecode, file))
                raise input_error("bad-record", message, Location(path), fix=fix)
        values, *labels = datasets = [file[name] for name in names]
        hdf5.require_readable(path, datasets, by_row=True)
    if labels and labels[0].size != len(values):
        message = f"its {len(values)} rows need a label each, not {shape_text(labels[0].shape)}"
        raise input_error("bad-record", message, Location(path))
    return datasets
