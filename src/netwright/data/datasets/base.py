"""The interface that every dataset has."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from netwright.findings import InputError, Location, input_error
from netwright.spec.types import Array, Shape, shape_text


class Dataset(ABC):
    """Samples of one shape that can be read in any order, from any thread."""

    path: Path
    shape: Shape
    classes: tuple[str, ...] = ()
    """The names of the classes, if the dataset knows them."""
    labels: Array | None = None
    """The labels of all samples, if the dataset holds them in memory."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def sample(self, index: int) -> tuple[Array, float]:
        """Return a sample's values, channels first, and its label, or 0 if it has none."""

    def label(self, index: int) -> float:
        """Return a sample's label, without decoding its values if that can be avoided."""
        return self.sample(index)[1] if self.labels is None else float(self.labels[index])

    def image(self, index: int) -> Array:
        """Return a sample as an H x W x C image, at the size that it is stored in."""
        return self.as_image(self.sample(index)[0])

    @staticmethod
    def as_image(sample: Array) -> Array:
        """Convert a C x H x W sample to a layout and a type that OpenCV takes."""
        dtype = np.uint8 if sample.dtype == np.uint8 else np.float32
        return np.ascontiguousarray(sample.transpose(1, 2, 0), dtype)

    def encoded(self, index: int) -> bytes | None:
        """Return the image file that a sample is decoded from, if there is one."""
        return None

    def read(self, indices: Array) -> tuple[Array, Array]:
        """Return the values and the labels of these samples, each stacked into one array."""
        values, labels = zip(*map(self.sample, indices.tolist()), strict=True)
        return np.stack(values), np.array(labels, np.float32)

    def locate(self, index: int) -> tuple[Location, str]:
        """Return where a sample is stored, and what to call it in a message."""
        return Location(self.path), f"sample {index}"

    def reshaped(self, index: int, values: Array) -> Array:
        """Give a sample's values the dataset's shape, or refuse them if they do not fill it."""
        if values.size != math.prod(self.shape):
            raise self.wrong_shape(index, values.shape)
        return values.reshape(self.shape)

    def wrong_shape(self, index: int, shape: Shape) -> InputError:
        """Return the error for a sample whose shape is not the dataset's."""
        location, name = self.locate(index)
        message = (
            f"{name} has {shape_text(shape)} values, but the job's shape is "
            f"{shape_text(self.shape)} ({math.prod(self.shape)} values)"
        )
        return input_error("shape-mismatch", message, location)


class Selection(Dataset):
    """A subset of another dataset's samples."""

    def __init__(self, whole: Dataset, indices: Sequence[int]) -> None:
        self.path = whole.path
        self.shape = whole.shape
        self.classes = whole.classes
        self._whole = whole
        self._indices = indices

    def __len__(self) -> int:
        return len(self._indices)

    def sample(self, index: int) -> tuple[Array, float]:
        return self._whole.sample(self._indices[index])

    def label(self, index: int) -> float:
        return self._whole.label(self._indices[index])

    def encoded(self, index: int) -> bytes | None:
        return self._whole.encoded(self._indices[index])

    def locate(self, index: int) -> tuple[Location, str]:
        return self._whole.locate(self._indices[index])
