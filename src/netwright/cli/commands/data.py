"""`data pack`, `data mean` and `data get`."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from netwright.cli.options import Common, Records, sizes
from netwright.cli.output import Output
from netwright.data.datasets import named, writers
from netwright.data.datasets.base import Store
from netwright.data.datasets.images import PictureStore
from netwright.data.datasets.records import DatumStore
from netwright.data.datasets.sources import open_store
from netwright.data.images import statistics
from netwright.findings import Place, refusal
from netwright.io.paths import DATASET_PREFIX, Finder
from netwright.io.progress import tracked
from netwright.model import input_files, output_kinds
from netwright.model.overwriting import Destination, require_writable
from netwright.spec.document import as_document, validate
from netwright.spec.feed import Feed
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
    store = _open(source, records, common, for_caffe=format_ == "lmdb")
    destinations = [Destination(out, output_kinds.PACKED[format_])]
    if format_ == "recordio" and out.name:
        destinations.append(Destination(out.with_suffix(".idx"), output_kinds.RECORDIO_INDEX))
    require_writable(destinations, _read_files(store, records, common), overwrite=overwrite)
    order = np.arange(len(store))
    # Caffe and SINGA read in order, and a folder's pictures come class by class.
    if (isinstance(store, PictureStore) and store.path.is_dir()) if shuffle is None else shuffle:
        np.random.default_rng(0).shuffle(order)
    writers.PACKERS[format_](store, tracked(order.tolist(), "packing"), out)
    output.results.update(file=out, records=len(store), shape=store.shape, classes=store.classes)
    output.say(f"Wrote {len(store):,} records of {shape_text(store.shape)} to {out}")
    if store.classes:
        output.say("Labels: " + ", ".join(f"{i} {name}" for i, name in enumerate(store.classes)))


def mean(
    output: Output,
    source: str,
    out: Path | None,
    records: Records,
    common: Common,
    *,
    overwrite: bool,
) -> None:
    store = _open(source, records, common, for_caffe=bool(out and out.suffix == ".binaryproto"))
    if out:
        destination = Destination(out, output_kinds.mean_file(out.suffix, store.shape))
        require_writable([destination], _read_files(store, records, common), overwrite=overwrite)
    picture, means, deviations = statistics.measure(store, tracked(range(len(store)), "reading"))
    output.results.update(
        file=out, records=len(store), mean=means.tolist(), std=deviations.tolist()
    )
    output.say(f"Over {len(store):,} records of {shape_text(store.shape)}, per channel:")
    for name, values in (("mean", means), ("std", deviations)):
        output.say(f"  {name}: [{', '.join(f'{value:.5g}' for value in values)}]")
    if out:
        statistics.write_mean(out, picture)
        output.say(f"Wrote the mean record to {out}")


def get(output: Output, name: str) -> None:
    output.results["folder"] = folder = named.get(name, lambda url: output.say(f"Getting {url}"))
    sources = " and ".join(f"{DATASET_PREFIX}{name}/{p}" for p in named.DATASETS[name].parts)
    output.say(f"{name} is in {folder}\nA job reads it as {sources}")


def _read_files(store: Store, records: Records, common: Common) -> Iterator[Path]:
    yield from filter(None, [records.labels])
    yield from input_files.dataset_files(store, Finder(common.path_map, store.path.parent))


def _open(source: str, records: Records, common: Common, *, for_caffe: bool) -> Store:
    is_bgr = for_caffe if records.bgr is None else records.bgr
    fields = {
        "source": source,
        "resize": records.resize,
        "channel_order": "bgr" if is_bgr else "rgb",
        "labels": records.labels,
        "root": records.root,
        **{key.removeprefix("data."): x for key, x in common.settings.items() if key != "path_map"},
    }

    def opened(shape: Sequence[int] | None) -> Store:
        document = as_document(fields | ({"shape": shape} if shape else {}), Place())
        return open_store(validate(Feed, document), (), common.path_map)

    store = opened(None)
    if isinstance(store, DatumStore) and records.bgr is None:  # its raw records are BGR already
        fields["channel_order"] = "bgr"
        store = opened(None)
    if records.size is None:
        return store
    size = sizes("--size", records.size)
    if len(size) > 3:
        raise refusal("bad-option", "expected SIDE, HxW or CxHxW", Place("--size"))
    channels = _channels(store) if isinstance(store, PictureStore) else math.prod(store.shape[:-2])
    return opened(size if len(size) == 3 else (channels, size[0], size[-1]))


def _channels(store: PictureStore) -> int:
    """3 if any of a spread of its pictures has colour."""
    spread = range(0, len(store), max(len(store) // 32, 1))
    return 3 if any(store.decode(index).ndim == 3 for index in spread) else 1
