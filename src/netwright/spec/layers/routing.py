"""Joining, splitting and passing on."""

import math
from collections.abc import Sequence
from typing import Literal

from netwright.spec.layers.base import Layer
from netwright.spec.types import Shape, shape_text


class Identity(Layer):
    """Its input, under another name."""

    kind = "identity"


class Flatten(Layer):
    """Each sample as one row, in channel, row, column order."""

    kind = "flatten"

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        return [self.samples(inputs[0])]


class Add(Layer):
    """The sum of inputs of one shape."""

    kind = "add"
    shorthand = "from"
    arity = (2, math.inf)

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        if len(set(inputs)) > 1:
            raise self.misfit(f"it cannot add {_listing(self, inputs)}", "from")
        return [inputs[0]]


class Concat(Layer):
    """Its inputs, joined along one axis."""

    kind = "concat"
    shorthand = "from"
    arity = (1, math.inf)

    axis: int = 1

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        first, axis = inputs[0], self.axis_of(inputs[0], self.axis)
        if len({(len(shape), shape[:axis], shape[axis + 1 :]) for shape in inputs}) > 1:
            raise self.misfit(f"it cannot join {_listing(self, inputs)} on axis {axis}", "from")
        return [(*first[:axis], sum(shape[axis] for shape in inputs), *first[axis + 1 :])]


class Slice(Layer):
    """Equal parts of its input along one axis, one for each name in `outputs`."""

    kind = "slice"

    axis: int = 1

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        shape, parts = inputs[0], len(self.output_names)
        axis = self.axis_of(shape, self.axis)
        if shape[axis] % parts:
            raise self.misfit(f"axis {axis} of {shape_text(shape)} has no {parts} equal parts")
        return [(*shape[:axis], shape[axis] // parts, *shape[axis + 1 :])] * parts


class Write(Layer):
    """Writes each sample of its input to a file, with its label if that is a second input.

    It runs in training and testing, not in `predict`. A run's first batch replaces the file.
    """

    kind = "write"
    shorthand = "path"
    arity = (1, 2)

    path: str
    format: Literal["csv", "kvfile"] = "csv"

    @property
    def output_names(self) -> tuple[str, ...]:
        return ()

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        if len({self.samples(shape)[0] for shape in inputs}) > 1:
            raise self.misfit(f"it cannot pair {_listing(self, inputs)}", "from")
        return []


def _listing(layer: Layer, shapes: Sequence[Shape]) -> str:
    named = zip(layer.inputs, shapes, strict=True)
    return " and ".join(f"{name} ({shape_text(shape)})" for name, shape in named)
