"""The mean and the deviation that a feed normalises with: reading, measuring and writing them."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import numpy as np

from netwright.data.array_stores import read_numpy
from netwright.data.sources import format_of, open_store
from netwright.data.store import Store
from netwright.formats.files import replacing, require
from netwright.formats.singa import kvfile
from netwright.spec.feed import Feed
from netwright.spec.findings import refusal
from netwright.spec.types import Array, shape_text


def read_statistic(feed: Feed, name: Literal["mean", "std"]) -> Array:
    """A feed's mean or deviation, in a shape that broadcasts over its records."""
    given, shape = getattr(feed, name), feed.record_shape
    per_channel = (-1,) + (1,) * (len(shape) - 1)
    if not isinstance(given, str):
        return np.array(given, np.float32).reshape(per_channel)

    path = require(Path(given), feed.at(name))
    if format_of(path) == "numpy":
        values = next(iter(read_numpy(path).values()))
    else:
        separators = feed.separators
        values = open_store(Feed(source=given, labelled=False, separators=separators)).record(0)[0]
    values = np.array(values, np.float32)
    if values.size != math.prod(shape):
        message = (
            f"the {name} in {path} is {shape_text(values.shape)}, "
            f"but the records of {feed.source} are {shape_text(shape)}"
        )
        raise refusal("shape-mismatch", message, feed.at(name))
    if not np.isfinite(values).all() or (name == "std" and not values.all()):
        kinds = "0, infinite or NaN" if name == "std" else "infinite or NaN"
        raise refusal(
            "bad-value", f"the {name} in {path} has values that are {kinds}", feed.at(name)
        )
    return values.reshape(shape)


def measure(store: Store, indices: Iterable[int]) -> tuple[Array, Array, Array]:
    """The mean record, and each channel's mean and deviation."""
    total, squares, count = np.zeros(store.shape), np.zeros(store.shape), 0
    for index in indices:
        values = store.record(index)[0].astype(np.float64)
        total += values
        squares += values * values
        count += 1
    channels = store.shape[0] if len(store.shape) == 3 else 1
    mean, mean_square = (sums.reshape(channels, -1).mean(1) / count for sums in (total, squares))
    return (total / count).astype(np.float32), mean, np.sqrt(np.maximum(mean_square - mean**2, 0))


def write_mean(path: Path, mean: Array) -> None:
    """As NumPy's `.npy`, as one line of `.csv`, or else as a kvfile of one record."""
    with replacing(path) as partial, partial.open("wb") as file:
        if path.suffix == ".npy":
            np.save(file, mean)
        elif path.suffix == ".csv":
            np.savetxt(file, mean.reshape(1, -1), fmt="%.9g", delimiter=",")
        else:
            kvfile.append(file, "mean", mean, label=None, shape=True)
