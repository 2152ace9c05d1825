"""The way back through a bias and a leaky ReLU, in one pass."""

from typing import NamedTuple

import numpy as np

from netwright.kernels.maps import Map, clear, location, sloped
from netwright.kernels.threads import Kernel
from netwright.kernels.vectors import (
    LANES,
    Floats,
    load,
    load_first,
    splat,
    store,
    store_first,
)

PARTS = 16
"""Sums are made in this many parts, however many threads there are."""


class Gate(NamedTuple):
    dy: Map
    y: Map
    slope: float
    passed: Floats
    """Laid out as `y`. It gets the gradient before the ReLU, unless the slope is 1."""
    sums: Floats
    """For each part, that gradient's sums over the pixels."""
    pitch: int
    """From part to part."""


@Kernel
def gate(task: Gate, part: int, room: Floats) -> None:
    dy, y, sums = task.dy, task.y, task.sums + 4 * part * task.pitch
    zeros, slope = splat(np.float32(0), LANES), splat(np.float32(task.slope), LANES)
    lines = y.images * y.height
    clear(sums, task.pitch)
    for line in range(part * lines // PARTS, (part + 1) * lines // PARTS):
        image, row = line // y.height, line % y.height
        for column in range(y.width):
            given, at = location(dy, image, row, column), location(y, image, row, column)
            for i in range(0, y.channels, LANES):
                g = load_first(dy.floats, given + i, LANES, y.channels - i)
                if task.slope != 1:
                    own = load_first(y.floats, at + i, LANES, y.channels - i)
                    g = sloped(g, own, slope, zeros)
                    store_first(task.passed, at + i, g, y.channels - i)
                store(sums, i, load(sums, i, LANES) + g)
