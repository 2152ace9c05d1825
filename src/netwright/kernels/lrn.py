"""Local response normalisation across channels: y = x * s^-0.75, s = k + scale * Σ x².

Nearly every net uses that exponent, and two square roots give it. Nothing is saved for the backward
pass, since recomputing `s` is cheaper than reading it.
"""

from collections.abc import Iterator
from typing import NamedTuple

from netwright.kernels.feature_maps import FeatureMap, Pixel
from netwright.kernels.jit.ir import loop, minimum
from netwright.kernels.jit.kernel import Job
from netwright.kernels.jit.vectors import Pointer, Vector, multiply_add, splat, vectors

BETA = 0.75
BLOCK = 8
"""This many pixels go through each stage together, so that loads do not stall on recent stores."""


class Options(NamedTuple):
    span: int
    """The number of pixels in a job."""
    pitch: int
    """The pixel stride in the scratch buffer, which has half a window of zeros at both ends."""
    tail: int
    size: int
    scale: float
    k: float


def normalise(
    job: Job, x: FeatureMap, dy: FeatureMap | None, result: FeatureMap, options: Options
) -> None:
    """Write `y` to `result`, or `dx` if there is a `dy`.

    `dx = dy * s^-beta - 2 * scale * beta * x * Σ dy * y / s`. The scratch buffer has three planes
    of `BLOCK` x `pitch` floats: the squares, the terms of that sum, and `dy * s^-beta`.
    """
    margin = options.size // 2
    squares, terms, direct = (job.scratch + plane * BLOCK * options.pitch for plane in range(3))
    for at, lanes in vectors(0, 2 * BLOCK * options.pitch, 0):
        (job.scratch + at).store(splat(0, lanes))

    def window_sum(start: Pointer, lanes: int) -> Vector:
        first, *others = ((start + offset).load(lanes) for offset in range(options.size))
        return sum(others, first)

    def block(first: int, count: int) -> Iterator[tuple[Pixel, int, int, Vector]]:
        for index, pixel in x.grid.pixels(first, count):
            for channel, lanes in vectors(0, x.channels, options.tail):
                value = (x.at(*pixel) + channel).load(lanes)
                yield pixel, channel, index * options.pitch + channel, value

    stop = minimum((job.number + 1) * options.span, x.grid.size)
    for first in loop(job.number * options.span, stop, BLOCK):
        count = minimum(BLOCK, stop - first)
        for _, _, slot, value in block(first, count):
            (squares + slot + margin).store(value * value)
        for pixel, channel, slot, value in block(first, count):
            s = multiply_add(window_sum(squares + slot, value.lanes), options.scale, options.k)
            inverse = 1 / s.apply("sqrt")
            power = inverse * inverse.apply("sqrt")
            if dy is None:
                (result.at(*pixel) + channel).store(value * power)
            else:
                scaled = (dy.at(*pixel) + channel).load(value.lanes) * power
                (direct + slot).store(scaled)
                (terms + slot + margin).store(scaled * value * inverse * inverse)
        for pixel, channel, slot, value in block(first, count) if dy else ():
            others = window_sum(terms + slot, value.lanes) * value
            dx = multiply_add(others, -2 * BETA * options.scale, (direct + slot).load(value.lanes))
            (result.at(*pixel) + channel).store(dx)
