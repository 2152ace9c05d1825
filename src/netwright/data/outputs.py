"""Writing records: a whole store, or what a `write` layer receives."""

import itertools
import math
from collections.abc import Iterable
from pathlib import Path

import cv2
import numpy as np

from netwright.data.pictures import picture_shape
from netwright.data.store import Store
from netwright.formats import hdf5, lmdb
from netwright.formats.caffe.wire import Datum
from netwright.formats.files import all_or_none, replacing, write_text, writing
from netwright.formats.mxnet import recordio
from netwright.formats.singa import kvfile
from netwright.spec.findings import refusal
from netwright.spec.layers.routing import Write
from netwright.spec.types import Array


def pack_kvfile(store: Store, indices: Iterable[int], path: Path) -> None:
    with replacing(path) as partial, partial.open("wb") as file:
        for position, index in enumerate(indices):
            values, label = store.record(index)
            kvfile.append(file, f"{position:08d}", values, int(label), shape=True)


def pack_lmdb(store: Store, indices: Iterable[int], folder: Path) -> None:
    def entry(position: int, index: int) -> tuple[bytes, bytes]:
        values, label = store.record(index)
        channels, height, width = *(*values.shape, 1, 1)[:2], math.prod(values.shape[2:])
        datum = Datum(channels=channels, height=height, width=width, label=int(label))
        if values.dtype == np.uint8:
            datum.data = values.tobytes()
        else:
            datum.float_data.extend(values.ravel().tolist())
        return b"%010d" % position, datum.SerializeToString()

    lmdb.write(folder, itertools.starmap(entry, enumerate(indices)))


def pack_recordio(store: Store, indices: Iterable[int], path: Path) -> None:
    """As PNG files, which lose nothing, with an `.idx` beside them."""
    lines = []
    with all_or_none(), replacing(path) as partial, partial.open("wb") as file:
        for position, index in enumerate(indices):
            values, label = store.record(index)
            if values.dtype != np.uint8 or (shape := picture_shape(values.shape)) is None:
                place, record = store.locate(index)
                raise refusal(
                    "bad-record", f"{record} is no picture of bytes, as RecordIO needs", place
                )
            lines.append(f"{position}\t{file.tell()}\n")
            pixels = values.reshape(shape).transpose(1, 2, 0)[..., ::-1]
            recordio.append_picture(
                file, position, label, cv2.imencode(".png", pixels)[1].tobytes()
            )
        write_text(path.with_suffix(".idx"), "".join(lines))


PACKERS = {"kvfile": pack_kvfile, "lmdb": pack_lmdb, "recordio": pack_recordio}


class Sink:
    """The file of a `write` layer."""

    def __init__(self, layer: Write, path: Path) -> None:
        self._format, self._path, self._count = layer.format, path, 0

    def add(self, values: Array, labels: Array | None = None) -> None:
        if self._format == "hdf5":
            arrays = {"data": values} | ({} if labels is None else {"label": labels})
            hdf5.append(self._path, arrays, anew=not self._count)
            self._count += len(values)
            return
        with writing(self._path), self._path.open("ab" if self._count else "wb") as file:
            for index, row in enumerate(values.reshape(len(values), -1)):
                label = None if labels is None else int(labels.flat[index])
                if self._format == "kvfile":
                    kvfile.append(file, str(self._count), row, label, shape=False)
                else:
                    cells = [] if label is None else [str(label)]
                    cells += [f"{value:.6f}" for value in row.tolist()]
                    file.write(f"{','.join(cells)}\n".encode())
                self._count += 1
