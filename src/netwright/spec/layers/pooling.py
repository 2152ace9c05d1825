"""Pooling."""

from collections.abc import Sequence
from typing import Literal

from netwright.spec.layers.base import Layer
from netwright.spec.types import Count, Natural, Pair, Shape, shape_text


class Pool(Layer):
    """A window that slides over each channel."""

    shorthand = "kernel"

    kernel: Pair[Count] = (2, 2)
    stride: Pair[Count] | None = None
    """By default, the kernel."""
    pad: Pair[Natural] = (0, 0)
    """On each side."""
    rounding: Literal["floor", "ceil"] = "floor"
    """`ceil` adds a last window that overhangs the edge, if it starts inside the picture."""

    @property
    def step(self) -> tuple[int, int]:
        return self.stride or self.kernel

    @property
    def allows_empty_windows(self) -> bool:
        return False

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        batch, channels, *size = self.pictures(inputs[0])
        kernel, windows = shape_text(self.kernel), []
        for length, extent, step, pad in zip(size, self.kernel, self.step, self.pad, strict=True):
            if pad >= extent and not self.allows_empty_windows:
                message = f"with a pad of {pad}, its {kernel} kernel has windows of padding alone"
                raise self.misfit(message, "pad")
            if (room := length + 2 * pad - extent) < 0:
                message = f"its {kernel} kernel is larger than its input of {shape_text(inputs[0])}"
                raise self.misfit(message, "kernel")
            count = room // step + 1
            overhangs = self.rounding == "ceil" and room % step > 0 and count * step < length + pad
            windows.append(count + overhangs)
        return [(batch, channels, *windows)]


class MaxPool(Pool):
    """The largest value of each window. Padding never wins; of equal values the first does."""

    kind = "max_pool"


class AvgPool(Pool):
    """The mean of each window. What overhangs the padding never counts."""

    kind = "avg_pool"

    count_padding: bool = True
    """Count the padding's zeros, instead of dividing by the real pixels alone."""

    @property
    def allows_empty_windows(self) -> bool:
        return self.count_padding


class GlobalPool(Layer):
    """The mean or the largest value of each channel, as N x C x 1 x 1."""

    kind = "global_pool"
    shorthand = "mode"

    mode: Literal["avg", "max"] = "avg"

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        return [(*self.pictures(inputs[0])[:2], 1, 1)]
