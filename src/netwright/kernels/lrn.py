"""Local response normalisation across channels: y = x * s^-0.75, s = k + scale * Σ x².

Nearly every net uses that exponent, and two square roots give it. Nothing is saved for the backward
pass, since recomputing `s` is cheaper than reading it.
"""

from typing import Any, NamedTuple

import numpy as np

from netwright.kernels.feature_maps import fill_zeros
from netwright.kernels.jit import inlined
from netwright.kernels.simd import (
    LANES,
    FloatPtr,
    load,
    load_masked,
    multiply_add,
    splat,
    square_root,
    store,
    store_masked,
)
from netwright.kernels.threads import Kernel

BETA = 0.75
BLOCK = 8
"""This many pixels go through each stage together, so that loads do not stall on recent stores."""
PIXELS_PER_JOB = 32 * BLOCK


class Args(NamedTuple):
    """The arguments of `normalise`. Feature maps are contiguous, as pixels x channels."""

    pixels: int
    channels: int
    pitch: int
    """The pixel stride in the scratch buffer, which has half a window of zeros at both ends."""
    size: int
    scale: float
    k: float
    x: FloatPtr
    result: FloatPtr
    dy: FloatPtr = 0


@inlined
def _window_sum(args: Args, rows: FloatPtr, at: int) -> Any:
    total = load(rows, at, LANES)
    for offset in range(1, args.size):
        total += load(rows, at + offset, LANES)
    return total


@Kernel
def normalise(args: Args, job: int, scratch: FloatPtr) -> None:
    """Write `y` to `result`, or `dx` if there is a `dy`. A job is `PIXELS_PER_JOB` pixels.

    `dx = dy * s^-beta - 2 * scale * beta * x * Σ dy * y / s`. `scratch` holds three planes of
    `BLOCK` x `pitch` floats: the squares, the terms of that sum, and `dy * s^-beta`.
    """
    channels = args.channels
    margin = args.size // 2
    plane = BLOCK * args.pitch
    squares = scratch
    terms = scratch + 4 * plane
    direct = scratch + 8 * plane
    scale = splat(np.float32(args.scale), LANES)
    k = splat(np.float32(args.k), LANES)
    factor = splat(np.float32(-2 * BETA * args.scale), LANES)
    fill_zeros(scratch, 2 * plane)
    start = job * PIXELS_PER_JOB
    for first in range(start, min(start + PIXELS_PER_JOB, args.pixels), BLOCK):
        for stage in range(3 if args.dy else 2):
            for pixel in range(min(BLOCK, args.pixels - first)):
                for i in range(0, channels, LANES):
                    at = (first + pixel) * channels + i
                    slot = pixel * args.pitch + i
                    lanes = channels - i
                    x = load_masked(args.x, at, LANES, lanes)
                    if stage == 0:
                        store(squares, slot + margin, x * x)
                    elif stage == 1:
                        s = multiply_add(scale, _window_sum(args, squares, slot), k)
                        inverse = splat(np.float32(1), LANES) / square_root(s)
                        power = inverse * square_root(inverse)
                        if args.dy:
                            store(direct, slot, load_masked(args.dy, at, LANES, lanes) * power)
                            term = load(direct, slot, LANES) * x * inverse * inverse
                            store_masked(terms, slot + margin, term, lanes)
                        else:
                            store_masked(args.result, at, x * power, lanes)
                    else:
                        others = _window_sum(args, terms, slot) * x
                        dx = multiply_add(factor, others, load(direct, slot, LANES))
                        store_masked(args.result, at, dx, lanes)
