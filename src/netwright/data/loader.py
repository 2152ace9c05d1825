"""Batches from a store, prepared in the background while the net works on the one before."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from netwright.data.datasets.base import Dataset
from netwright.data.images.composer import Composer, composes, input_size, size_period
from netwright.data.images.transform import DRAWS, Transform
from netwright.spec.data_source import DataSource
from netwright.spec.types import Array, Shape

_AHEAD = max(2, min((os.cpu_count() or 1) // 2, 8))
_ORDER, _SKIP, _AUGMENT, _PICK, _COMPOSE, _SIZE = range(6)


@dataclass(frozen=True)
class Batch:
    indices: Array
    """Of its records in the store."""
    labels: Array
    values: Any
    """An array, or whatever the loader's `stage` made of it."""


class Pace(NamedTuple):
    """How training goes through the stream, which random sizes follow."""

    batches_per_update: int = 1
    updates: int | None = None


class Loader:
    """The store as an endless stream that wraps around in mid-batch.

    What stands at a position of the stream depends on the seed and that position alone. So a run
    resumes from a single number, and the threads have no say in the result.
    """

    def __init__(
        self,
        dataset: Dataset,
        data_source: DataSource,
        seed: int,
        *,
        training: bool,
        stage: Callable[[Array], Any] = lambda values: values,
    ) -> None:
        self.dataset, self.data_source, self._seed, self._stage = dataset, data_source, seed, stage
        self.pace = Pace()
        self._composer = Composer(dataset, data_source) if composes(data_source) else None
        if self._composer and data_source.augment:  # it mirrors each image of a sample by itself
            data_source = data_source.but(augment=data_source.augment.but(flip=False))
        self._transform = Transform(data_source, training=training)
        self._shuffles = training if data_source.shuffle is None else data_source.shuffle
        self._order = functools.lru_cache(maxsize=2)(functools.partial(_order, seed, len(dataset)))
        self._skip = int(np.random.default_rng([seed, _SKIP]).integers(data_source.random_skip + 1))
        self._pool = ThreadPoolExecutor(_AHEAD, thread_name_prefix="loader")
        self._ahead: dict[tuple[int, int], Future[Batch]] = {}

    def take(
        self, position: int, end: int | None = None, part: range | None = None, stride: int = 1
    ) -> Batch:
        """The batch that starts at a position, cut short at `end`, or these of its samples.

        The next ones are begun, each `stride` batches on.
        """
        part, step = part or range(self.data_source.batch), stride * self.data_source.batch
        stop = position + (_AHEAD + 1) * step if end is None else end
        starts = range(position, stop, step)[: _AHEAD + 1]
        spans = [(start + part.start, min(start + part.stop, stop)) for start in starts]
        begun, self._ahead = self._ahead, {}
        for span in spans:
            future = begun.pop(span, None) or self._pool.submit(self.batch, *span, part.start)
            self._ahead[span] = future
        for unwanted in begun.values():
            unwanted.cancel()
        return self._ahead.pop(spans[0]).result()

    def indices(self, start: int, stop: int) -> Array:
        """The records at these positions. Of a sample made of several, the first."""
        count = len(self.dataset)
        if self._shuffles and self.data_source.with_replacement:
            stream = np.random.PCG64([self._seed, _PICK]).advance(start)
            return (np.random.Generator(stream).random(stop - start) * count).astype(np.intp)
        epochs, indices = np.divmod(np.arange(start, stop) + self._skip % count, count)
        if self._shuffles:
            for epoch in np.unique(epochs).tolist():
                indices[epochs == epoch] = self._order(epoch)[indices[epochs == epoch]]
        return indices

    def batch(self, start: int, stop: int, before: int = 0) -> Batch:
        """Or the part of a batch that has so many samples `before` it."""
        indices = self.indices(start, stop)
        stream = np.random.PCG64([self._seed, _AUGMENT]).advance(start * DRAWS)
        draws = np.random.Generator(stream).random((len(indices), DRAWS))
        if self._composer:
            randoms = (
                np.random.default_rng([self._seed, _COMPOSE, at]) for at in range(start, stop)
            )
            records, labels = self._composer.batch(indices, randoms, self._size(start - before))
            values = self._transform(records, draws)
        elif self.data_source.resize == "none":
            each, numbers = zip(*map(self._alone, indices.tolist(), draws), strict=True)
            values, labels = np.concatenate(each), np.array(numbers, np.float32)
        else:
            records, labels = self.dataset.read(indices)
            values = self._transform(records, draws)
        return Batch(indices, labels, self._stage(values))

    def _size(self, position: int) -> tuple[int, int]:
        update = position // (self.data_source.batch * self.pace.batches_per_update)
        random = np.random.default_rng([self._seed, _SIZE, size_period(update)])
        return input_size(random, self.data_source, update, self.pace.updates)

    def _alone(self, index: int, draws: Array) -> tuple[Array, float]:
        record, label = self.dataset.record(index)
        require_fit(self.dataset, self.data_source, index, record.shape)
        return self._transform(record[None], draws[None]), label


def require_fit(dataset: Dataset, data_source: DataSource, index: int, shape: Shape) -> None:
    """A record may have a size of its own, if a crop makes up for that."""
    if shape == dataset.shape:
        return
    is_free = not any(
        isinstance(statistic, str) for statistic in (data_source.mean, data_source.std)
    )
    same_channels = shape[0] == dataset.shape[0]
    if not (
        data_source.crop
        and is_free
        and same_channels
        and min(np.subtract(shape[1:], data_source.crop)) >= 0
    ):
        raise dataset.wrong_shape(index, shape)


def _order(seed: int, count: int, epoch: int) -> Array:
    return np.random.default_rng([seed, _ORDER, epoch]).permutation(count)
