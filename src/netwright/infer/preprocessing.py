"""From the images that a caller gives to the arrays that a net takes."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from netwright.data.images.decoding import Frame, as_sample, decode, frame, image_shape
from netwright.data.images.pixels import from_array
from netwright.data.images.statistics import read_values
from netwright.data.images.transform import DRAWS, Transform
from netwright.findings import InputError, input_error, listing, note
from netwright.io.files import require
from netwright.io.progress import tracked
from netwright.model.opening import PathLike
from netwright.spec.data_source import Preprocess
from netwright.spec.document import Section, validate
from netwright.spec.graph import Graph, Value
from netwright.spec.types import Array, Shape, shape_text

Image = PathLike | Array
OnError = Callable[[Image, InputError], object]
_CHANNELS = (1, 3, 4)
_VERBS = {"stretch": "stretched to", "fill": "scaled and cut to", "letterbox": "letterboxed in"}


class ImageBatch(NamedTuple):
    """Images as the net takes them."""

    values: Array
    sizes: Sequence[Shape]
    """The height and width that each image had."""
    frames: Sequence[Frame]
    """What the net's input covers of each image."""


class Preprocessor:
    """The pre-processing of the one input that leads to some values."""

    def __init__(self, graph: Graph, *outputs: Value) -> None:
        _, sources = graph.between((), outputs)
        if len(sources) != 1:
            names = listing(value.name for value in sources) or "none"
            wanted = listing(f"'{value.name}'" for value in outputs)
            message = f"images can stand for one input, but {wanted} needs: {names}"
            raise input_error("unsupported", message, graph.job.at())
        self._graph, self.input = graph, sources[0]
        self.steps = steps_for(graph, self.input)
        self._transform = Transform(self.steps, training=False)

    def describe(self) -> str:
        steps = self.steps
        channels, *size = image_shape(steps.sample_shape) or (0, *steps.sample_shape)
        corners = " with the corners aligned" if steps.interpolation == "corners" else ""
        parts = [
            "grey" if channels == 1 else steps.channel_order.upper(),
            f"{_VERBS[steps.resize]} {shape_text(tuple(size))}{corners}",
            "values from 0 to 255",
            f"minus {_text(steps.mean)}" if steps.mean else "no mean",
            f"divided by {_text(steps.std)}" if steps.std != 1 else "no scale",
            f"the centre {shape_text(steps.crop)}" if steps.crop else "",
        ]
        return ", ".join(filter(None, parts))

    def note_if_unstated(self) -> None:
        """A deploy file or a symbol says nothing of what its net was trained on."""
        if not self._graph.sources[self.input] and not self.steps.mean and self.steps.std == 1:
            message = (
                "it states no mean or scale; if the net needs them, give --mean and --scale, "
                "or --like"
            )
            note("no-preprocessing", message, self._graph.job.at())

    def batches(
        self, images: Image | Iterable[Image], most: int, on_error: OnError | None = None
    ) -> Iterator[ImageBatch]:
        """Yield batches of at most this size. Only one image at a time is held at full size."""
        samples = self._samples(images, on_error)
        while batch := list(islice(samples, min(self.input.shape[0], most))):
            records, sizes = zip(*batch, strict=True)
            values = self._transform(np.stack(records), np.zeros((len(records), DRAWS)))
            yield ImageBatch(values, sizes, [frame(self.steps, *size) for size in sizes])

    def _samples(
        self, images: Image | Iterable[Image], on_error: OnError | None
    ) -> Iterator[tuple[Array, Shape]]:
        for image in self._each(images):
            try:
                yield self._sample(image)
            except InputError as error:
                if on_error is None:
                    raise
                on_error(image, error)

    def _sample(self, image: Image) -> tuple[Array, Shape]:
        pixels = self._pixels(image)
        return as_sample(pixels, self.steps), pixels.shape[:2]

    def _each(self, images: Any) -> Iterable[Image]:
        if hasattr(images, "__array__") and not isinstance(images, np.ndarray):
            images = np.asarray(images)
        is_image = isinstance(images, np.ndarray) and self._channels_last(images) is not None
        if is_image or isinstance(images, str | os.PathLike):
            return [images]
        return tracked(images, "predicting") if isinstance(images, Sequence) else iter(images)

    def _pixels(self, image: Image) -> Array:
        if isinstance(image, str | os.PathLike):
            return decode(Path(image), self.steps.decoding)
        array = np.asarray(image)
        pixels = self._channels_last(array) if array.dtype.kind in "uif" and array.size else None
        if pixels is None:
            message = f"an image is H x W or H x W x 3 numbers, not {shape_text(array.shape)}"
            raise input_error("shape-mismatch", message)
        return from_array(pixels, self.steps.decoding)

    def _channels_last(self, array: Array) -> Array | None:
        if array.ndim == 2 or (array.ndim == 3 and array.shape[2] in _CHANNELS):
            return array
        is_record = array.shape == image_shape(self.steps.sample_shape)
        return array.transpose(1, 2, 0) if is_record else None


def image_outputs(graph: Graph) -> list[Value]:
    """Return the net's outputs, less those that only pass on its labels or other side inputs."""
    ends, image = graph.ends(scores=False), next(iter(graph.sources), None)
    return [value for value in ends if graph.between((), [value])[1] == [image]] or ends


def steps_for(graph: Graph, value: Value) -> Preprocess:
    """What is done to an image that stands for one of a net's inputs."""
    own = graph.sources[value] or _for_input(graph.job.preprocess, value.shape[1:])
    fields = {name: getattr(own, name) for name in Preprocess.model_fields}
    fields["resize"] = "stretch" if own.resize == "none" else own.resize
    return validate(Preprocess, Section(own.at("mean"), **fields))


def _for_input(steps: Preprocess, record: Shape) -> Preprocess:
    """A mean image larger than the input shows that the net saw crops of such images."""
    if steps.shape is None and isinstance(steps.mean, str):
        mean = read_values(require(Path(steps.mean), steps.at("mean"))).shape
        if len(mean) == len(record) == 3 and mean != record and all(np.greater_equal(mean, record)):
            return steps.but(shape=mean, crop=record[1:])
    return steps if steps.shape else steps.but(shape=record)


def _text(statistic: float | tuple[float, ...] | str) -> str:
    if isinstance(statistic, str):
        return statistic
    return " ".join(f"{x:g}" for x in np.ravel(statistic))
