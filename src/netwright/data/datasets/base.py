"""What every source of records offers."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from netwright.findings import InputError, Location, input_error
from netwright.spec.types import Array, Shape, shape_text


class Dataset(ABC):
    """Records of one shape that can be read in any order, from any thread."""

    path: Path
    shape: Shape
    classes: tuple[str, ...] = ()
    """The names of its labels, if it knows them."""
    labels: Array | None = None
    """Of all records, if it holds them in memory."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def record(self, index: int) -> tuple[Array, float]:
        """Values, channels first, and a label, which is 0 where there is none."""

    def label(self, index: int) -> float:
        """With no more work than it takes."""
        return self.record(index)[1] if self.labels is None else float(self.labels[index])

    def image(self, index: int) -> Array:
        """H x W x C, with the records' channels, at the size that it is stored in."""
        return self.as_image(self.record(index)[0])

    @staticmethod
    def as_image(record: Array) -> Array:
        """In a layout and a type that OpenCV takes."""
        dtype = np.uint8 if record.dtype == np.uint8 else np.float32
        return np.ascontiguousarray(record.transpose(1, 2, 0), dtype)

    def encoded(self, index: int) -> bytes | None:
        """The image file that a record is decoded from, if any."""
        return None

    def read(self, indices: Array) -> tuple[Array, Array]:
        values, labels = zip(*map(self.record, indices.tolist()), strict=True)
        return np.stack(values), np.array(labels, np.float32)

    def locate(self, index: int) -> tuple[Location, str]:
        """Where a record is, and what to call it in a message."""
        return Location(self.path), f"record {index}"

    def reshaped(self, index: int, values: Array) -> Array:
        if values.size != math.prod(self.shape):
            raise self.wrong_shape(index, values.shape)
        return values.reshape(self.shape)

    def wrong_shape(self, index: int, shape: Shape) -> InputError:
        location, record = self.locate(index)
        message = (
            f"{record} has {shape_text(shape)} values, but the job's shape is "
            f"{shape_text(self.shape)} ({math.prod(self.shape)} values)"
        )
        return input_error("shape-mismatch", message, location)


class Selection(Dataset):
    """Some records of another store."""

    def __init__(self, whole: Dataset, indices: Sequence[int]) -> None:
        self.path, self.shape, self.classes = whole.path, whole.shape, whole.classes
        self._whole, self._indices = whole, indices

    def __len__(self) -> int:
        return len(self._indices)

    def record(self, index: int) -> tuple[Array, float]:
        return self._whole.record(self._indices[index])

    def label(self, index: int) -> float:
        return self._whole.label(self._indices[index])

    def encoded(self, index: int) -> bytes | None:
        return self._whole.encoded(self._indices[index])

    def locate(self, index: int) -> tuple[Location, str]:
        return self._whole.locate(self._indices[index])
