"""Arithmetic on several inputs, and along axes."""

import contextlib
import math
from collections.abc import Sequence
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from netwright.spec.layers.base import Layer
from netwright.spec.params import Init, Slot, constant
from netwright.spec.types import Many, Shape, shape_text


class Joining(Layer):
    """A layer that joins inputs of one shape, value by value."""

    shorthand = "from"
    arity = (2, math.inf)

    broadcast: bool = False
    """Repeat the inputs along their axes of length 1, as NumPy does."""

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        if self.broadcast or len(set(inputs)) == 1:
            with contextlib.suppress(ValueError):
                return [np.broadcast_shapes(*inputs)]
        raise self.misfit(f"it needs equal shapes, but gets {self.listing(inputs)}", "from")


class Add(Joining):
    """The sum of inputs of one shape."""

    kind = "add"
    half = "follows"

    factors: Many[float] = ()
    """One for each input."""

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        if len(self.factors) not in (0, len(inputs)):
            message = f"it has {len(self.factors)} factors for {len(inputs)} inputs"
            raise self.misfit(message, "factors")
        return super().shapes(inputs)


class Overlay(Layer):
    """The first input with the others added onto it, whatever their channels and sizes.

    Channels are added to the first ones, and surplus ones are dropped. Of a map that is `r` times
    as large, every `r`-th row and column is taken; a smaller one is added to every `r`-th.
    """

    kind = "overlay"
    shorthand = "from"
    arity = (2, math.inf)
    half = "follows"

    weights: Literal["none", "input", "channel"] = "none"
    """Learn a `weight` for each input, or for each of its channels. They start at 1."""
    normalize: Literal["none", "relu", "softmax"] = "none"
    """Use `u / (Σ u + 1e-4)`, where `u` is `max(weight, 0.001)` or `exp(weight - largest)`."""

    def strides(self, own: Sequence[int], other: Sequence[int]) -> tuple[int, int]:
        """From cell to cell that meet: in the first input, and in another."""
        return max(own[3] // other[3], 1), max(other[3] // own[3], 1)

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        own, *others = map(self.images, inputs)
        for other in others:
            ratios = [max(a, b) // min(a, b) for a, b in zip(own[2:], other[2:], strict=True)]
            crossed = (own[2] - other[2]) * (own[3] - other[3]) < 0
            if own[0] != other[0] or ratios[0] != ratios[1] or crossed:
                raise self.misfit(f"it cannot line up {self.listing(inputs)}", "from")
        return [own]

    def slots(self, inputs: Sequence[Shape]) -> dict[str, Slot]:
        if self.weights == "none":
            return {}
        shape = len(inputs), inputs[0][1] if self.weights == "channel" else 1
        return {"weight": Slot(shape, Init(value=1), decays=True)}


class Product(Joining):
    """The product of inputs of one shape."""

    kind = "product"
    half = "follows"


class Quotient(Joining):
    """The first input over the second."""

    kind = "quotient"
    arity = (2, 2)


class Maximum(Joining):
    """The largest of inputs of one shape. Of equals, the second wins, and then the earliest."""

    kind = "maximum"
    half = "follows"


class Broadcasting(Layer):
    """A layer whose operand covers some axes of its input, and is repeated along the others."""

    arity = (1, 2)

    axis: int = 1
    """Where the operand's axes start."""
    axes: Annotated[int, Field(ge=-1)] = 1
    """How many axes a learned operand has: 0 for a scalar, -1 for all the rest."""

    def operand(self, inputs: Sequence[Shape]) -> Shape:
        if len(inputs) > 1:
            return inputs[1]
        rest = inputs[0][self.axis_of(inputs[0], self.axis) :] if self.axes else ()
        if self.axes > len(rest):
            raise self.misfit(f"its input of {shape_text(inputs[0])} has too few axes", "axes")
        return rest if self.axes < 0 else rest[: self.axes]

    def trailing(self, rank: int, operand_rank: int) -> int:
        """The axes of length 1 that bring an operand into line with the input."""
        return rank - self.axis % rank - operand_rank if operand_rank else 0

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        operand = self.operand(inputs)
        rest = inputs[0][self.axis_of(inputs[0], self.axis) :] if operand else ()
        fitting = (size in (1, own) for size, own in zip(operand, rest, strict=False))
        if len(operand) > len(rest) or not all(fitting):
            raise self.misfit(f"{self.listing(inputs)} do not agree from axis {self.axis}", "from")
        return [inputs[0]]


class Scale(Broadcasting):
    """`x * weight + bias`, by default per channel. A second input takes the place of `weight`.

    `weight` starts at 1 and `bias` at 0.
    """

    kind = "scale"
    half = "follows"
    folds_into_product = True

    bias: bool = True

    def slots(self, inputs: Sequence[Shape]) -> dict[str, Slot]:
        shape = self.operand(inputs)
        slots = {"weight": constant(shape, 1)} if len(inputs) == 1 else {}
        return slots | ({"bias": constant(shape, 0)} if self.bias else {})


class Shift(Broadcasting):
    """`x + bias`, by default per channel. A second input takes the place of `bias`."""

    kind = "shift"
    half = "follows"

    def slots(self, inputs: Sequence[Shape]) -> dict[str, Slot]:
        return {"bias": constant(self.operand(inputs), 0)} if len(inputs) == 1 else {}


class Reduce(Layer):
    """One number for all the axes from `axis` on, or for those in `axes`."""

    kind = "reduce"
    shorthand = "mode"

    mode: Literal["sum", "mean", "max", "abs_sum", "square_sum"] = "sum"
    axis: int = 1
    axes: Many[int] = ()
    exclude: bool = False
    """Take the axes that are not named."""
    keep: bool = False
    """Leave those axes there, with length 1."""
    factor: float = 1.0
    """On the result."""

    def folded(self, shape: Sequence[int]) -> list[int]:
        named = [self.axis_of(tuple(shape), axis) for axis in self.axes or [self.axis]]
        named = named if self.axes else list(range(named[0], len(shape)))
        if not (axes := [axis for axis in range(len(shape)) if (axis in named) != self.exclude]):
            raise self.misfit(f"it excludes every axis of {shape_text(tuple(shape))}", "axes")
        return axes

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        axes, sizes = self.folded(inputs[0]), enumerate(inputs[0])
        return [tuple(1 if i in axes else n for i, n in sizes if self.keep or i not in axes)]
