"""Pooling, and the gradient of max pooling. That of a sum over windows is such a sum again."""

import math
from typing import Literal, NamedTuple

from netwright.kernels.epilogue import Epilogue
from netwright.kernels.feature_maps import FeatureMap
from netwright.kernels.jit.ir import Variable
from netwright.kernels.jit.kernel import Job
from netwright.kernels.jit.vectors import Vector, splat, where
from netwright.kernels.sliding import Walk, strips

Mode = Literal["sum", "max", "or"]
MAX_TAPS = 256
"""The tap that a maximum came from is kept in one byte."""


def _combined(mode: Mode, total: Vector, value: Vector) -> Vector:
    if mode == "sum":
        return total + value
    if mode == "or":
        return (total.bits_as("i32") | value.bits_as("i32")).bits_as("float")
    # A NaN sets all bits, which is a NaN that no later value exceeds.
    larger = where(value > total, value, total).bits_as("i32")
    return (larger | where(value != value, larger.like(-1), 0)).bits_as("float")


def _bytes(x: FeatureMap) -> FeatureMap:
    return x._replace(data=x.data.of("i8"))


def pool(
    job: Job, x: FeatureMap, mode: Mode, argmax: FeatureMap | None, walk: Walk, epilogue: Epilogue
) -> None:
    """Combine the values of each window. `argmax` gets the first tap of each maximum, in bytes."""
    width = walk.window.width
    for strip in strips(job, walk):
        strip.prefetch(x)
        outputs = range(strip.stretch.outputs)
        totals = [Variable(splat(-math.inf if mode == "max" else 0, strip.lanes)) for _ in outputs]
        first_taps = {i: tap for _, readers in strip.columns()[::-1] for i, tap in readers}
        starts = (strip.tap_rows[0] * width + first_taps[i] for i in outputs if argmax)
        best = [Variable(splat(start, strip.lanes, "i32")) for start in starts]
        for row in strip.rows():
            taps = [splat(row * width + tap, strip.lanes, "i32") for tap in range(width) if argmax]
            for column, readers in strip.columns():
                value = strip.input_at(x, row, column).load(strip.lanes)
                for i, tap in readers:
                    if argmax:
                        best[i].value = where(value > totals[i].value, taps[tap], best[i].value)
                    totals[i].value = _combined(mode, totals[i].value, value)
        if argmax:
            for pixel, tap_numbers in zip(strip.pixels, best, strict=True):
                (_bytes(argmax).at(*pixel) + strip.channel).store(tap_numbers.value)
        strip.finish(epilogue, [total.value for total in totals])


class Taps(NamedTuple):
    """The numbers that the taps of a walk's window have in the pooling's window."""

    first: int
    row_step: int
    column_step: int


def max_gradient(
    job: Job, dy: FeatureMap, argmax: FeatureMap, taps: Taps, walk: Walk, epilogue: Epilogue
) -> None:
    """Give each input the gradients of those windows whose maximum it was."""
    for strip in strips(job, walk):
        totals = [Variable(splat(0, strip.lanes)) for _ in range(strip.stretch.outputs)]
        for row in strip.rows():
            start = taps.first + row * taps.row_step
            numbers = (start + tap * taps.column_step for tap in range(walk.window.width))
            wanted = [splat(number, strip.lanes, "i32") for number in numbers]
            for column, readers in strip.columns():
                gradient = strip.input_at(dy, row, column).load(strip.lanes)
                best = strip.input_at(_bytes(argmax), row, column).load(strip.lanes).to("i32")
                for output, tap in readers:
                    totals[output].value += where(best == wanted[tap], gradient, 0)
        strip.finish(epilogue, [total.value for total in totals])
