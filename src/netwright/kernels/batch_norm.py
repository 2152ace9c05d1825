"""The per-channel arithmetic of batch norm in training, in float64.

The passes over the feature map are epilogues, which read a table of float32 coefficients. Forward,
`y = (x - origin) * gain + bias`. Backward, `dx = dy * gain + (x - origin) * slope + offset`. The
origin is the mean, rounded, so that a large mean cancels no digits.

A job is `SPAN` channels. Sums, moments and their gradients are two rows of float64 each.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from netwright.kernels.feature_maps import FeatureMap
from netwright.kernels.jit.ir import Variable, loop, minimum, when
from netwright.kernels.jit.kernel import Job
from netwright.kernels.jit.vectors import Pointer, Vector, splat, where

SPAN = 32
TERMS = ORIGIN, GAIN, BIAS, SLOPE, OFFSET = range(5)
"""The rows of the table."""
_MAX_CANCELLATION = 64
"""The factor by which a float32 mean square may exceed the variance."""
_FLOAT32_MAX = (2 - 2.0**-23) * 2.0**127


class Norm(NamedTuple):
    """One batch norm's memory."""

    channels: int
    epsilon: float
    moments: Pointer
    """The batch's mean and variance."""
    table: Pointer

    def channel_loop(self, job: Job) -> Iterator[int]:
        return loop(job.number * SPAN, minimum((job.number + 1) * SPAN, self.channels))

    def term(self, row: int, channel: int) -> Pointer:
        return self.table + (row * self.channels + channel)

    def residue_and_scale(self, channel: int) -> tuple[Vector, Vector]:
        """Return what the origin lacks of the mean, and the reciprocal of the deviation."""
        mean, variance = _load_pair(self.moments, self.channels, channel)
        return mean - mean.to("float").to("double"), 1 / (variance + self.epsilon).apply("sqrt")


class Running(NamedTuple):
    """The running statistics: the old mean, variance and count, and where the new ones go."""

    old: tuple[Pointer, ...]
    new: tuple[Pointer, ...]
    memory: float
    mean_weight: float
    variance_weight: float


def _load(data: Pointer) -> Vector:
    return data.load().to("double")


def _load_pair(rows: Pointer, pitch: int, channel: int) -> tuple[Vector, Vector]:
    first = rows.of("double") + channel
    return first.load(), (first + pitch).load()


def _store_pair(rows: Pointer, pitch: int, channel: int, pair: tuple[Vector, Vector]) -> None:
    first = rows.of("double") + channel
    first.store(pair[0])
    (first + pitch).store(pair[1])


def moments(
    job: Job, norm: Norm, x: FeatureMap, sums: Pointer, pitch: int, shift: Pointer | None
) -> None:
    """Find the moments from the sums of `x - shift` and of its square.

    A channel whose sums have overflowed, or have lost the variance's digits, is read again.
    """
    count = splat(x.grid.size, 1, "double")
    for channel in norm.channel_loop(job):
        offset, square = (total / count for total in _load_pair(sums, pitch, channel))
        mean = Variable(offset if shift is None else offset + _load(shift + channel))
        variance = Variable(square - offset * offset)
        is_sound = (square <= _MAX_CANCELLATION * variance.value) & (square < math.inf)
        with when((is_sound ^ 1).any()):
            mean.value = _sum_over(x, channel, None) / count
            variance.value = _sum_over(x, channel, mean.value) / count
        _store_pair(norm.moments, norm.channels, channel, (mean.value, variance.value))


def _sum_over(x: FeatureMap, channel: int, mean: Vector | None) -> Vector:
    """Sum a channel's values, or their squared distances from a mean."""
    total = Variable(splat(0, 1, "double"))
    for _, pixel in x.grid.pixels(0, x.grid.size):
        value = _load(x.at(*pixel) + channel)
        total.value += value if mean is None else (value - mean) * (value - mean)
    return total.value


def coefficients(
    job: Job, norm: Norm, weight: Pointer | None, bias: Pointer | None, running: Running
) -> None:
    """Write the coefficients of the forward pass, and the new running statistics."""
    for channel in norm.channel_loop(job):
        mean, variance = _load_pair(norm.moments, norm.channels, channel)
        residue, scale = norm.residue_and_scale(channel)
        gain = scale if weight is None else scale * _load(weight + channel)
        norm.term(ORIGIN, channel).store(mean)
        norm.term(GAIN, channel).store(gain)
        norm.term(BIAS, channel).store(
            (0 if bias is None else _load(bias + channel)) - residue * gain
        )
        batch = mean * running.mean_weight, variance * running.variance_weight
        for old, new, term in zip(running.old, running.new, batch, strict=False):
            moved = _load(old + channel) * running.memory + term
            moved = where(moved > _FLOAT32_MAX, _FLOAT32_MAX, moved)
            (new + channel).store(where(moved < -_FLOAT32_MAX, -_FLOAT32_MAX, moved))
    for old, new in zip(running.old[2:], running.new[2:], strict=True):
        with when(job.number == 0):
            new.store(old.load() * running.memory + 1)


def gradients(
    job: Job,
    norm: Norm,
    sums: Pointer,
    pitch: int,
    d_weight: Pointer | None,
    d_bias: Pointer | None,
    d_moments: Pointer,
) -> None:
    """Find the gradients of the parameters and the moments from the sums of `dy` and of its
    product with `x - origin`."""
    for channel in norm.channel_loop(job):
        total, products = _load_pair(sums, pitch, channel)
        residue, scale = norm.residue_and_scale(channel)
        weighted = (products - residue * total) * scale
        for gradient, value in ((d_weight, weighted), (d_bias, total)):
            if gradient is not None:
                (gradient + channel).store(value)
        gain = _load(norm.term(GAIN, channel))
        pair = -gain * total, -0.5 * gain * weighted * scale
        _store_pair(d_moments, norm.channels, channel, pair)


def backward_coefficients(job: Job, norm: Norm, d_moments: Pointer, count: float) -> None:
    """Write the coefficients of the backward pass, for a batch of `count` values per channel."""
    for channel in norm.channel_loop(job):
        d_mean, d_variance = (x / count for x in _load_pair(d_moments, norm.channels, channel))
        residue, _ = norm.residue_and_scale(channel)
        norm.term(SLOPE, channel).store(2 * d_variance)
        norm.term(OFFSET, channel).store(d_mean - 2 * d_variance * residue)
