"""Stores in the binary formats of other frameworks."""

from pathlib import Path

from netwright.data.store import Store
from netwright.formats.singa.kvfile import KvFile
from netwright.spec.feed import Feed
from netwright.spec.findings import Place
from netwright.spec.types import Array


class KvFileStore(Store):
    def __init__(self, path: Path, feed: Feed) -> None:
        self.path, self._file = path, KvFile(path)
        self.shape = feed.shape or ()
        if feed.shape is None and len(self):
            values, _, stated = self._file.read(0)
            self.shape = (1, *stated) if len(stated) == 2 else stated or values.shape

    def __len__(self) -> int:
        return len(self._file)

    def record(self, index: int) -> tuple[Array, float]:
        values, label, _ = self._file.read(index)
        return self.reshaped(index, values), label

    def locate(self, index: int) -> tuple[Place, str]:
        return Place(self.path), self._file.describe(index)
