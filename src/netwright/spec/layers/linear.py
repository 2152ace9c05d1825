"""Convolution and dense layers."""

import math
from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from netwright.spec.layers.base import Layer
from netwright.spec.params import Slot, constant, matrix
from netwright.spec.types import Count, Many, Natural, Shape, either, shape_text


class Window(NamedTuple):
    """A kernel's geometry, with an entry for each axis that it slides along."""

    kernel: Shape
    stride: Shape
    pad: Shape
    dilation: Shape

    @property
    def extent(self) -> Shape:
        """What the dilated kernel covers."""
        return tuple(d * (k - 1) + 1 for k, d in zip(self.kernel, self.dilation, strict=True))


class Sliding(Layer):
    """A kernel that slides along the one to three axes after the channels."""

    kernel: Many[Count] = (3,)
    stride: Many[Count] = (1,)
    pad: Annotated[Many[Natural] | Literal["same"], either("sizes or 'same'")] = "same"
    """On each side. `same` is half the kernel, which keeps the size if that is odd."""
    dilation: Many[Count] = (1,)

    def window(self, shape: Sequence[int]) -> Window:
        axes, given = len(shape) - 2, shape_text(tuple(shape))
        if not 1 <= axes <= 3:
            raise self.misfit(f"it needs an input such as N x C x H x W, but gets {given}")
        sizes = []
        for name in Window._fields:
            own = (0,) if getattr(self, name) == "same" else getattr(self, name)
            if len(own) not in (1, axes):
                raise self.misfit(f"its {name} has {len(own)} sizes for an input of {given}", name)
            sizes.append(own * (axes // len(own)))
        window = Window(*sizes)
        half = tuple(extent // 2 for extent in window.extent)
        return window._replace(pad=half) if self.pad == "same" else window

    def positions(self, shape: Shape) -> Shape:
        """How often the kernel fits along each axis."""
        window = self.window(shape)
        axes = zip(shape[2:], window.pad, window.extent, window.stride, strict=True)
        counts = tuple((size + 2 * pad - extent) // step + 1 for size, pad, extent, step in axes)
        if min(counts) < 1:
            kernel, given = shape_text(window.extent), shape_text(shape)
            raise self.misfit(f"its {kernel} kernel is larger than its input of {given}", "kernel")
        return counts


class Filtering(Sliding):
    """A sliding kernel with weights."""

    shorthand = "filters"

    filters: Count
    groups: Count = 1
    bias: bool = True

    def groups_of(self, channels: int) -> int:
        if channels % self.groups or self.filters % self.groups:
            counts = f"{channels} channels and {self.filters} filters"
            raise self.misfit(f"{self.groups} groups do not divide {counts}", "groups")
        return self.groups

    def _slots(self, shape: Shape) -> dict[str, Slot]:
        slots = {"weight": matrix(shape, math.sqrt(2 / math.prod(shape[1:])))}
        return slots | ({"bias": constant((self.filters,), 0)} if self.bias else {})


class Conv(Filtering):
    """Cross-correlation with zero padding, plus a bias, along one, two or three axes.

    `weight` is filters x channels/groups x height x width, and starts normal with variance
    2 / fan-in (He et al., 2015). `bias` starts at 0.
    """

    kind = "conv"

    depthwise: bool = False
    """As many groups as there are channels."""

    def groups_of(self, channels: int) -> int:
        return Filtering.groups_of(self.but(groups=channels) if self.depthwise else self, channels)

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        return [(*inputs[0][:1], self.filters, *self.positions(inputs[0]))]

    def slots(self, inputs: Sequence[Shape]) -> dict[str, Slot]:
        channels, kernel = inputs[0][1], self.window(inputs[0]).kernel
        return self._slots((self.filters, channels // self.groups_of(channels), *kernel))

    def multiply_adds(self, inputs: Sequence[Shape]) -> int:
        channels, kernel = inputs[0][1], self.window(inputs[0]).kernel
        per_output = channels // self.groups_of(channels) * math.prod(kernel)
        return math.prod(self.shapes(inputs)[0]) * per_output


class Deconv(Filtering):
    """The transpose of a convolution: `n` becomes `stride * (n - 1) + kernel - 2 * pad`.

    `weight` is channels x filters/groups x height x width.
    """

    kind = "deconv"

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        window = self.window(inputs[0])
        axes = zip(inputs[0][2:], window.pad, window.extent, window.stride, strict=True)
        sizes = [step * (size - 1) + extent - 2 * pad for size, pad, extent, step in axes]
        if min(sizes) < 1:
            raise self.misfit(f"its pad leaves nothing of {shape_text(inputs[0])}", "pad")
        return [(inputs[0][0], self.filters, *sizes)]

    def slots(self, inputs: Sequence[Shape]) -> dict[str, Slot]:
        channels, kernel = inputs[0][1], self.window(inputs[0]).kernel
        return self._slots((channels, self.filters // self.groups_of(channels), *kernel))

    def multiply_adds(self, inputs: Sequence[Shape]) -> int:
        return math.prod(inputs[0]) * math.prod(self.slots(inputs)["weight"].shape[1:])


class Unfold(Sliding):
    """Each window of a picture as channels, in channel, row, column order."""

    kind = "unfold"
    shorthand = "kernel"

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        batch, channels, *_ = self.pictures(inputs[0])
        values = channels * math.prod(self.window(inputs[0]).kernel)
        return [(batch, values, *self.positions(inputs[0]))]


class Dense(Layer):
    """`x Wᵀ + b` on each sample, flattened in channel, row, column order.

    `weight` is units x inputs, and starts normal with variance 1 / inputs. `bias` starts at 0.
    """

    kind = "dense"
    shorthand = "units"

    units: Count
    bias: bool = True
    transpose: bool = False
    """Store the weight as inputs x units, as a layer that shares another's for the way back."""
    axis: int = 1
    """The axes from this one on are flattened; those before it are kept."""

    def kept(self, shape: Sequence[int]) -> Shape:
        is_row = self.axis == len(shape) == 1  # one value per sample
        return tuple(shape[: 1 if is_row else self.axis_of(tuple(shape), self.axis)])

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        return [(*self.kept(inputs[0]), self.units)]

    def slots(self, inputs: Sequence[Shape]) -> dict[str, Slot]:
        width = math.prod(inputs[0][len(self.kept(inputs[0])) :])
        shape = (width, self.units) if self.transpose else (self.units, width)
        slots = {"weight": matrix(shape, width**-0.5)}
        return slots | ({"bias": constant((self.units,), 0)} if self.bias else {})

    def multiply_adds(self, inputs: Sequence[Shape]) -> int:
        return math.prod(inputs[0]) * self.units


class Lookup(Layer):
    """A layer that reads indices, and puts a row in the place of each."""

    entries: Count
    """Indices run from 0 to one below this."""
    flatten: bool = False
    """Take one index per sample, whatever axes it has, and give one row per sample."""

    def kept(self, shape: Sequence[int]) -> Shape:
        if self.flatten and self.samples(tuple(shape))[1] != 1:
            raise self.misfit(f"it needs one index per sample, but gets {shape_text(tuple(shape))}")
        return tuple(shape[:1] if self.flatten else shape)


class Embedding(Lookup):
    """The row of `weight`, entries x units, that each index names."""

    kind = "embedding"

    units: Count
    bias: bool = False

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        return [(*self.kept(inputs[0]), self.units)]

    def slots(self, inputs: Sequence[Shape]) -> dict[str, Slot]:
        slots = {"weight": matrix((self.entries, self.units), 1)}
        return slots | ({"bias": constant((self.units,), 0)} if self.bias else {})


class OneHot(Lookup):
    """A row of zeros with a 1 at each index."""

    kind = "one_hot"
    shorthand = "entries"

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        return [(*self.kept(inputs[0]), self.entries)]


class Variable(Layer):
    """A learned tensor, `weight`, which starts at 0. It has no input."""

    kind = "variable"
    shorthand = "shape"
    arity = (0, 0)

    shape: Annotated[tuple[Count, ...], Field(max_length=8)]

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        return [self.shape]

    def slots(self, inputs: Sequence[Shape]) -> dict[str, Slot]:
        return {"weight": constant(self.shape, 0)}
