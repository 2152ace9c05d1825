"""Preparing a dataset that no job describes yet: packing it, and measuring its mean."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from netwright.data.datasets import writers
from netwright.data.datasets.base import Dataset
from netwright.data.datasets.images import ImageDataset
from netwright.data.datasets.records import DatumDataset
from netwright.data.datasets.sources import open_dataset
from netwright.data.images import statistics
from netwright.findings import Location
from netwright.io.paths import Finder
from netwright.io.progress import tracked
from netwright.model import input_files, output_kinds
from netwright.model.overwriting import Destination, require_writable
from netwright.spec.data_source import DataSource
from netwright.spec.document import as_document, validate
from netwright.spec.types import Array, Shape


@dataclass(frozen=True)
class DatasetReader:
    """A dataset's source, and how its samples are to be read."""

    source: str
    size: Shape | None = None
    """The side, HxW or CxHxW to resize images to. By default it is the first image's size."""
    bgr: bool | None = None
    """The channel order. By default it is BGR for Caffe's formats, and otherwise RGB."""
    fields: Mapping[str, Any] = field(default_factory=dict)
    """Further fields of the data source, such as `resize`, `labels` and `root`."""
    path_map: Mapping[str, str] = field(default_factory=dict)

    def open(self, *, for_caffe: bool) -> Dataset:
        """Open the dataset. `for_caffe` says that the output is in one of Caffe's formats."""
        bgr = for_caffe if self.bgr is None else self.bgr
        fields = {"source": self.source, "channel_order": "bgr" if bgr else "rgb", **self.fields}
        dataset = self._open_with(fields)
        if isinstance(dataset, DatumDataset) and self.bgr is None:  # its records are BGR already
            fields["channel_order"] = "bgr"
            dataset = self._open_with(fields)
        if (size := self.size) is None:
            return dataset
        shape = size if len(size) == 3 else (_channels(dataset), size[0], size[-1])
        return self._open_with(fields | {"shape": shape})

    def files(self, dataset: Dataset) -> Iterator[Path]:
        """Yield the files that the dataset is read from, which no output may replace."""
        if labels := self.fields.get("labels"):
            yield Path(labels)
        yield from input_files.dataset_files(dataset, Finder(self.path_map, dataset.path.parent))

    def _open_with(self, fields: Mapping[str, Any]) -> Dataset:
        source = validate(DataSource, as_document(fields, Location()))
        return open_dataset(source, (), self.path_map)


def pack_dataset(
    reader: DatasetReader,
    out: Path,
    container: str | None = None,
    *,
    shuffle: bool | None = None,
    overwrite: bool = False,
) -> Dataset:
    """Copy a dataset into a kvfile, an LMDB or a RecordIO file, and return the one that was read.

    By default the container follows from the name of `out`, and only a folder is shuffled: Caffe
    and SINGA read in order, and a folder's images come class by class.
    """
    container = container or _container_for(out)
    dataset = reader.open(for_caffe=container == "lmdb")
    destinations = [Destination(out, output_kinds.PACKED[container])]
    if container == "recordio" and out.name:
        destinations.append(Destination(out.with_suffix(".idx"), output_kinds.RECORDIO_INDEX))
    require_writable(destinations, reader.files(dataset), overwrite=overwrite)

    if shuffle is None:
        shuffle = isinstance(dataset, ImageDataset) and dataset.path.is_dir()
    order = np.arange(len(dataset))
    if shuffle:
        np.random.default_rng(0).shuffle(order)
    writers.PACKERS[container](dataset, tracked(order.tolist(), "packing"), out)
    return dataset


class DatasetMean(NamedTuple):
    """The statistics of a whole dataset."""

    samples: int
    image: Array
    """The mean of the samples, in their shape."""
    channel_means: Array
    channel_stds: Array


def measure_mean(reader: DatasetReader, out: Path | None, *, overwrite: bool) -> DatasetMean:
    """Measure a dataset's mean, having first checked that it can be written to `out`."""
    dataset = reader.open(for_caffe=out is not None and out.suffix == ".binaryproto")
    if out:
        destination = Destination(out, output_kinds.mean_file(out.suffix, dataset.shape))
        require_writable([destination], reader.files(dataset), overwrite=overwrite)
    indices = tracked(range(len(dataset)), "reading")
    return DatasetMean(len(dataset), *statistics.measure(dataset, indices))


def _container_for(out: Path) -> str:
    if out.name.lower().endswith("lmdb"):
        return "lmdb"
    return "recordio" if out.suffix == ".rec" else "kvfile"


def _channels(dataset: Dataset) -> int:
    """Return the number of channels. Image files have 3 if any of a spread of them has colour."""
    if not isinstance(dataset, ImageDataset):
        return math.prod(dataset.shape[:-2])
    spread = range(0, len(dataset), max(len(dataset) // 32, 1))
    return 3 if any(dataset.decode(index).ndim == 3 for index in spread) else 1
