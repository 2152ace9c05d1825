"""Pooling."""

import math
import operator
from collections.abc import Sequence
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from netwright.spec.document import Section
from netwright.spec.layers.base import Layer
from netwright.spec.types import Array, Count, Many, Natural, Pair, Positive, Shape, shape_text


class Pool(Layer):
    """A window that slides over each channel."""

    shorthand = "kernel"

    kernel: Pair[Count] = (2, 2)
    stride: Pair[Count] | None = None
    """By default, the kernel."""
    pad: Pair[Natural] = (0, 0)
    """On each side."""
    extra: Pair[Natural] = (0, 0)
    """More padding, at the bottom and on the right."""
    rounding: Literal["floor", "ceil"] = "floor"
    """`ceil` adds a last window that overhangs the edge, if it starts inside the image."""
    outside: Literal["drop", "refuse", "keep"] = "drop"
    """What to do where it would start outside. `keep` also allows any `pad`; a window without a
    pixel gives 0, or as a maximum the lowest float32."""

    @property
    def step(self) -> tuple[int, int]:
        return self.stride or self.kernel

    @property
    def end_pad(self) -> tuple[int, int]:
        return self.pad[0] + self.extra[0], self.pad[1] + self.extra[1]

    @property
    def overhang(self) -> tuple[int, ...]:
        """The further padding after `end_pad` with which rounding down gives the same windows."""
        if self.rounding == "floor":
            return 0, 0
        if self.outside == "keep":
            return tuple(step - 1 for step in self.step)
        axes = zip(self.kernel, self.step, self.end_pad, strict=True)
        return tuple(max(min(step - 1, extent - 1 - end), 0) for extent, step, end in axes)

    @property
    def may_be_empty(self) -> bool:
        """Whether at some size a window that it keeps has no pixel."""
        reach = map(operator.add, self.end_pad, self.overhang)
        return self.outside == "keep" and any(map(operator.ge, reach, self.kernel))

    @property
    def allows_empty_windows(self) -> bool:
        return self.outside == "keep"

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        batch, channels, *size = self.images(inputs[0])
        kernel, windows = shape_text(self.kernel), []
        axes = zip(size, self.kernel, self.step, self.pad, self.end_pad, strict=True)
        for length, extent, step, pad, end in axes:
            if end >= extent and not self.allows_empty_windows:
                message = f"with a pad of {end}, its {kernel} kernel has windows of padding alone"
                raise self.misfit(message, "pad")
            room = length + pad + end - extent
            count, overhangs = room // step + 1, self.rounding == "ceil" and room % step > 0
            starts_inside = count * step < length + pad
            if overhangs and self.outside == "refuse" and not starts_inside:
                message = f"in {shape_text(inputs[0])} its last window would lie wholly outside"
                fix = "change the input's size, or the stride"
                raise self.fault("shape-mismatch", message, "stride", fix=fix)
            windows.append(count + (overhangs and (starts_inside or self.outside == "keep")))
        if min(windows) < 1:
            message = f"its {kernel} kernel is larger than its input of {shape_text(inputs[0])}"
            raise self.misfit(message, "kernel")
        return [(batch, channels, *windows)]


class MaxPool(Pool):
    """The largest value of each window. Padding never wins; of equal values the first does.

    A second output holds each winner's place, `row * width + column`.
    """

    kind = "max_pool"
    half = "follows"
    per_channel = True
    saves_for_backward = "mask"

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        return super().shapes(inputs) * min(len(self.output_names), 2)


class StochasticPool(Pool):
    """For values from 0 up: in training one of each window, drawn in proportion to its size.

    In the other phases it is the mean under those weights, `Σ x² / Σ x`.
    """

    kind = "stochastic_pool"
    draws = True
    jumps = True


class AvgPool(Pool):
    """The mean of each window. What overhangs the padding never counts."""

    kind = "avg_pool"
    half = "follows"
    per_channel = True
    keeps_scale = True

    count_padding: bool = True
    """Count the padding's zeros, instead of dividing by the real pixels alone."""

    @property
    def allows_empty_windows(self) -> bool:
        return self.count_padding or self.outside == "keep"


class SumPool(Pool):
    """The sum of each window."""

    kind = "sum_pool"
    per_channel = True


class Blur(Layer):
    """Each channel smoothed by a fixed kernel, over zero padding (Zhang, 2019)."""

    kind = "blur"
    shorthand = "stride"

    stride: Pair[Count] = (2, 2)
    taps: Annotated[Many[Positive], Field(min_length=1)] = (1, 2, 1)
    """The kernel along each axis, which is scaled to a sum of 1."""

    @property
    def margin(self) -> int:
        return (len(self.taps) - 1) // 2

    def filters(self, channels: int) -> Array:
        kernel: Array = np.outer(self.taps, self.taps) / sum(self.taps) ** 2
        return np.tile(kernel, (channels, 1, 1, 1))

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        window = {"kernel": len(self.taps), "stride": self.stride, "pad": self.margin}
        return SumPool.model_validate(Section(self.at(), name=self.name, **window)).shapes(inputs)


class GlobalPool(Layer):
    """The mean or the largest value of each channel, as N x C x 1 x 1."""

    kind = "global_pool"
    shorthand = "mode"
    half = "follows"
    per_channel = True
    keeps_scale = True

    mode: Literal["avg", "max"] = "avg"

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        return [(*self.images(inputs[0])[:2], 1, 1)]


class PyramidPool(Layer):
    """Pooling into 1, 2x2, 4x4, ... bins, joined as one row per sample (He et al., 2014).

    With a single level, the result keeps its four axes.
    """

    kind = "pyramid_pool"
    shorthand = "levels"

    levels: Annotated[int, Field(gt=0, le=16)]
    mode: Literal["avg", "max"] = "max"

    def pools(self, shape: Sequence[int]) -> list[Pool]:
        cls = MaxPool if self.mode == "max" else AvgPool
        pools: list[Pool] = []
        for bins in (2**level for level in range(self.levels)):
            kernel = [math.ceil(length / bins) for length in shape[2:]]
            pad = [
                (k * bins - length + 1) // 2 for k, length in zip(kernel, shape[2:], strict=True)
            ]
            fields = Section(self.at(), name=self.name, kernel=kernel, pad=pad, rounding="ceil")
            pools.append(cls.model_validate(fields))
        return pools

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        levels = [pool.shapes(inputs)[0] for pool in self.pools(self.images(inputs[0]))]
        values = sum(math.prod(level[1:]) for level in levels)
        return levels if self.levels == 1 else [(inputs[0][0], values)]
