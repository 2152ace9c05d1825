"""Convolution and dense layers."""

import math
from collections.abc import Sequence
from itertools import cycle
from typing import Annotated, ClassVar, Literal, NamedTuple

from pydantic import Field

from netwright.spec.layers.base import Half, Layer, Saved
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

    def geometry(self, shape: Sequence[int]) -> Window:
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
        window = self.geometry(shape)
        axes = zip(shape[2:], window.pad, window.extent, window.stride, strict=True)
        counts = tuple((size + 2 * pad - extent) // step + 1 for size, pad, extent, step in axes)
        if min(counts) < 1:
            kernel, given = shape_text(window.extent), shape_text(shape)
            raise self.misfit(f"its {kernel} kernel is larger than its input of {given}", "kernel")
        return counts


def _own(layer: Layer, slots: dict[str, Slot], inputs: Sequence[Shape]) -> dict[str, Slot]:
    """Without the weight, if that is a second input."""
    if len(inputs) > 1 and (shape := slots.pop("weight").shape) != inputs[1]:
        given = layer.listing(inputs)
        raise layer.misfit(f"it needs a weight of {shape_text(shape)}, but gets {given}", "from")
    return slots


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
    2 / fan-in (He et al., 2015). `bias` starts at 0. A second input takes the place of `weight`.
    """

    kind = "conv"
    arity = (1, 2)
    half: ClassVar[Half] = "always"
    saves_for_backward: ClassVar[Saved] = "input"

    depthwise: bool = False
    """As many groups as there are channels."""
    cudnn: bool = True
    """False keeps cuDNN out of both passes."""

    def groups_of(self, channels: int) -> int:
        return Filtering.groups_of(self.but(groups=channels) if self.depthwise else self, channels)

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        return [(*inputs[0][:1], self.filters, *self.positions(inputs[0]))]

    def slots(self, inputs: Sequence[Shape]) -> dict[str, Slot]:
        channels, kernel = inputs[0][1], self.geometry(inputs[0]).kernel
        return _own(
            self, self._slots((self.filters, channels // self.groups_of(channels), *kernel)), inputs
        )

    def multiply_adds(self, inputs: Sequence[Shape]) -> int:
        channels, kernel = inputs[0][1], self.geometry(inputs[0]).kernel
        per_output = channels // self.groups_of(channels) * math.prod(kernel)
        return math.prod(self.shapes(inputs)[0]) * per_output


class Deconv(Filtering):
    """The transpose of a convolution: `n` becomes `stride * (n - 1) + kernel - 2 * pad`.

    `weight` is channels x filters/groups x height x width.
    """

    kind = "deconv"
    half: ClassVar[Half] = "always"
    saves_for_backward = "input"

    extra: Many[Natural] = (0,)
    """Added to the size, at the end of each axis."""
    size: Many[Count] = ()
    """The output's, in place of `pad` and `extra`."""

    def margins(self, shape: Sequence[int]) -> list[tuple[int, int]]:
        """What is cut off the start and the end of each axis. The second may be negative."""
        pads, whole = self.geometry(shape).pad, self._whole(shape)
        if len(self.size) not in (0, len(pads)) or len(self.extra) not in (1, len(pads)):
            raise self.misfit(f"its size and extra do not fit {shape_text(tuple(shape))}", "size")
        if not self.size:
            return [(pad, pad - extra) for pad, extra in zip(pads, cycle(self.extra))]
        spare = [own - wanted for own, wanted in zip(whole, self.size, strict=True)]
        if min(spare) < 0:
            raise self.misfit(f"it gives {shape_text(tuple(whole))} at most", "size")
        return [((each + 1) // 2, each // 2) for each in spare]

    def _whole(self, shape: Sequence[int]) -> list[int]:
        window = self.geometry(shape)
        axes = zip(shape[2:], window.extent, window.stride, strict=True)
        return [step * (size - 1) + extent for size, extent, step in axes]

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        axes = zip(self._whole(inputs[0]), self.margins(inputs[0]), strict=True)
        sizes = [whole - sum(margins) for whole, margins in axes]
        if min(sizes) < 1:
            raise self.misfit(f"its pad leaves nothing of {shape_text(inputs[0])}", "pad")
        return [(inputs[0][0], self.filters, *sizes)]

    def slots(self, inputs: Sequence[Shape]) -> dict[str, Slot]:
        channels, kernel = inputs[0][1], self.geometry(inputs[0]).kernel
        return self._slots((channels, self.filters // self.groups_of(channels), *kernel))

    def multiply_adds(self, inputs: Sequence[Shape]) -> int:
        return math.prod(inputs[0]) * math.prod(self.slots(inputs)["weight"].shape[1:])


class Unfold(Sliding):
    """Each window of an image as channels, in channel, row, column order."""

    kind = "unfold"
    shorthand = "kernel"

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        batch, channels, *_ = self.images(inputs[0])
        values = channels * math.prod(self.geometry(inputs[0]).kernel)
        return [(batch, values, *self.positions(inputs[0]))]


class Local(Sliding):
    """A convolution with filters of its own at each position.

    `weight` is positions x filters x channels·height·width, and `bias` filters x positions.
    """

    kind = "local"
    shorthand = "filters"

    filters: Count

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        return [(self.images(inputs[0])[0], self.filters, *self.positions(inputs[0]))]

    def slots(self, inputs: Sequence[Shape]) -> dict[str, Slot]:
        positions = math.prod(self.positions(inputs[0]))
        terms = inputs[0][1] * math.prod(self.geometry(inputs[0]).kernel)
        return {
            "weight": matrix((positions, self.filters, terms), math.sqrt(2 / terms)),
            "bias": constant((self.filters, positions), 0),
        }

    def multiply_adds(self, inputs: Sequence[Shape]) -> int:
        return inputs[0][0] * math.prod(self.slots(inputs)["weight"].shape)


class Dense(Layer):
    """`x Wᵀ + b` on each sample, flattened in channel, row, column order.

    `weight` is units x inputs, and starts normal with variance 1 / inputs. `bias` starts at 0. A
    second input takes the place of `weight`.
    """

    kind = "dense"
    arity = (1, 2)
    shorthand = "units"
    half: ClassVar[Half] = "always"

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
        return _own(
            self, slots | ({"bias": constant((self.units,), 0)} if self.bias else {}), inputs
        )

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
    """A learned tensor, `weight`, which starts at 0.

    As the weight of a convolution or a dense layer, it may read that layer's input. Then a 0 in its
    shape stands for the channels of a group, or in a matrix for all values of a sample.
    """

    kind = "variable"
    shorthand = "shape"
    arity = (0, 1)

    shape: Annotated[tuple[Natural, ...], Field(max_length=8)]
    groups: Count = 1

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        if 0 not in self.shape:
            return [self.shape]
        if not inputs or len(inputs[0]) < 2:
            raise self.misfit("its shape has a 0, and no input tells what that is", "shape")
        width = math.prod(inputs[0][1:]) if len(self.shape) == 2 else inputs[0][1] // self.groups
        if not width:
            raise self.misfit(
                f"{self.groups} groups do not divide {inputs[0][1]} channels", "groups"
            )
        return [tuple(size or width for size in self.shape)]

    def slots(self, inputs: Sequence[Shape]) -> dict[str, Slot]:
        return {"weight": constant(self.shapes(inputs)[0], 0)}
