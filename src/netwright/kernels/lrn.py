"""Local response normalisation across channels: y = x * s^-beta, s = k + scale * Σ x².

Nothing is stored between the passes: working out `s` again is cheaper than reading it.
"""

import numpy as np
from numba import prange

from netwright.kernels.jit import Array, parallel, serial, share

_PARTS = 64


@serial
def _window_sums(padded: Array, size: int, sums: Array) -> None:
    sums[:] = 0
    for offset in range(size):
        window = padded[offset:]
        for c in range(len(sums)):
            sums[c] += window[c]


@serial
def _divisors(x: Array, size: int, options: Array, padded: Array, s: Array, power: Array) -> None:
    """Fill in `s`, and `power` = s^-beta, for one pixel."""
    scale, beta, k = options[0], options[1], options[2]
    inner = padded[size // 2 :]
    for c in range(len(x)):
        inner[c] = x[c] * x[c]
    _window_sums(padded, size, s)
    for c in range(len(x)):
        s[c] = k + scale * s[c]
    if beta == 0.75:  # nearly every net's choice; roots are vectorised and powers are not
        for c in range(len(x)):
            root = np.sqrt(s[c])
            power[c] = np.reciprocal(root * np.sqrt(root))
    else:
        for c in range(len(x)):
            power[c] = s[c] ** -beta


@serial
def _forward_rows(x: Array, size: int, options: Array, y: Array, rows: range) -> None:
    channels = x.shape[1]
    padded = np.zeros(channels + size, x.dtype)
    s, power = np.empty(channels, x.dtype), np.empty(channels, x.dtype)
    for row in rows:
        _divisors(x[row], size, options, padded, s, power)
        for c in range(channels):
            y[row, c] = x[row, c] * power[c]


@serial
def _backward_rows(x: Array, dy: Array, size: int, options: Array, dx: Array, rows: range) -> None:
    channels = x.shape[1]
    padded = np.zeros(channels + size, x.dtype)
    s, power = np.empty(channels, x.dtype), np.empty(channels, x.dtype)
    inner, factor = padded[size // 2 :], (options[0] + options[0]) * options[1]
    for row in rows:
        _divisors(x[row], size, options, padded, s, power)
        for c in range(channels):
            inner[c] = dy[row, c] * x[row, c] * power[c] / s[c]
        _window_sums(padded, size, s)
        for c in range(channels):
            dx[row, c] = dy[row, c] * power[c] - factor * x[row, c] * s[c]


@parallel
def forward(x: Array, size: int, options: Array, y: Array) -> None:
    """`options` holds scale, beta and k, in the type of `x`."""
    for part in prange(_PARTS):
        _forward_rows(x, size, options, y, share(np.int64(part), _PARTS, len(x)))


@parallel
def backward(x: Array, dy: Array, size: int, options: Array, dx: Array) -> None:
    """dx = dy * s^-beta - 2 * scale * beta * x * Σ dy * x * s^(-beta - 1)."""
    for part in prange(_PARTS):
        _backward_rows(x, dy, size, options, dx, share(np.int64(part), _PARTS, len(x)))
