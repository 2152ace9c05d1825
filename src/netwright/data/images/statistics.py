"""Reading, measuring and writing the mean and the deviation that samples are normalised with."""

import io
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import numpy as np

from netwright.data.containers import npy
from netwright.data.datasets.base import Dataset
from netwright.data.datasets.sources import open_dataset
from netwright.findings import Location, input_error
from netwright.formats.caffe import blobs
from netwright.formats.singa import kvfile
from netwright.io.files import read_bytes, replacing, require
from netwright.io.memory_limit import file_size
from netwright.spec.data_source import DataSource, Preprocess
from netwright.spec.types import Array, Shape, shape_text

_LONGEST_HEADER = 1024
_LONGEST_VALUE = 20
"""The most bytes that one value takes in any format of a mean."""


def read_statistic(steps: Preprocess, name: Literal["mean", "std"]) -> Array:
    """Return a data source's mean or deviation, in a shape that broadcasts over its samples."""
    stated = getattr(steps, name)
    shape = steps.sample_shape
    per_channel = (-1,) + (1,) * (len(shape) - 1)
    if not isinstance(stated, str):
        return np.array(stated, np.float32).reshape(per_channel)

    path = require(Path(stated), steps.at(name))
    values = read_values(path)
    if values.size == math.prod(shape[:1]):
        shape = (values.size, *per_channel[1:])
    if values.size != math.prod(shape):
        of_dataset = f" of {steps.source}" if isinstance(steps, DataSource) else ""
        message = (
            f"the {name} in {path} is {shape_text(values.shape)}, "
            f"but the samples{of_dataset} are {shape_text(shape)}"
        )
        raise input_error("shape-mismatch", message, steps.at(name))
    if not np.isfinite(values).all() or (name == "std" and not values.all()):
        kinds = "0, infinite or NaN" if name == "std" else "infinite or NaN"
        raise input_error(
            "bad-value", f"the {name} in {path} has values that are {kinds}", steps.at(name)
        )
    return values.reshape(shape)


def read_values(path: Path) -> Array:
    """Return the one sample in a NumPy file, a binaryproto, or any dataset."""
    start = read_bytes(path, 16)
    if start.startswith(npy.MAGICS):
        values = next(iter(npy.read(path).values()))
    elif blobs.recognises(start) and not kvfile.recognises(start):
        values = blobs.read_file(path)
    else:
        values = open_dataset(DataSource(source=str(path), labelled=False)).sample(0)[0]
    if not values.size or values.dtype.kind not in "biuf":
        raise input_error("bad-record", "it should hold numbers", Location(path))
    return np.array(values[0] if values.ndim == 4 else values, np.float32)


def measure(dataset: Dataset, indices: Iterable[int]) -> tuple[Array, Array, Array]:
    """Return the mean of these samples, and each channel's mean and standard deviation."""
    total = np.zeros(dataset.shape)
    squares = np.zeros(dataset.shape)
    count = 0
    for index in indices:
        values = dataset.reshaped(index, dataset.sample(index)[0]).astype(np.float64)
        total += values
        squares += values * values
        count += 1
    channels = dataset.shape[0] if len(dataset.shape) == 3 else 1
    mean, mean_square = (sums.reshape(channels, -1).mean(1) / count for sums in (total, squares))
    return (total / count).astype(np.float32), mean, np.sqrt(np.maximum(mean_square - mean**2, 0))


def write_mean(path: Path, mean: Array) -> None:
    """Write a mean as `.npy`, as one line of `.csv`, as a `.binaryproto`, or else as a kvfile."""
    with replacing(path) as partial:
        partial.write_bytes(_mean_bytes(mean, path.suffix))


def is_written_mean(path: Path, suffix: str, shape: Shape) -> bool:
    """Tell whether a file is, byte for byte, what `write_mean` makes of a mean of this shape."""
    if file_size(path) > _LONGEST_HEADER + _LONGEST_VALUE * math.prod(shape):
        return False
    data = read_bytes(path)
    try:
        if suffix == ".npy":
            values = next(iter(npy.read(path).values()))
        elif suffix == ".csv":
            values = np.array(data.decode().split(","), np.float32)
        elif suffix == ".binaryproto":
            values = blobs.read_file(path)
        else:
            values = kvfile.KvFile(path).read(0)[0]
        return data == _mean_bytes(values.astype(np.float32).reshape(shape), suffix)
    except (TypeError, ValueError):
        return False


def _mean_bytes(mean: Array, suffix: str) -> bytes:
    """Encode a mean in memory, since NumPy would not tell why a write to a file fails."""
    buffer = io.BytesIO()
    if suffix == ".npy":
        np.save(buffer, np.ascontiguousarray(mean))
    elif suffix == ".csv":
        np.savetxt(buffer, mean.reshape(1, -1), fmt="%.9g", delimiter=",")
    elif suffix == ".binaryproto":
        buffer.write(blobs.file_bytes(mean))
    else:
        kvfile.append(buffer, "mean", mean, label=None, shape=True)
    return buffer.getvalue()
