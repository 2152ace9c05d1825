"""Convolution and dense layers."""

import math
from collections.abc import Sequence
from typing import Annotated, Literal

from netwright.spec.layers.base import Layer
from netwright.spec.params import Slot, constant, matrix
from netwright.spec.types import Count, Natural, Pair, Shape, either, shape_text


class Conv(Layer):
    """Cross-correlation with zero padding, plus a bias.

    `weight` is filters x channels/groups x height x width, and starts normal with variance
    2 / fan-in (He et al., 2015). `bias` starts at 0.
    """

    kind = "conv"
    shorthand = "filters"

    filters: Count
    kernel: Pair[Count] = (3, 3)
    stride: Pair[Count] = (1, 1)
    pad: Annotated[Pair[Natural] | Literal["same"], either("a size, two sizes or 'same'")] = "same"
    """On each side. `same` is half the kernel, which keeps the size if that is odd."""
    dilation: Pair[Count] = (1, 1)
    groups: Count = 1
    bias: bool = True

    @property
    def extent(self) -> tuple[int, int]:
        """The height and width that the dilated kernel covers."""
        height, width = (d * (k - 1) + 1 for k, d in zip(self.kernel, self.dilation, strict=True))
        return height, width

    @property
    def padding(self) -> tuple[int, int]:
        return (self.extent[0] // 2, self.extent[1] // 2) if self.pad == "same" else self.pad

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        batch, channels, *size = self.pictures(inputs[0])
        if channels % self.groups or self.filters % self.groups:
            counts = f"{channels} channels and {self.filters} filters"
            raise self.misfit(f"{self.groups} groups do not divide {counts}", "groups")
        room = [size[i] + 2 * self.padding[i] - self.extent[i] for i in range(2)]
        if min(room) < 0:
            kernel, given = shape_text(self.extent), shape_text(inputs[0])
            raise self.misfit(f"its {kernel} kernel is larger than its input of {given}", "kernel")
        return [(batch, self.filters, *(room[i] // self.stride[i] + 1 for i in range(2)))]

    def slots(self, inputs: Sequence[Shape]) -> dict[str, Slot]:
        shape = (self.filters, inputs[0][1] // self.groups, *self.kernel)
        slots = {"weight": matrix(shape, math.sqrt(2 / math.prod(shape[1:])))}
        return slots | ({"bias": constant((self.filters,), 0)} if self.bias else {})

    def multiply_adds(self, inputs: Sequence[Shape]) -> int:
        window = inputs[0][1] // self.groups * math.prod(self.kernel)
        return math.prod(self.shapes(inputs)[0]) * window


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

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        return [(self.samples(inputs[0])[0], self.units)]

    def slots(self, inputs: Sequence[Shape]) -> dict[str, Slot]:
        _, width = self.samples(inputs[0])
        shape = (width, self.units) if self.transpose else (self.units, width)
        slots = {"weight": matrix(shape, width**-0.5)}
        return slots | ({"bias": constant((self.units,), 0)} if self.bias else {})

    def multiply_adds(self, inputs: Sequence[Shape]) -> int:
        return math.prod(inputs[0]) * self.units


class Lookup(Layer):
    """A layer that reads one index per sample."""

    entries: Count
    """Indices run from 0 to one below this."""

    def batch(self, shape: Shape) -> int:
        batch, width = self.samples(shape)
        if width != 1:
            raise self.misfit(f"it needs one index per sample, but gets {shape_text(shape)}")
        return batch


class Embedding(Lookup):
    """The row of `weight`, entries x units, that each sample's index names."""

    kind = "embedding"

    units: Count

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        return [(self.batch(inputs[0]), self.units)]

    def slots(self, inputs: Sequence[Shape]) -> dict[str, Slot]:
        return {"weight": matrix((self.entries, self.units), 1)}


class OneHot(Lookup):
    """A row of zeros with a 1 at each sample's index."""

    kind = "one_hot"
    shorthand = "entries"

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        return [(self.batch(inputs[0]), self.entries)]
