"""Batch normalisation, fused with the addition of a shortcut and with a leaky ReLU.

Values are taken from an origin near each channel's mean, so that a large mean cancels no digits.
"""

from typing import Any, NamedTuple

import numpy as np

from netwright.kernels.jit import inner
from netwright.kernels.maps import clear, leaky, sloped
from netwright.kernels.threads import Kernel
from netwright.kernels.vectors import (
    LANES,
    Floats,
    load,
    load_first,
    multiply_add,
    splat,
    store,
    store_first,
)

PARTS = 32
"""Sums are made in this many parts, however many threads there are."""
TERMS = ORIGIN, GAIN, BIAS, SLOPE, OFFSET = range(5)
"""The rows of numbers per channel: `y = (x - origin) * gain + bias`, and
`dx = g * gain + (x - origin) * slope + offset`, where `g` is the gradient before the ReLU."""
_RUN = 2048
"""The floats that are gone through once for each vector of channels."""


class Norm(NamedTuple):
    """Maps here are dense rows of channels, one for each pixel. An address of 0 is none."""

    pixels: int
    channels: int
    pitch: int
    """Of the terms and the sums."""
    terms: Floats
    leak: float
    x: Floats
    y: Floats
    """The way back needs it only after a shortcut."""
    other: Floats = 0
    """The shortcut, or its gradient."""
    sums: Floats = 0
    """Two rows for each part."""
    dy: Floats = 0
    dy_step: int = 0
    dx: Floats = 0


@inner
def _runs(task: Norm, part: int) -> tuple[int, int, int]:
    first, end = part * task.pixels // PARTS, (part + 1) * task.pixels // PARTS
    return first, end, max(_RUN // task.channels, 4)


@inner
def _term(task: Norm, row: int, channel: int) -> Any:
    return load(task.terms, row * task.pitch + channel, LANES)


@inner
def _read(task: Norm, floats: Floats, pixel: int, channel: int) -> Any:
    return load_first(floats, pixel * task.channels + channel, LANES, task.channels - channel)


@inner
def _write(task: Norm, floats: Floats, pixel: int, channel: int, value: Any) -> None:
    store_first(floats, pixel * task.channels + channel, value, task.channels - channel)


@inner
def _passed(task: Norm, pixel: int, channel: int, normalised: Any) -> Any:
    g = load_first(task.dy, pixel * task.dy_step + channel, LANES, task.channels - channel)
    if task.leak == 1:
        return g
    y = _read(task, task.y, pixel, channel) if task.y else normalised
    return sloped(g, y, splat(np.float32(task.leak), LANES), splat(np.float32(0), LANES))


@Kernel
def sums(task: Norm, part: int, room: Floats) -> None:
    """Of `g` and of `g * (x - origin)`. Without a `dy`, `g` is `x - origin` too."""
    (first, end, run), own = _runs(task, part), task.sums + 8 * part * task.pitch
    clear(own, 2 * task.pitch)
    for start in range(first, end, run):
        for i in range(0, task.channels, LANES):
            origin, gain, bias = _term(task, ORIGIN, i), _term(task, GAIN, i), _term(task, BIAS, i)
            plain = products = splat(np.float32(0), LANES)
            for pixel in range(start, min(start + run, end)):
                g = x = _read(task, task.x, pixel, i) - origin
                if task.dy:
                    g = _passed(task, pixel, i, multiply_add(x, gain, bias))
                    if task.other:
                        _write(task, task.other, pixel, i, g)
                plain, products = plain + g, multiply_add(g, x, products)
            store(own, i, load(own, i, LANES) + plain)
            store(own, task.pitch + i, load(own, task.pitch + i, LANES) + products)


@Kernel
def normalise(task: Norm, part: int, room: Floats) -> None:
    """Write `y`; or with a `dy`, write `dx`."""
    first, end, _ = _runs(task, part)
    zeros, leak = splat(np.float32(0), LANES), splat(np.float32(task.leak), LANES)
    for pixel in range(first, end):
        for i in range(0, task.channels, LANES):
            x, gain = _read(task, task.x, pixel, i) - _term(task, ORIGIN, i), _term(task, GAIN, i)
            y = multiply_add(x, gain, _term(task, BIAS, i))
            if task.dy:
                rest = multiply_add(x, _term(task, SLOPE, i), _term(task, OFFSET, i))
                _write(
                    task, task.dx, pixel, i, multiply_add(_passed(task, pixel, i, y), gain, rest)
                )
            else:
                y = y + _read(task, task.other, pixel, i) if task.other else y
                _write(task, task.y, pixel, i, y if task.leak == 1 else leaky(y, leak, zeros))
