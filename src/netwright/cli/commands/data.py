"""`data pack`, `data mean` and `data get`."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from netwright.cli.options import Common, Records, sizes
from netwright.cli.output import Output
from netwright.data.datasets import named, writers
from netwright.data.datasets.base import Dataset
from netwright.data.datasets.images import ImageDataset
from netwright.data.datasets.records import DatumDataset
from netwright.data.datasets.sources import open_dataset
from netwright.data.images import statistics
from netwright.findings import Location, input_error
from netwright.io.paths import DATASET_PREFIX, Finder
from netwright.io.progress import tracked
from netwright.model import input_files, output_kinds
from netwright.model.overwriting import Destination, require_writable
from netwright.spec.data_source import DataSource
from netwright.spec.document import as_document, validate
from netwright.spec.types import shape_text


def pack(
    output: Output,
    source: str,
    out: Path,
    format_: str | None,
    records: Records,
    shuffle: bool | None,
    common: Common,
    *,
    overwrite: bool,
) -> None:
    by_name = (
        "lmdb"
        if out.name.lower().endswith("lmdb")
        else "recordio"
        if out.suffix == ".rec"
        else "kvfile"
    )
    format_ = format_ or by_name
    dataset = _open(source, records, common, for_caffe=format_ == "lmdb")
    destinations = [Destination(out, output_kinds.PACKED[format_])]
    if format_ == "recordio" and out.name:
        destinations.append(Destination(out.with_suffix(".idx"), output_kinds.RECORDIO_INDEX))
    require_writable(destinations, _read_files(dataset, records, common), overwrite=overwrite)
    order = np.arange(len(dataset))
    # Caffe and SINGA read in order, and a folder's images come class by class.
    if (
        (isinstance(dataset, ImageDataset) and dataset.path.is_dir())
        if shuffle is None
        else shuffle
    ):
        np.random.default_rng(0).shuffle(order)
    writers.PACKERS[format_](dataset, tracked(order.tolist(), "packing"), out)
    output.results.update(
        file=out, records=len(dataset), shape=dataset.shape, classes=dataset.classes
    )
    output.say(f"Wrote {len(dataset):,} records of {shape_text(dataset.shape)} to {out}")
    if dataset.classes:
        output.say("Labels: " + ", ".join(f"{i} {name}" for i, name in enumerate(dataset.classes)))


def mean(
    output: Output,
    source: str,
    out: Path | None,
    records: Records,
    common: Common,
    *,
    overwrite: bool,
) -> None:
    dataset = _open(source, records, common, for_caffe=bool(out and out.suffix == ".binaryproto"))
    if out:
        destination = Destination(out, output_kinds.mean_file(out.suffix, dataset.shape))
        require_writable([destination], _read_files(dataset, records, common), overwrite=overwrite)
    image, means, deviations = statistics.measure(dataset, tracked(range(len(dataset)), "reading"))
    output.results.update(
        file=out, records=len(dataset), mean=means.tolist(), std=deviations.tolist()
    )
    output.say(f"Over {len(dataset):,} records of {shape_text(dataset.shape)}, per channel:")
    for name, values in (("mean", means), ("std", deviations)):
        output.say(f"  {name}: [{', '.join(f'{value:.5g}' for value in values)}]")
    if out:
        statistics.write_mean(out, image)
        output.say(f"Wrote the mean record to {out}")


def get(output: Output, name: str) -> None:
    output.results["folder"] = folder = named.get(name, lambda url: output.say(f"Getting {url}"))
    sources = " and ".join(f"{DATASET_PREFIX}{name}/{p}" for p in named.DATASETS[name].parts)
    output.say(f"{name} is in {folder}\nA job reads it as {sources}")


def _read_files(dataset: Dataset, records: Records, common: Common) -> Iterator[Path]:
    yield from filter(None, [records.labels])
    yield from input_files.dataset_files(dataset, Finder(common.path_map, dataset.path.parent))


def _open(source: str, records: Records, common: Common, *, for_caffe: bool) -> Dataset:
    is_bgr = for_caffe if records.bgr is None else records.bgr
    fields = {
        "source": source,
        "resize": records.resize,
        "channel_order": "bgr" if is_bgr else "rgb",
        "labels": records.labels,
        "root": records.root,
        **{key.removeprefix("data."): x for key, x in common.settings.items() if key != "path_map"},
    }

    def opened(shape: Sequence[int] | None) -> Dataset:
        document = as_document(fields | ({"shape": shape} if shape else {}), Location())
        return open_dataset(validate(DataSource, document), (), common.path_map)

    dataset = opened(None)
    if isinstance(dataset, DatumDataset) and records.bgr is None:  # its raw records are BGR already
        fields["channel_order"] = "bgr"
        dataset = opened(None)
    if records.size is None:
        return dataset
    size = sizes("--size", records.size)
    if len(size) > 3:
        raise input_error("bad-option", "expected SIDE, HxW or CxHxW", Location("--size"))
    channels = (
        _channels(dataset) if isinstance(dataset, ImageDataset) else math.prod(dataset.shape[:-2])
    )
    return opened(size if len(size) == 3 else (channels, size[0], size[-1]))


def _channels(dataset: ImageDataset) -> int:
    """3 if any of a spread of its images has colour."""
    spread = range(0, len(dataset), max(len(dataset) // 32, 1))
    return 3 if any(dataset.decode(index).ndim == 3 for index in spread) else 1
