"""From the pictures that a caller gives to the arrays that a net takes."""

import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from netwright.data.pictures import as_record, decode, picture_shape
from netwright.data.transform import DRAWS, Transform
from netwright.run.model import PathLike
from netwright.run.weights import listing
from netwright.spec.feed import Feed
from netwright.spec.findings import refusal
from netwright.spec.graph import Graph, Value
from netwright.spec.types import Array, shape_text

Picture = PathLike | Array
_CHANNELS = (1, 3, 4)


class Preparation:
    """The pre-processing of the one input that leads to a value."""

    def __init__(self, graph: Graph, answer: Value) -> None:
        _, sources = graph.between((), [answer])
        if len(sources) != 1:
            names = listing(value.name for value in sources) or "none"
            message = f"pictures can stand for one input, but '{answer.name}' needs: {names}"
            raise refusal("unsupported", message, graph.job.at())
        self.input = sources[0]
        bare = Feed(source="", shape=self.input.shape[1:], batch=self.input.shape[0])
        self.feed = (graph.sources[self.input] or bare).but(augment=None)
        self._transform = Transform(self.feed, training=False)

    def each(self, pictures: Picture | Iterable[Picture]) -> list[Picture]:
        """One picture or several, as a list."""
        if isinstance(pictures, str | os.PathLike):
            return [pictures]
        if isinstance(pictures, np.ndarray) and self._channels_last(pictures) is not None:
            return [pictures]
        return list(pictures)

    def __call__(self, pictures: Iterable[Picture]) -> Array:
        records = np.stack([as_record(self._pixels(each), self.feed) for each in pictures])
        return self._transform(records, np.zeros((len(records), DRAWS)))

    def _pixels(self, picture: Picture) -> Array:
        if isinstance(picture, str | os.PathLike):
            return decode(Path(picture))
        array = np.asarray(picture)
        pixels = self._channels_last(array) if array.dtype.kind in "uif" and array.size else None
        if pixels is None:
            message = f"a picture is H x W or H x W x 3 numbers, not {shape_text(array.shape)}"
            raise refusal("shape-mismatch", message)
        return pixels if pixels.dtype == np.uint8 else pixels.astype(np.float32)

    def _channels_last(self, array: Array) -> Array | None:
        if array.ndim == 2 or (array.ndim == 3 and array.shape[2] in _CHANNELS):
            return array
        is_record = array.shape == picture_shape(self.feed.record_shape)
        return array.transpose(1, 2, 0) if is_record else None
