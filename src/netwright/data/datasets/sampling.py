"""Choosing the samples of a dataset to look at, where all of them would take too long."""

import math

import numpy as np

from netwright.data.datasets.base import Dataset
from netwright.data.datasets.images import ImageDataset

_GLANCES = 10_000
_GLANCED_VALUES = 1 << 26
"""Records and values that a quick check looks at, where that takes no decoding."""


def spread(count: int, most: int | None) -> list[int]:
    """Evenly over a store, with its first and last."""
    places = np.linspace(0, count - 1, count if most is None else min(most, count))
    return list(map(round, places.tolist()))


def quick_sample_size(dataset: Dataset) -> int:
    """How many records are quick to look at without decoding them."""
    if isinstance(dataset, ImageDataset):
        return _GLANCES
    return min(_GLANCES, _GLANCED_VALUES // math.prod(dataset.shape))
