"""Reshaping and resizing."""

import math
from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from netwright.spec.layers.base import Layer
from netwright.spec.types import Count, Many, Natural, Pair, Shape, shape_text


class Flatten(Layer):
    """Several axes as one; by default each sample as a row, in channel, row, column order."""

    kind = "flatten"

    axis: int = 1
    """The first of them."""
    end_axis: int = -1
    """The last of them."""

    def span(self, shape: Shape) -> tuple[int, int]:
        if self.axis == len(shape) == 1:  # one value per sample
            return 1, 1
        first, last = self.axis_of(shape, self.axis), self.axis_of(shape, self.end_axis)
        if last < first:
            raise self.misfit(f"in {shape_text(shape)} its end_axis is before its axis", "end_axis")
        return first, last + 1

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        shape, (start, stop) = inputs[0], self.span(inputs[0])
        return [(*shape[:start], math.prod(shape[start:stop]), *shape[stop:])]


class Reshape(Layer):
    """The same values, with some axes replaced by others."""

    kind = "reshape"
    shorthand = "shape"

    shape: Many[Annotated[int, Field(ge=-1)]]
    """The new axes. 0 keeps the size that stood there, and one -1 takes what is left."""
    axis: int = 0
    """The first axis to replace. -1 is after the last."""
    axes: Annotated[int, Field(ge=-1)] = -1
    """How many to replace; -1 is all the rest."""

    def span(self, shape: Shape) -> tuple[int, int]:
        start = self.axis if self.axis >= 0 else len(shape) + self.axis + 1
        stop = len(shape) if self.axes < 0 else start + self.axes
        if not 0 <= start <= stop <= len(shape) or 0 in self.shape[len(shape) - start :]:
            raise self.misfit(f"its input of {shape_text(shape)} has too few axes", "shape")
        return start, stop

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        shape, (start, stop) = inputs[0], self.span(inputs[0])
        new = (size or shape[axis] for axis, size in enumerate(self.shape, start))
        sizes = [*shape[:start], *new, *shape[stop:]]
        if sizes.count(-1) == 1:
            sizes[sizes.index(-1)] = math.prod(shape) // -math.prod(sizes)
        if -1 in sizes or math.prod(sizes) != math.prod(shape):
            raise self.misfit(f"it cannot make {list(self.shape)} of {shape_text(shape)}", "shape")
        return [tuple(sizes)]


class Permute(Layer):
    """The axes in another order."""

    kind = "permute"
    shorthand = "order"

    order: Many[Natural]
    """Those that it does not name follow in their own order."""

    def full_order(self, rank: int) -> list[int]:
        return [*self.order, *(axis for axis in range(rank) if axis not in self.order)]

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        shape, order = inputs[0], self.full_order(len(inputs[0]))
        if sorted(order) != list(range(len(shape))):
            message = f"{list(self.order)} is no order of the axes of {shape_text(shape)}"
            raise self.misfit(message, "order")
        return [tuple(shape[axis] for axis in order)]


class Tile(Layer):
    """A whole axis repeated: abc becomes abcabc."""

    kind = "tile"
    shorthand = "times"

    times: Count
    axis: int = 1

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        shape, axis = inputs[0], self.axis_of(inputs[0], self.axis)
        return [(*shape[:axis], shape[axis] * self.times, *shape[axis + 1 :])]


class Shuffle(Layer):
    """The channels of the groups, interleaved: aabb becomes abab."""

    kind = "shuffle"
    shorthand = "groups"

    groups: Count

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        if (channels := self.pictures(inputs[0])[1]) % self.groups:
            raise self.misfit(f"{self.groups} groups do not divide {channels} channels", "groups")
        return [inputs[0]]


class CropLike(Layer):
    """The first input, cut to the sizes of the second from `axis` on."""

    kind = "crop_like"
    shorthand = "from"
    arity = (2, 2)

    axis: int = 2
    offset: Many[Natural] = (0,)
    """Where the cut starts: one number for all those axes, or one each."""

    def offsets(self, rank: int) -> Shape:
        return self.offset * (rank - self.axis % rank) if len(self.offset) == 1 else self.offset

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        (shape, like), axis = inputs, self.axis_of(inputs[0], self.axis)
        offsets = self.offsets(len(shape))
        ends = [start + size for start, size in zip(offsets, like[axis:], strict=False)]
        fits = all(end <= size for end, size in zip(ends, shape[axis:], strict=False))
        if not (fits and len(like) == len(shape) == axis + len(offsets)):
            message = f"it cannot cut at {list(offsets)}, given {self.listing(inputs)}"
            raise self.misfit(message, "offset")
        return [(*shape[:axis], *like[axis:])]


class Upsample(Layer):
    """Each pixel repeated along both axes."""

    kind = "upsample"
    shorthand = "factor"

    factor: Count = 2

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        batch, channels, height, width = self.pictures(inputs[0])
        return [(batch, channels, height * self.factor, width * self.factor)]


class Resize(Layer):
    """Bilinear interpolation with the corner pixels aligned. A second input gives the size."""

    kind = "resize"
    shorthand = "size"
    arity = (1, 2)

    size: Pair[Count] | None = None
    shrink: Count = 1
    """Without a size, `n` becomes `(n - 1) // shrink * zoom + 1`."""
    zoom: Count = 1
    trim: Pair[Natural] = (0, 0)
    """First cut this many pixels off the start and the end of both axes."""

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        batch, channels, *size = self.pictures(inputs[0])
        if min(size) <= sum(self.trim):
            raise self.misfit(f"its trim leaves nothing of {shape_text(inputs[0])}", "trim")
        own = [(length - sum(self.trim) - 1) // self.shrink * self.zoom + 1 for length in size]
        new = self.pictures(inputs[1])[2:] if len(inputs) > 1 else self.size or own
        return [(batch, channels, *new)]
