"""Reshaping and resizing."""

import math
from collections.abc import Iterator, Sequence
from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from netwright.spec.layers.base import Layer
from netwright.spec.types import Count, Many, Natural, Pair, Shape, shape_text


class Flatten(Layer):
    """Several axes as one; by default each sample as a row, in channel, row, column order."""

    kind = "flatten"
    half = "follows"
    only_moves = True
    is_view = True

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


class Size(NamedTuple):
    """A size of the output: the product of some of the input's, times a number, over a number."""

    axes: tuple[int, ...] = ()
    times: int = 1
    over: int = 1


class Reshape(Layer):
    """The same values, with some axes replaced by others."""

    kind = "reshape"
    shorthand = "shape"
    half = "follows"
    only_moves = True
    is_view = True

    shape: Many[Annotated[int, Field(ge=-4)]]
    """The new axes, each of which moves past an old one. 0 keeps that size, and one -1 takes what
    is left. -2 keeps all the rest, -3 joins two, and -4 splits one into the next two entries."""
    axis: int = 0
    """The first axis to replace. -1 is after the last."""
    axes: Annotated[int, Field(ge=-1)] = -1
    """How many to replace; -1 is all the rest."""
    reverse: bool = False
    """Read `shape` and the old axes from the right."""

    def sizes(self, shape: Shape) -> list[Size]:
        """The one that takes what is left has -1 `times`."""
        start = self.axis if self.axis >= 0 else len(shape) + self.axis + 1
        stop, way = len(shape) if self.axes < 0 else start + self.axes, -1 if self.reverse else 1
        old, codes, new = list(range(start, len(shape)))[::way], iter(self.shape[::way]), []
        try:
            for code in codes:
                new += _decoded(code, codes, old)
        except (IndexError, StopIteration):
            start = -1
        if not 0 <= start <= stop <= len(shape):
            raise self.misfit(f"its input of {shape_text(shape)} has too few axes", "shape")
        kept = [Size((axis,)) for axis in range(len(shape))]
        return [*kept[:start], *new[::way], *kept[stop:]]

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        shape = inputs[0]
        sizes = [
            math.prod(shape[a] for a in axes) * times // over
            for axes, times, over in self.sizes(shape)
        ]
        if sizes.count(-1) == 1 and 0 not in sizes:
            sizes[sizes.index(-1)] = math.prod(shape) // -math.prod(sizes)
        if min(sizes, default=1) < 1 or math.prod(sizes) != math.prod(shape):
            raise self.misfit(f"it cannot make {list(self.shape)} of {shape_text(shape)}", "shape")
        return [tuple(sizes)]


def _decoded(code: int, codes: Iterator[int], old: list[int]) -> list[Size]:
    """Takes the old axes that an entry of a shape moves past."""
    match code:
        case 0:
            return [Size((old.pop(0),))]
        case -2:
            return [Size((old.pop(0),)) for _ in list(old)]
        case -3:
            return [Size((old.pop(0), old.pop(0)))]
        case -4:
            axis, pair = old.pop(0), (next(codes), next(codes))
            return [Size((axis,), over=max(*pair, 1)) if n == -1 else Size(times=n) for n in pair]
    del old[:1]
    return [Size(times=code)]


class Permute(Layer):
    """The axes in another order."""

    kind = "permute"
    shorthand = "order"
    half = "follows"
    keeps_scale = True
    is_view = True

    order: Many[Natural] | None = None
    """Those that it does not name follow in their own order. By default, all are reversed."""

    def full_order(self, rank: int) -> list[int]:
        named = range(rank)[::-1] if self.order is None else self.order
        return [*named, *(axis for axis in range(rank) if axis not in named)]

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        shape, order = inputs[0], self.full_order(len(inputs[0]))
        if sorted(order) != list(range(len(shape))):
            message = f"{order} is no order of the axes of {shape_text(shape)}"
            raise self.misfit(message, "order")
        return [tuple(shape[axis] for axis in order)]


class Tile(Layer):
    """A whole axis repeated: abc becomes abcabc."""

    kind = "tile"
    shorthand = "times"
    half = "follows"

    times: Count
    axis: int = 1

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        shape, axis = inputs[0], self.axis_of(inputs[0], self.axis)
        return [(*shape[:axis], shape[axis] * self.times, *shape[axis + 1 :])]


class Shuffle(Layer):
    """The channels of the groups, interleaved: aabb becomes abab."""

    kind = "shuffle"
    shorthand = "groups"
    half = "follows"

    groups: Count

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        if (channels := self.images(inputs[0])[1]) % self.groups:
            raise self.misfit(f"{self.groups} groups do not divide {channels} channels", "groups")
        return [inputs[0]]


class SpaceToDepth(Layer):
    """Each block of pixels as channels, with the place in the block as their slow part."""

    kind = "space_to_depth"
    shorthand = "block"
    half = "follows"

    block: Count = 2
    scrambled: bool = False
    """As YOLOv2 does it: on the same memory read as C / block² maps, `block` times the size."""

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        (batch, channels, height, width), block = self.images(inputs[0]), self.block
        if height % block or width % block or (self.scrambled and channels % block**2):
            raise self.misfit(f"blocks of {block} do not divide {shape_text(inputs[0])}", "block")
        return [(batch, channels * block**2, height // block, width // block)]


class CropLike(Layer):
    """The first input, cut to the sizes of the second from `axis` on."""

    kind = "crop_like"
    shorthand = "from"
    arity = (2, 2)
    half = "follows"
    is_view = True

    axis: int = 2
    offset: Many[Natural] = (0,)
    """Where the cut starts: one number for all those axes, or one each."""
    centre: bool = False
    """Cut from the middle instead."""
    align: bool | None = False
    """Cut where the inputs show the same part of the image, as the Crop of the FCN, HED and U-Net
    forks of Caffe does. `null` [leaves it to the net](caffe.md#crop)."""

    def offsets(self, shape: Sequence[int], like: Sequence[int]) -> Shape:
        rank = len(shape)
        if self.centre:
            spare = (max(own - size, 0) for own, size in zip(shape, like, strict=False))
            return tuple(each // 2 for each in spare)[self.axis :]
        return self.offset * (rank - self.axis % rank) if len(self.offset) == 1 else self.offset

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        (shape, like), axis = inputs, self.axis_of(inputs[0], self.axis)
        offsets = self.offsets(shape, like)
        ends = [start + size for start, size in zip(offsets, like[axis:], strict=False)]
        fits = all(end <= size for end, size in zip(ends, shape[axis:], strict=False))
        if not (fits and len(like) == len(shape) == axis + len(offsets)):
            message = f"it cannot cut at {list(offsets)}, given {self.listing(inputs)}"
            raise self.misfit(message, "offset")
        return [(*shape[:axis], *like[axis:])]


class Narrow(Layer):
    """A part of its input, from `starts` up to `stops` along `axes`, as Python slices."""

    kind = "narrow"
    half = "follows"
    is_view = True

    axes: Many[int] = (1,)
    starts: Many[int | None]
    stops: Many[int | None]

    def slices(self, shape: Sequence[int]) -> tuple[slice, ...]:
        if not len(self.axes) == len(self.starts) == len(self.stops):
            raise self.misfit("it needs a start and a stop for each axis", "axes")
        axes = (self.axis_of(tuple(shape), axis) for axis in self.axes)
        cuts = dict(zip(axes, map(slice, self.starts, self.stops), strict=True))
        return tuple(cuts.get(axis, slice(None)) for axis in range(len(shape)))

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        pairs = list(zip(inputs[0], self.slices(inputs[0]), strict=True))
        sizes = tuple(len(range(size)[cut]) for size, cut in pairs)
        if 0 in sizes or any((cut.stop or 0) > size for size, cut in pairs):
            raise self.misfit(f"its part does not lie within {shape_text(inputs[0])}", "stops")
        return [sizes]


class Pad(Layer):
    """Adds a margin to the axes after the channels."""

    kind = "pad"
    is_view = True

    before: Many[Natural]
    after: Many[Natural]
    mode: Literal["constant", "edge", "reflect"] = "constant"
    value: float = 0.0

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        shape = inputs[0]
        axes = list(zip(shape[2:], self.before, self.after, strict=False))
        too_wide = self.mode == "reflect" and any(max(both) >= size for size, *both in axes)
        if too_wide or not 0 < len(shape) - 2 == len(self.before) == len(self.after):
            raise self.misfit(f"its margins do not fit an input of {shape_text(shape)}", "before")
        return [(*shape[:2], *map(sum, axes))]


class Upsample(Layer):
    """Each pixel repeated along both axes: `factor` times, or up to the size of a second input."""

    kind = "upsample"
    shorthand = "factor"
    arity = (1, 2)
    half = "follows"

    factor: Count = 2

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        batch, channels, height, width = self.images(inputs[0])
        own = height * self.factor, width * self.factor
        size = self.images(inputs[1])[2:] if inputs[1:] else own
        if size[0] % height or size[1] % width:
            raise self.misfit(f"it needs a whole factor, but gets {self.listing(inputs)}", "from")
        return [(batch, channels, *size)]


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
        batch, channels, *size = self.images(inputs[0])
        if min(size) <= sum(self.trim):
            raise self.misfit(f"its trim leaves nothing of {shape_text(inputs[0])}", "trim")
        own = [(length - sum(self.trim) - 1) // self.shrink * self.zoom + 1 for length in size]
        new = self.images(inputs[1])[2:] if len(inputs) > 1 else self.size or own
        return [(batch, channels, *new)]
