"""Local response normalisation across channels: y = x * s^-0.75, s = k + scale * Σ x².

That power is nearly every net's choice, and two roots give it. Nothing is stored between the
passes: working out `s` again is cheaper than reading it.
"""

from typing import Any, NamedTuple

import numpy as np

from netwright.kernels.jit import inner
from netwright.kernels.maps import clear
from netwright.kernels.threads import Kernel
from netwright.kernels.vectors import (
    LANES,
    Floats,
    load,
    load_first,
    multiply_add,
    splat,
    square_root,
    store,
    store_first,
)

BETA = 0.75
RUN = 8
"""Pixels go through each stage together, so that a sum does not wait for the stores before it."""
JOB = 32 * RUN


class Lrn(NamedTuple):
    pixels: int
    channels: int
    pitch: int
    """Of a pixel in a thread's room, with zeros for half a window at both ends."""
    size: int
    scale: float
    k: float
    x: Floats
    result: Floats
    dy: Floats = 0


@inner
def _window_sum(task: Lrn, rows: Floats, at: int) -> Any:
    total = load(rows, at, LANES)
    for offset in range(1, task.size):
        total += load(rows, at + offset, LANES)
    return total


@Kernel
def normalise(task: Lrn, job: int, room: Floats) -> None:
    """With a `dy`, the result is `dy * s^-beta - 2 * scale * beta * x * Σ dy * y / s`."""
    channels, margin, plane = task.channels, task.size // 2, RUN * task.pitch
    squares, terms, direct = room, room + 4 * plane, room + 8 * plane
    scale, k = splat(np.float32(task.scale), LANES), splat(np.float32(task.k), LANES)
    factor = splat(np.float32(-2 * BETA * task.scale), LANES)
    clear(room, 2 * plane)
    for first in range(job * JOB, min(job * JOB + JOB, task.pixels), RUN):
        for stage in range(3 if task.dy else 2):
            for pixel in range(min(RUN, task.pixels - first)):
                for i in range(0, channels, LANES):
                    at, own, lanes = (
                        (first + pixel) * channels + i,
                        pixel * task.pitch + i,
                        channels - i,
                    )
                    x = load_first(task.x, at, LANES, lanes)
                    if stage == 0:
                        store(squares, own + margin, x * x)
                    elif stage == 1:
                        s = multiply_add(scale, _window_sum(task, squares, own), k)
                        inverse = splat(np.float32(1), LANES) / square_root(s)
                        power = inverse * square_root(inverse)
                        if task.dy:
                            store(direct, own, load_first(task.dy, at, LANES, lanes) * power)
                            term = load(direct, own, LANES) * x * inverse * inverse
                            store_first(terms, own + margin, term, lanes)
                        else:
                            store_first(task.result, at, x * power, lanes)
                    else:
                        others = _window_sum(task, terms, own) * x
                        dx = multiply_add(factor, others, load(direct, own, LANES))
                        store_first(task.result, at, dx, lanes)
