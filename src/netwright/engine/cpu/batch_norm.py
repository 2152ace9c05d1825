"""Batch norm on our own kernels, with a shortcut's sum and a leaky ReLU after it."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from netwright.engine.call import BatchShard, Call
from netwright.engine.cpu.tensors import address, as_map, channels_last, dense, is_even, new_map
from netwright.engine.ops.normalization import Norm, bessel, channel_size
from netwright.kernels import batch_norm as kernels
from netwright.kernels.batch_norm import BIAS, GAIN, OFFSET, ORIGIN, PARTS, SLOPE, TERMS
from netwright.kernels.jit import round_up
from netwright.kernels.vectors import LANES
from netwright.spec.layers.normalization import BatchNorm
from netwright.spec.types import Array

_MOST_CANCELLED = 8
"""By how much the squares about the origin may exceed the variance."""
_SAMPLES = 8


class Terms:
    """A layer's numbers for each channel."""

    def __init__(self, channels: int, slope: float) -> None:
        self.slope, self._channels = slope, channels
        self._rows = np.zeros((len(TERMS), round_up(channels, LANES)), np.float32)
        self._address, self.rows = self._rows.ctypes.data, self._rows[:, :channels]

    def task(self, x: Tensor, y: Tensor | None, other: Tensor | None = None) -> kernels.Norm:
        sizes = x.numel() // self._channels, self._channels, self._rows.shape[1]
        return kernels.Norm(*sizes, self._address, self.slope, *map(address, (x, y, other)))

    def sums(self, task: kernels.Norm) -> Array:
        parts = np.empty((PARTS, 2, task.pitch), np.float32)
        kernels.sums(task._replace(sums=parts.ctypes.data), PARTS)
        sums: Array = parts.sum(0, np.float64)[:, : self._channels]
        return sums

    def measure(self, x: Tensor) -> tuple[Array, Array] | None:
        """The mean and the variance, unless float32 is too narrow to find them."""
        pixels = x.detach().permute(0, 2, 3, 1).numpy().reshape(-1, self._channels)
        spread = pixels[:: max(len(pixels) // _SAMPLES, 1) | 1]
        mean = spread.sum(0, np.float64) / len(spread)
        for _ in range(2):  # again from the mean, if an outlier has put the origin far from it
            self.rows[ORIGIN] = mean
            offset, square = self.sums(self.task(x, None)) / len(pixels)
            mean, variance = self.rows[ORIGIN] + offset, square - offset * offset
            if np.isfinite(square).all() and (square <= _MOST_CANCELLED * variance).all():
                return mean, variance
        return None

    def settle(self, mean: Array, variance: Array, weight: Array, bias: Array) -> None:
        """`variance` has the epsilon in it."""
        self.rows[ORIGIN] = mean
        self.offset, self.inverse = mean - self.rows[ORIGIN], variance**-0.5
        self.rows[GAIN] = gain = weight * self.inverse
        self.rows[BIAS] = bias - self.offset * gain

    def apply(self, x: Tensor, shortcut: Tensor | None = None) -> Tensor:
        x, shortcut = dense(x), None if shortcut is None else dense(shortcut)
        kernels.normalise(self.task(x, y := new_map(*x.shape), shortcut), PARTS)
        return y


def stored_terms(layer: BatchNorm, norm: Norm, slope: float) -> Terms:
    mean, variance, *affine = (
        x.double().numpy(force=True) for x in (*norm.statistics(), *norm.affine(layer))
    )
    terms = Terms(len(mean), slope)
    terms.settle(mean, variance + layer.epsilon, *affine)
    return terms


def batch_norm(
    layer: BatchNorm, call: Call, x: Tensor, shortcut: Tensor | None, norm: Norm, slope: float
) -> Tensor | None:
    """None where it takes float64."""
    x, (weight, bias) = dense(x), norm.affine(layer)
    if call.training:
        terms = Terms(x.shape[1], slope)
        if (statistics := terms.measure(x)) is None:
            return None
        mean, variance = map(torch.from_numpy, statistics)
        mean, variance = call.share.moments(mean, variance) if call.share else (mean, variance)
        norm.keep(layer, call, mean, variance * bessel(layer, call, x))
        terms.settle(*(t.numpy(force=True) for t in (mean, variance + layer.epsilon, weight, bias)))
    else:
        terms = stored_terms(layer, norm, slope)
    batch = _Batch(channel_size(layer, call, x), call.share) if call.training else None
    y: Tensor = _BatchNorm.apply(x, shortcut, weight, bias, terms, batch)  # type: ignore[no-untyped-call]
    return y


class _Batch(NamedTuple):
    """What the statistics were taken from."""

    size: int
    share: BatchShard | None

    def spread(self, gradients: Array) -> Array:
        """Those of the mean and the variance, per value. It sends what `moments` does."""
        if self.share:
            gradients = self.share.all_reduce(torch.from_numpy(gradients)).numpy()
        return gradients / self.size


class _BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        shortcut: Tensor | None,
        weight: Tensor,
        bias: Tensor,
        terms: Terms,
        batch: _Batch | None,
    ) -> Tensor:
        y = terms.apply(x, shortcut)
        ctx.save_for_backward(x, None if shortcut is None or terms.slope == 1 else y)
        ctx.terms, ctx.batch = terms, batch
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, y), terms, dy = ctx.saved_tensors, ctx.terms, channels_last(dy)
        dy = dy if is_even(as_map(dy)) else dense(dy)
        passed = None if y is None else new_map(*x.shape)
        task = terms.task(x, y, passed)._replace(dy=address(dy), dy_step=as_map(dy).pixel_step)
        d_bias, products = terms.sums(task)
        d_weight, dx = (products - terms.offset * d_bias) * terms.inverse, None
        if ctx.needs_input_grad[0]:
            dx = new_map(*x.shape)
            if ctx.batch:
                of_moments = -terms.rows[GAIN] * np.stack([d_bias, d_weight * terms.inverse / 2])
                d_mean, d_variance = ctx.batch.spread(of_moments)
                terms.rows[SLOPE] = 2 * d_variance
                terms.rows[OFFSET] = d_mean - 2 * d_variance * terms.offset
            if passed is not None:
                task = task._replace(dy=address(passed), dy_step=task.channels, leak=1.0)
            kernels.normalise(task._replace(dx=address(dx)), PARTS)
        d_shortcut = (dy if passed is None else passed) if ctx.needs_input_grad[1] else None
        vectors = (torch.from_numpy(each.astype(np.float32)) for each in (d_weight, d_bias))
        return dx, d_shortcut, *vectors, None, None
