"""Choosing the samples of a dataset to look at, where all of them would take too long."""

import math

import numpy as np

from netwright.data.datasets.base import Dataset
from netwright.data.datasets.images import ImageDataset

_MOST_SAMPLES = 10_000
_MOST_VALUES = 1 << 26
"""The most samples and values that a quick check looks at, where that takes no decoding."""


def evenly_spaced(count: int, most: int | None) -> list[int]:
    """Return at most `most` indices, evenly spaced from the first to the last of `count`."""
    positions = np.linspace(0, count - 1, count if most is None else min(most, count))
    return list(map(round, positions.tolist()))


def quick_sample_size(dataset: Dataset) -> int:
    """Return how many samples are quick to look at without decoding them."""
    if isinstance(dataset, ImageDataset):
        return _MOST_SAMPLES
    return min(_MOST_SAMPLES, _MOST_VALUES // math.prod(dataset.shape))
