"""Batches from a store, prepared in the background while the net works on the one before."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from netwright.data.store import Store
from netwright.data.transform import DRAWS, Transform
from netwright.spec.feed import Feed
from netwright.spec.types import Array

_AHEAD = max(2, min((os.cpu_count() or 1) // 2, 8))
_ORDER, _SKIP, _AUGMENT = range(3)


@dataclass(frozen=True)
class Batch:
    indices: Array
    """Of its records in the store."""
    labels: Array
    values: Any
    """An array, or whatever the loader's `stage` made of it."""


class Loader:
    """The store as an endless stream that wraps around in mid-batch.

    What stands at a position of the stream depends on the seed and that position alone. So a run
    resumes from a single number, and the threads have no say in the result.
    """

    def __init__(
        self,
        store: Store,
        feed: Feed,
        seed: int,
        *,
        training: bool,
        stage: Callable[[Array], Any] = lambda values: values,
    ) -> None:
        self.store, self.feed, self._seed, self._stage = store, feed, seed, stage
        self._transform = Transform(feed, training=training)
        self._shuffles = training if feed.shuffle is None else feed.shuffle
        self._skip = int(np.random.default_rng([seed, _SKIP]).integers(feed.random_skip + 1))
        self._pool = ThreadPoolExecutor(_AHEAD, thread_name_prefix="loader")
        self._ahead: dict[tuple[int, int], Future[Batch]] = {}

    def take(self, position: int, end: int | None = None) -> Batch:
        """The batch that starts at a position, cut short at `end`. Those after it are begun."""
        size = self.feed.batch
        stop = position + (_AHEAD + 1) * size if end is None else end
        spans = [
            (start, min(start + size, stop)) for start in range(position, stop, size)[: _AHEAD + 1]
        ]
        begun, self._ahead = self._ahead, {}
        for span in spans:
            future = begun.pop(span) if span in begun else self._pool.submit(self.batch, *span)
            self._ahead[span] = future
        for unwanted in begun.values():
            unwanted.cancel()
        return self._ahead.pop(spans[0]).result()

    def batch(self, start: int, stop: int) -> Batch:
        epochs, indices = np.divmod(
            np.arange(start, stop) + self._skip % len(self.store), len(self.store)
        )
        if self._shuffles:
            for epoch in np.unique(epochs).tolist():
                order = _order(self._seed, epoch, len(self.store))
                indices[epochs == epoch] = order[indices[epochs == epoch]]
        stream = np.random.PCG64([self._seed, _AUGMENT]).advance(start * DRAWS)
        draws = np.random.Generator(stream).random((len(indices), DRAWS))
        if self.feed.resize == "none":
            each, numbers = zip(*map(self._alone, indices.tolist(), draws), strict=True)
            values, labels = np.concatenate(each), np.array(numbers, np.float32)
        else:
            records, labels = self.store.read(indices)
            values = self._transform(records, draws)
        return Batch(indices, labels, self._stage(values))

    def _alone(self, index: int, draws: Array) -> tuple[Array, float]:
        """A record that may have a size of its own, if a crop makes up for that."""
        (record, label), feed = self.store.record(index), self.feed
        is_free = not any(isinstance(statistic, str) for statistic in (feed.mean, feed.std))
        same_channels = len(record) == self.store.shape[0]
        fits = (
            feed.crop
            and is_free
            and same_channels
            and min(np.subtract(record.shape[1:], feed.crop)) >= 0
        )
        if record.shape != self.store.shape and not fits:
            raise self.store.wrong_shape(index, record.shape)
        return self._transform(record[None], draws[None]), label


@functools.lru_cache(maxsize=8)
def _order(seed: int, epoch: int, count: int) -> Array:
    return np.random.default_rng([seed, _ORDER, epoch]).permutation(count)
