"""The softmax over the channels of each pixel."""

import math

from netwright.kernels.feature_maps import FeatureMap
from netwright.kernels.jit import target
from netwright.kernels.jit.ir import Variable, minimum
from netwright.kernels.jit.kernel import Job
from netwright.kernels.jit.vectors import splat, vectors, where
from netwright.kernels.vector_math import exp


def softmax(job: Job, x: FeatureMap, y: FeatureMap, span: int, tail: int) -> None:
    """A job is `span` pixels. A NaN is not the maximum, but it reaches all outputs by the sum."""
    whole = target.lanes()
    first = job.number * span
    for _, pixel in x.grid.pixels(first, minimum(span, x.grid.size - first)):
        source, result = x.at(*pixel), y.at(*pixel)
        peaks, sums = Variable(splat(-math.inf, whole)), Variable(splat(0, whole))
        for channel, lanes in vectors(0, x.channels, tail):
            value = (source + channel).load(lanes).shuffle(i % lanes for i in range(whole))
            peaks.value = where(value > peaks.value, value, peaks.value)
        peak = peaks.value.reduce(lambda a, b: where(a > b, a, b))
        for channel, lanes in vectors(0, x.channels, tail):
            value = exp((source + channel).load(lanes) - peak)
            (result + channel).store(value)
            sums.value += value.resized(whole)
        total = sums.value.reduce(lambda a, b: a + b)
        for channel, lanes in vectors(0, x.channels, tail):
            (result + channel).store((result + channel).load(lanes) / total)
