"""Writing records: a whole store, or what a `write` layer receives."""

from collections.abc import Iterable
from pathlib import Path

from netwright.data.store import Store
from netwright.formats.files import replacing, writing
from netwright.formats.singa import kvfile
from netwright.spec.layers.routing import Write
from netwright.spec.types import Array


def pack(store: Store, indices: Iterable[int], path: Path) -> None:
    """Copy records into a kvfile."""
    with replacing(path) as partial, partial.open("wb") as file:
        for position, index in enumerate(indices):
            values, label = store.record(index)
            kvfile.append(file, f"{position:08d}", values, int(label), shape=True)


class Sink:
    """The file of a `write` layer."""

    def __init__(self, layer: Write, path: Path) -> None:
        self._format, self._path, self._count = layer.format, path, 0

    def add(self, values: Array, labels: Array | None = None) -> None:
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
