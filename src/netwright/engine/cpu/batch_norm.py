"""Batch norm on the CPU kernels, fused with the addition of a shortcut and with a leaky ReLU."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from netwright.engine.context import BatchShard, LayerContext
from netwright.engine.cpu.tensors import address, as_map, channels_last, dense, is_even, new_map
from netwright.engine.ops.normalization import Norm, bessel, channel_size
from netwright.kernels import batch_norm as kernels
from netwright.kernels.batch_norm import BIAS, CHUNKS, GAIN, OFFSET, ORIGIN, SLOPE, TERMS
from netwright.kernels.jit import round_up
from netwright.kernels.simd import LANES
from netwright.spec.layers.normalization import BatchNorm
from netwright.spec.types import Array

_MAX_CANCELLATION = 8
"""The factor by which the mean square about the origin may exceed the variance."""
_PROBE_PIXELS = 8
"""About this many pixels give the first estimate of the mean."""


class Coefficients:
    """A layer's table of per-channel coefficients, with the rows of `kernels.batch_norm.TERMS`."""

    def __init__(self, channels: int, slope: float) -> None:
        self.slope = slope
        self._channels = channels
        self._rows = np.zeros((len(TERMS), round_up(channels, LANES)), np.float32)
        self._address = self._rows.ctypes.data
        self.rows = self._rows[:, :channels]

    def kernel_args(
        self, x: Tensor, y: Tensor | None, shortcut: Tensor | None = None
    ) -> kernels.Args:
        sizes = x.numel() // self._channels, self._channels, self._rows.shape[1]
        return kernels.Args(*sizes, self._address, self.slope, *map(address, (x, y, shortcut)))

    def sums(self, args: kernels.Args) -> Array:
        """Return the totals of `kernels.partial_sums`, as 2 x channels in float64."""
        partial = np.empty((CHUNKS, 2, args.pitch), np.float32)
        kernels.partial_sums(args._replace(sums=partial.ctypes.data), CHUNKS)
        sums: Array = partial.sum(0, np.float64)[:, : self._channels]
        return sums

    def batch_statistics(self, x: Tensor) -> tuple[Array, Array] | None:
        """Return the mean and the variance of `x`, or None if float32 cannot find them
        accurately."""
        pixels = x.detach().permute(0, 2, 3, 1).numpy().reshape(-1, self._channels)
        probes = pixels[:: max(len(pixels) // _PROBE_PIXELS, 1) | 1]
        mean = probes.sum(0, np.float64) / len(probes)
        for _ in range(2):  # again from the mean, if an outlier has put the origin far from it
            self.rows[ORIGIN] = mean
            offset, square = self.sums(self.kernel_args(x, None)) / len(pixels)
            mean, variance = self.rows[ORIGIN] + offset, square - offset * offset
            if np.isfinite(square).all() and (square <= _MAX_CANCELLATION * variance).all():
                return mean, variance
        return None

    def set_statistics(self, mean: Array, variance: Array, weight: Array, bias: Array) -> None:
        """Set the coefficients of the forward pass. `variance` includes the epsilon."""
        self.rows[ORIGIN] = mean
        self.offset = mean - self.rows[ORIGIN]
        self.inv_std = variance**-0.5
        self.rows[GAIN] = gain = weight * self.inv_std
        self.rows[BIAS] = bias - self.offset * gain

    def apply(self, x: Tensor, shortcut: Tensor | None = None) -> Tensor:
        """Normalise `x`, add the shortcut and apply the ReLU."""
        x = dense(x)
        shortcut = None if shortcut is None else dense(shortcut)
        y = new_map(*x.shape)
        kernels.normalise(self.kernel_args(x, y, shortcut), CHUNKS)
        return y


def stored_coefficients(layer: BatchNorm, norm: Norm, slope: float) -> Coefficients:
    """Return the coefficients that a layer's running statistics give."""
    mean, variance, *affine = (
        x.double().numpy(force=True) for x in (*norm.statistics(), *norm.affine(layer))
    )
    coefficients = Coefficients(len(mean), slope)
    coefficients.set_statistics(mean, variance + layer.epsilon, *affine)
    return coefficients


def batch_norm(
    layer: BatchNorm,
    call: LayerContext,
    x: Tensor,
    shortcut: Tensor | None,
    norm: Norm,
    slope: float,
) -> Tensor | None:
    """Return `leaky_relu(batch_norm(x) + shortcut)`, or None if the statistics need float64."""
    x = dense(x)
    weight, bias = norm.affine(layer)
    if call.training:
        coefficients = Coefficients(x.shape[1], slope)
        if (statistics := coefficients.batch_statistics(x)) is None:
            return None
        mean, variance = map(torch.from_numpy, statistics)
        mean, variance = call.shard.moments(mean, variance) if call.shard else (mean, variance)
        norm.keep(layer, call, mean, variance * bessel(layer, call, x))
        tensors = mean, variance + layer.epsilon, weight, bias
        coefficients.set_statistics(*(t.numpy(force=True) for t in tensors))
    else:
        coefficients = stored_coefficients(layer, norm, slope)
    batch = _Batch(channel_size(layer, call, x), call.shard) if call.training else None
    y: Tensor = _BatchNorm.apply(x, shortcut, weight, bias, coefficients, batch)  # type: ignore[no-untyped-call]
    return y


class _Batch(NamedTuple):
    """The batch that the statistics came from: its values per channel, and this worker's shard."""

    size: int
    shard: BatchShard | None

    def per_value(self, gradients: Array) -> Array:
        """Return the gradients of the mean and the variance, per value of the whole batch.

        Its all-reduce matches that of the backward pass of `BatchShard.moments`.
        """
        if self.shard:
            gradients = self.shard.all_reduce(torch.from_numpy(gradients)).numpy()
        return gradients / self.size


class _BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        shortcut: Tensor | None,
        weight: Tensor,
        bias: Tensor,
        coefficients: Coefficients,
        batch: _Batch | None,
    ) -> Tensor:
        y = coefficients.apply(x, shortcut)
        ctx.save_for_backward(x, None if shortcut is None or coefficients.slope == 1 else y)
        ctx.coefficients = coefficients
        ctx.batch = batch
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, y = ctx.saved_tensors
        coefficients = ctx.coefficients
        dy = channels_last(dy)
        dy = dy if is_even(as_map(dy)) else dense(dy)
        d_sum = None if y is None else new_map(*x.shape)
        args = coefficients.kernel_args(x, y, d_sum)
        args = args._replace(dy=address(dy), dy_stride=as_map(dy).pixel_stride)
        d_bias, products = coefficients.sums(args)
        d_weight = (products - coefficients.offset * d_bias) * coefficients.inv_std
        dx = None
        if ctx.needs_input_grad[0]:
            dx = new_map(*x.shape)
            if ctx.batch:
                sums = np.stack([d_bias, d_weight * coefficients.inv_std / 2])
                d_mean, d_variance = ctx.batch.per_value(-coefficients.rows[GAIN] * sums)
                coefficients.rows[SLOPE] = 2 * d_variance
                coefficients.rows[OFFSET] = d_mean - 2 * d_variance * coefficients.offset
            if d_sum is not None:
                args = args._replace(dy=address(d_sum), dy_stride=args.channels, leak=1.0)
            kernels.normalise(args._replace(dx=address(dx)), CHUNKS)
        d_shortcut = (dy if d_sum is None else d_sum) if ctx.needs_input_grad[1] else None
        vectors = (torch.from_numpy(each.astype(np.float32)) for each in (d_weight, d_bias))
        return dx, d_shortcut, *vectors, None, None
