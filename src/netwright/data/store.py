"""What every source of records offers."""

import math
from abc import ABC, abstractmethod
from pathlib import Path

import numpy as np

from netwright.spec.findings import InputError, Place, refusal
from netwright.spec.types import Array, Shape, shape_text


class Store(ABC):
    """Records of one shape that can be read in any order, from any thread."""

    path: Path
    shape: Shape
    classes: tuple[str, ...] = ()
    """The names of its labels, if it knows them."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def record(self, index: int) -> tuple[Array, float]:
        """Values, channels first, and a label, which is 0 where there is none."""

    def read(self, indices: Array) -> tuple[Array, Array]:
        values, labels = zip(*map(self.record, indices.tolist()), strict=True)
        return np.stack(values), np.array(labels, np.float32)

    def locate(self, index: int) -> tuple[Place, str]:
        """Where a record is, and what to call it in a message."""
        return Place(self.path), f"record {index}"

    def reshaped(self, index: int, values: Array) -> Array:
        if values.size != math.prod(self.shape):
            raise self.wrong_shape(index, values.shape)
        return values.reshape(self.shape)

    def wrong_shape(self, index: int, shape: Shape) -> InputError:
        place, record = self.locate(index)
        message = (
            f"{record} has {shape_text(shape)} values, but the job's shape is "
            f"{shape_text(self.shape)} ({math.prod(self.shape)} values)"
        )
        return refusal("shape-mismatch", message, place)
