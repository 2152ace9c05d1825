"""Channels-last feature maps, convolution windows, and the epilogue that is fused into a store."""

from typing import Any, NamedTuple

import numpy as np

from netwright.kernels.jit import inlined, outlined
from netwright.kernels.simd import LANES, FloatPtr, load_masked, splat, store, store_masked, where


class FeatureMap(NamedTuple):
    """A strided NHWC view, which may be a slice of a larger map. The channel stride is always 1."""

    data: FloatPtr
    images: int
    height: int
    width: int
    channels: int
    image_stride: int
    row_stride: int
    pixel_stride: int


class Window(NamedTuple):
    """A sliding window: its size, its strides, and the padding above and to the left."""

    height: int
    width: int
    stride_y: int
    stride_x: int
    pad_top: int
    pad_left: int


class Epilogue(NamedTuple):
    """What is applied to a sum as it is stored: `leaky_relu(sum + bias + shortcut)`.

    An address of 0 means that the operand is absent, and a slope of 1 that there is no ReLU.
    """

    bias: FloatPtr = 0
    shortcut: FloatPtr = 0
    """The residual input, in the layout of the output."""
    slope: float = 1.0


@inlined
def offset_of(x: FeatureMap, image: int, row: int, column: int) -> int:
    """Return the offset of a pixel's first channel, in floats."""
    return image * x.image_stride + row * x.row_stride + column * x.pixel_stride


@inlined
def advanced(data: FloatPtr, count: int) -> FloatPtr:
    """Return the address `count` floats further on. A null address stays null."""
    return data + 4 * count if data else 0


@inlined
def leaky_select(value: Any, sign: Any, slope: Any, zeros: Any) -> Any:
    """Return `value`, times `slope` where `sign <= 0`. A slope of 0 turns even a NaN to 0."""
    return where(sign, "<=", zeros, where(slope, "==", zeros, zeros, value * slope), value)


@inlined
def leaky_relu(value: Any, slope: Any, zeros: Any) -> Any:
    return leaky_select(value, value, slope, zeros)


@outlined
def fill_zeros(data: FloatPtr, count: int) -> None:
    for at in range(0, count, LANES):
        store_masked(data, at, splat(np.float32(0), LANES), count - at)


@outlined
def copy_padded(
    x: FeatureMap, image: int, top: int, left: int, rows: int, columns: int, scratch: FloatPtr
) -> None:
    """Copy a region of an image to `scratch` as rows x columns x channels, padding it with zeros.

    It may write up to one vector past the end.
    """
    first, last = min(max(-left, 0), columns), max(min(x.width - left, columns), 0)
    is_contiguous = x.pixel_stride == x.channels
    zeros = splat(np.float32(0), LANES)
    length = (last - first) * x.channels if is_contiguous else x.channels
    for row in range(rows):
        at = row * columns * x.channels
        end = (row + 1) * columns * x.channels
        if 0 <= top + row < x.height and first < last:
            for i in range(0, first * x.channels, LANES):
                store(scratch, at + i, zeros)
            at += first * x.channels
            start = offset_of(x, image, top + row, left + first)
            for _ in range(1 if is_contiguous else last - first):
                for i in range(0, length, LANES):
                    store(scratch, at + i, load_masked(x.data, start + i, LANES, length - i))
                at += length
                start += x.pixel_stride
        for i in range(at, end, LANES):
            store(scratch, i, zeros)
