"""Pooling."""

import math
import operator
from collections.abc import Sequence
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from netwright.spec.document import Section
from netwright.spec.layers.base import Layer
from netwright.spec.types import (
    Array,
    Count,
    Many,
    Natural,
    Pair,
    Positive,
    Quirk,
    Shape,
    shape_text,
)


class Pool(Layer):
    """A window that slides over each channel."""

    shorthand = "kernel"

    kernel: Pair[Count] = (2, 2)
    """The size of the window."""
    stride: Pair[Count] | None = None
    """The step from one window to the next. By default it equals the kernel."""
    pad: Pair[Natural] = (0, 0)
    """The padding on each side."""
    extra: Pair[Natural] = (0, 0)
    """Additional padding at the bottom and on the right."""
    rounding: Literal["floor", "ceil"] = "floor"
    """How the number of windows is rounded. `ceil` adds a last window that overhangs the edge, if
    it starts inside the image."""
    outside: Quirk[Literal["drop", "refuse", "keep"]] = "drop"
    """What to do with a last window that would start outside the image. `keep` also allows any
    `pad`; a window without a pixel then gives 0, or the lowest float32 in max pooling."""

    @property
    def step(self) -> tuple[int, int]:
        """The stride, with the default filled in."""
        return self.stride or self.kernel

    @property
    def end_pad(self) -> tuple[int, int]:
        """The total padding at the bottom and on the right."""
        return self.pad[0] + self.extra[0], self.pad[1] + self.extra[1]

    @property
    def overhang(self) -> tuple[int, ...]:
        """The padding to add after `end_pad`, so that rounding down gives the same windows."""
        if self.rounding == "floor":
            return 0, 0
        if self.outside == "keep":
            return tuple(step - 1 for step in self.step)
        axes = zip(self.kernel, self.step, self.end_pad, strict=True)
        return tuple(max(min(step - 1, extent - 1 - end), 0) for extent, step, end in axes)

    @property
    def may_be_empty(self) -> bool:
        """Whether, at some input size, it keeps a window that has no pixel."""
        reach = map(operator.add, self.end_pad, self.overhang)
        return self.outside == "keep" and any(map(operator.ge, reach, self.kernel))

    @property
    def allows_empty_windows(self) -> bool:
        """Whether it accepts padding so wide that a window holds nothing else."""
        return self.outside == "keep"

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        batch, channels, *size = self.images(inputs[0])
        kernel = shape_text(self.kernel)
        windows = []
        axes = zip(size, self.kernel, self.step, self.pad, self.end_pad, strict=True)
        for length, extent, step, pad, end in axes:
            if end >= extent and not self.allows_empty_windows:
                message = f"with a pad of {end}, its {kernel} kernel has windows of padding alone"
                raise self.shape_error(message, "pad")
            steps, remainder = divmod(length + pad + end - extent, step)
            count = steps + 1
            overhangs = self.rounding == "ceil" and remainder > 0
            starts_inside = count * step < length + pad
            if overhangs and self.outside == "refuse" and not starts_inside:
                message = f"in {shape_text(inputs[0])} its last window would lie wholly outside"
                fix = "change the input's size, or the stride"
                raise self.fault("shape-mismatch", message, "stride", fix=fix)
            windows.append(count + (overhangs and (starts_inside or self.outside == "keep")))
        if min(windows) < 1:
            message = f"its {kernel} kernel is larger than its input of {shape_text(inputs[0])}"
            raise self.shape_error(message, "kernel")
        return [(batch, channels, *windows)]


class MaxPool(Pool):
    """Takes the largest value of each window. Padding never wins, and in a tie the first does.

    An optional second output holds the position of each maximum, `row * width + column`.
    """

    kind = "max_pool"
    half = "follows"
    per_channel = True
    saves_for_backward = "mask"

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        return super().shapes(inputs) * min(len(self.output_names), 2)


class StochasticPool(Pool):
    """In training, draws one value of each window, with a probability proportional to its size.

    The values must not be negative. In the other phases it gives the mean under those
    probabilities, `Σ x² / Σ x`.
    """

    kind = "stochastic_pool"
    draws = True
    is_discontinuous = True


class AvgPool(Pool):
    """Takes the mean of each window. Any part that overhangs the padding is not counted."""

    kind = "avg_pool"
    half = "follows"
    per_channel = True
    keeps_scale = True

    count_padding: bool = True
    """Count the padding's zeros in the mean. False divides by the number of real pixels."""

    @property
    def allows_empty_windows(self) -> bool:
        return self.count_padding or self.outside == "keep"


class SumPool(Pool):
    """Takes the sum of each window."""

    kind = "sum_pool"
    per_channel = True


class Blur(Layer):
    """Smooths and subsamples each channel with a fixed kernel, over zero padding (Zhang, 2019)."""

    kind = "blur"
    shorthand = "stride"

    stride: Pair[Count] = (2, 2)
    """The step from one position of the kernel to the next."""
    taps: Annotated[Many[Positive], Field(min_length=1)] = (1, 2, 1)
    """The kernel along each axis. It is scaled to a sum of 1."""

    @property
    def margin(self) -> int:
        """The padding on each side."""
        return (len(self.taps) - 1) // 2

    def filters(self, channels: int) -> Array:
        """Return the weight of the equivalent depthwise convolution."""
        kernel: Array = np.outer(self.taps, self.taps) / sum(self.taps) ** 2
        return np.tile(kernel, (channels, 1, 1, 1))

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        window = {"kernel": len(self.taps), "stride": self.stride, "pad": self.margin}
        return SumPool.model_validate(Section(self.at(), name=self.name, **window)).shapes(inputs)


class GlobalPool(Layer):
    """Takes the mean or the largest value of each channel, which gives N x C x 1 x 1."""

    kind = "global_pool"
    shorthand = "mode"
    half = "follows"
    per_channel = True
    keeps_scale = True

    mode: Literal["avg", "max"] = "avg"
    """Whether to take the mean or the maximum."""

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        return [(*self.images(inputs[0])[:2], 1, 1)]


class PyramidPool(Layer):
    """Spatial pyramid pooling into 1, 2x2, 4x4, ... bins, as one row per sample (He et al., 2014).

    With a single level, the result keeps its four axes.
    """

    kind = "pyramid_pool"
    shorthand = "levels"

    levels: Annotated[int, Field(gt=0, le=16)]
    """The number of levels in the pyramid."""
    mode: Literal["avg", "max"] = "max"
    """Whether to take the mean or the maximum of each bin."""

    def pools(self, shape: Sequence[int]) -> list[Pool]:
        """Return the pooling layer of each level, for an input of this shape."""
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
