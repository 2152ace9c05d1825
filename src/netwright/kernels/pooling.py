"""Max and average pooling on NHWC feature maps, and their gradients."""

from typing import NamedTuple

import numpy as np

from netwright.kernels.feature_maps import (
    Epilogue,
    FeatureMap,
    Window,
    fill_zeros,
    leaky_relu,
    offset_of,
)
from netwright.kernels.jit import inlined
from netwright.kernels.simd import (
    LANES,
    FloatPtr,
    load_masked,
    load_scalar,
    splat,
    store_masked,
    where,
)
from netwright.kernels.threads import Kernel


class Args(NamedTuple):
    """The arguments of both kernels, which average if `scales` is given and else take maxima."""

    x: FeatureMap
    y: FeatureMap
    window: Window
    scales: FloatPtr
    """For an average: the reciprocal of each window's size, as output rows x columns."""
    argmax: FloatPtr
    """For a maximum, if not 0: the tap that each output came from, as a float, in the layout of a
    contiguous `y`."""
    epilogue: Epilogue


@inlined
def _span(index: int, stride: int, pad: int, size: int, length: int) -> tuple[int, int, int]:
    """Return where a window starts along one axis, and the range of its taps that are inside."""
    start = index * stride - pad
    return start, max(-start, 0), min(size, length - start)


@Kernel
def forward(args: Args, line: int, scratch: FloatPtr) -> None:
    """Pool `x` into a contiguous `y`, then apply the bias and the ReLU. A job is one output row."""
    x, y, window, epilogue = args.x, args.y, args.window, args.epilogue
    image, row = line // y.height, line % y.height
    top, first_row, end_row = _span(row, window.stride_y, window.pad_top, window.height, x.height)
    zeros = splat(np.float32(0), LANES)
    slope = splat(np.float32(epilogue.slope), LANES)
    for column in range(y.width):
        left, first, end = _span(column, window.stride_x, window.pad_left, window.width, x.width)
        for i in range(0, y.channels, LANES):
            lanes = y.channels - i
            corner = offset_of(x, image, top, left) + i
            result = zeros if args.scales else splat(np.float32(-np.inf), LANES)
            best_tap = splat(np.float32(first_row * window.width + first), LANES)
            for tap_row in range(first_row, end_row):
                for tap_column in range(first, end):
                    at = corner + tap_row * x.row_stride + tap_column * x.pixel_stride
                    value = load_masked(x.data, at, LANES, lanes)
                    if args.scales:
                        result += value
                    else:
                        tap = splat(np.float32(tap_row * window.width + tap_column), LANES)
                        best_tap = where(value, ">", result, tap, best_tap)
                        larger = where(value, ">", result, value, result)
                        result = where(value, "!=", value, value, larger)  # a NaN is passed on
            if args.scales:
                result = result * splat(load_scalar(args.scales, row * y.width + column), LANES)
            if epilogue.bias:
                result += load_masked(epilogue.bias, i, LANES, lanes)
            if epilogue.slope != 1:
                result = leaky_relu(result, slope, zeros)
            at = (line * y.width + column) * y.channels + i
            store_masked(y.data, at, result, lanes)
            if args.argmax:
                store_masked(args.argmax, at, best_tap, lanes)


@Kernel
def backward(args: Args, line: int, scratch: FloatPtr) -> None:
    """Write the input's gradient to `x`, given the output's in `y`. A job is one input row."""
    dx, dy, window = args.x, args.y, args.window
    image = line // dx.height
    input_row = line % dx.height
    zeros = splat(np.float32(0), LANES)
    start = offset_of(dx, image, input_row, 0)
    reach = input_row + window.pad_top
    first_row = max((reach - window.height) // window.stride_y + 1, 0)
    end_row = min(reach // window.stride_y + 1, dy.height)
    is_covered = (
        window.stride_x == window.width and dy.width * window.width >= dx.width + window.pad_left
    )
    if first_row >= end_row or not is_covered:
        fill_zeros(dx.data + 4 * start, dx.width * dx.channels)
    for row in range(first_row, end_row):
        tap_row = reach - row * window.stride_y
        for column in range(dy.width):
            left, first, end = _span(
                column, window.stride_x, window.pad_left, window.width, dx.width
            )
            pixel = (image * dy.height + row) * dy.width + column
            for i in range(0, dy.channels, LANES):
                lanes = dy.channels - i
                best_tap = zeros
                g = load_masked(dy.data, offset_of(dy, image, row, column) + i, LANES, lanes)
                if args.scales:
                    g = g * splat(load_scalar(args.scales, row * dy.width + column), LANES)
                else:
                    best_tap = load_masked(args.argmax, pixel * dy.channels + i, LANES, lanes)
                for tap_column in range(first, end):
                    index = 0 if args.scales else tap_row * window.width + tap_column
                    tap = splat(np.float32(index), LANES)
                    at = start + (left + tap_column) * dx.pixel_stride + i
                    value = where(best_tap, "==", tap, g, zeros)
                    if first_row < row or window.stride_x < window.width:
                        value += load_masked(dx.data, at, LANES, lanes)
                    store_masked(dx.data, at, value, lanes)
