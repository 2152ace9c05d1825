"""Batch normalisation, fused with the addition of a shortcut and with ReLU.

All arithmetic is in float64, in which no square of a float32 overflows. Several pixels share a
row, with the per-channel vectors repeated to match, so that few channels still fill the lanes.
An array that is not wanted is passed with no rows.
"""

import numpy as np
from numba import prange

from netwright.kernels.jit import Array, parallel, serial, share

PARTS = 16
"""Sums are made in this many parts, however many threads there are."""

_ROW_LENGTH = 512


def pixels_per_row(pixels: int, channels: int) -> int:
    return next(n for n in range(max(_ROW_LENGTH // channels, 1), 0, -1) if pixels % n == 0)


@parallel
def moments(x: Array, origin: Array, sums: Array, squares: Array) -> None:
    """Per part and column, Σ (x - origin) and Σ (x - origin)².

    With a sample of each channel as the origin, a large mean cancels no digits of the variance.
    """
    for part in prange(PARTS):
        _moment_rows(x, origin, sums[part], squares[part], share(np.int64(part), PARTS, len(x)))


@serial
def _moment_rows(x: Array, origin: Array, sums: Array, squares: Array, rows: range) -> None:
    for row in rows:
        for c in range(x.shape[1]):
            offset = x[row, c] - origin[c]
            sums[c] += offset
            squares[c] += offset * offset


@parallel
def normalise(x: Array, terms: Array, shortcut: Array, floor: float, y: Array) -> None:
    """y = max((x - mean) * gain + bias + shortcut, floor), with `terms` = mean, gain, bias."""
    for part in prange(PARTS):
        _normalise_rows(x, terms, shortcut, floor, y, share(np.int64(part), PARTS, len(x)))


@serial
def _normalise_rows(
    x: Array, terms: Array, shortcut: Array, floor: float, y: Array, rows: range
) -> None:
    mean, gain, bias = terms[0], terms[1], terms[2]
    nothing = np.zeros(x.shape[1], x.dtype)
    for row in rows:
        added = shortcut[row] if len(shortcut) else nothing
        for c in range(x.shape[1]):
            value = (x[row, c] - mean[c]) * gain[c] + bias[c] + added[c]
            y[row, c] = floor if value < floor else value


@parallel
def gradient_sums(
    x: Array, y: Array, dy: Array, mean: Array, passed: Array, sums: Array, products: Array
) -> None:
    """Per part and column, Σ g and Σ g * (x - mean).

    With a ReLU, whose output is `y`, g is the part of `dy` that passes it, and is written to
    `passed`. Otherwise g is `dy`.
    """
    for part in prange(PARTS):
        rows = share(np.int64(part), PARTS, len(x))
        _gradient_sum_rows(x, y, dy, mean, passed, sums[part], products[part], rows)


@serial
def _gradient_sum_rows(
    x: Array,
    y: Array,
    dy: Array,
    mean: Array,
    passed: Array,
    sums: Array,
    products: Array,
    rows: range,
) -> None:
    zero = x.dtype.type(0)
    for row in rows:
        g = dy[row]
        if len(y):
            for c in range(len(g)):
                value = g[c]
                passed[row, c] = zero if y[row, c] <= zero else value
            g = passed[row]
        for c in range(len(g)):
            sums[c] += g[c]
            products[c] += g[c] * (x[row, c] - mean[c])


@parallel
def input_gradient(x: Array, g: Array, terms: Array, dx: Array) -> None:
    """dx = (g - offset - (x - mean) * slope) * gain, with `terms` = mean, gain, offset, slope."""
    for part in prange(PARTS):
        _input_gradient_rows(x, g, terms, dx, share(np.int64(part), PARTS, len(x)))


@serial
def _input_gradient_rows(x: Array, g: Array, terms: Array, dx: Array, rows: range) -> None:
    mean, gain, offset, slope = terms[0], terms[1], terms[2], terms[3]
    for row in rows:
        for c in range(x.shape[1]):
            dx[row, c] = (g[row, c] - offset[c] - (x[row, c] - mean[c]) * slope[c]) * gain[c]
