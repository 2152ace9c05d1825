"""The fused operations of the tuned plan, as differentiable PyTorch functions."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from netwright.engine.call import Call
from netwright.engine.ops import normalization
from netwright.engine.ops.normalization import Norm, bessel
from netwright.kernels import batch_norm as batch_norm_kernels
from netwright.kernels import lrn as lrn_kernels
from netwright.spec.layers.normalization import BatchNorm, Lrn
from netwright.spec.types import Array


def _pixels(x: Tensor) -> Tensor:
    """The channels moved last, in memory too; no copy if they are already."""
    return x.detach().movedim(1, -1).contiguous()


def _rows(pixels: Tensor | None, like: Array) -> Array:
    """A tensor as a matrix with the rows of another. None becomes one without rows."""
    return like[:0] if pixels is None else pixels.numpy().reshape(like.shape)


class _Lrn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: Lrn) -> Tensor:
        pixels = _pixels(x)
        rows, y = pixels.numpy().reshape(-1, x.shape[1]), torch.empty_like(pixels)
        ctx.size = layer.size
        ctx.options = np.array([layer.alpha / layer.size, layer.beta, layer.k], rows.dtype)
        lrn_kernels.forward(rows, ctx.size, ctx.options, _rows(y, rows))
        ctx.save_for_backward(pixels)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        (pixels,) = ctx.saved_tensors
        rows, dx = pixels.numpy().reshape(-1, pixels.shape[-1]), torch.empty_like(pixels)
        dy_rows = _rows(dy.contiguous(), rows)
        lrn_kernels.backward(rows, dy_rows, ctx.size, ctx.options, _rows(dx, rows))
        return dx.movedim(-1, 1), None


def lrn(layer: Lrn, call: Call, x: Tensor) -> Tensor:
    y: Tensor = _Lrn.apply(x, layer)  # type: ignore[no-untyped-call]
    return y.movedim(-1, 1)


class _Matrix:
    """A channels-last tensor as the batch-norm kernels take it, several pixels to a row."""

    def __init__(self, pixels: Tensor) -> None:
        self.channels = pixels.shape[-1]
        self.count = pixels.numel() // self.channels
        self._repeats = batch_norm_kernels.pixels_per_row(self.count, self.channels)
        self.rows = pixels.numpy().reshape(-1, self._repeats * self.channels)

    def spread(self, *per_channel: Array) -> Array:
        return np.tile(np.array(per_channel, np.float64), self._repeats)

    def accumulators(self) -> Array:
        return np.zeros((2, batch_norm_kernels.PARTS, self.rows.shape[1]))

    def totals(self, accumulators: Array) -> Array:
        totals: Array = accumulators.reshape(2, -1, self.channels).sum(1)
        return totals

    def statistics(self) -> tuple[Array, Array]:
        origin, sums = self.rows[0, : self.channels], self.accumulators()
        batch_norm_kernels.moments(self.rows, self.spread(origin)[0], *sums)
        offset, square = self.totals(sums) / self.count
        return origin + offset, np.maximum(square - offset**2, 0)


class _BatchNorm(torch.autograd.Function):
    """On channels-last tensors. `statistics` are the mean and 1 / sqrt(variance + epsilon)."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        shortcut: Tensor | None,
        weight: Tensor,
        bias: Tensor,
        statistics: tuple[Array, Array],
        of_batch: bool,
        relu: bool,
    ) -> Tensor:
        matrix, y = _Matrix(x.detach()), torch.empty_like(x)
        mean, inverse = statistics
        gain = weight.detach().numpy() * inverse
        batch_norm_kernels.normalise(
            matrix.rows,
            matrix.spread(mean, gain, bias.detach().numpy()),
            _rows(None if shortcut is None else shortcut.detach(), matrix.rows),
            0.0 if relu else -math.inf,
            _rows(y, matrix.rows),
        )
        ctx.save_for_backward(x, y if relu else None)
        ctx.terms = mean, inverse, gain, of_batch
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, y), (mean, inverse, gain, of_batch) = ctx.saved_tensors, ctx.terms
        matrix, dy = _Matrix(x.detach()), dy.contiguous()
        rows, sums = matrix.rows, matrix.accumulators()
        passed = dy if y is None else torch.empty_like(dy)
        y_rows = _rows(None if y is None else y.detach(), rows)
        batch_norm_kernels.gradient_sums(
            rows, y_rows, _rows(dy, rows), matrix.spread(mean)[0], _rows(passed, rows), *sums
        )
        d_bias, products = matrix.totals(sums)
        d_weight, dx = products * inverse, None
        if ctx.needs_input_grad[0]:
            share, dx = 1 / matrix.count if of_batch else 0, torch.empty_like(dy)
            terms = matrix.spread(mean, gain, d_bias * share, d_weight * inverse * share)
            batch_norm_kernels.input_gradient(rows, _rows(passed, rows), terms, _rows(dx, rows))
        d_shortcut = passed if ctx.needs_input_grad[1] else None
        vectors = (torch.from_numpy(vector).to(dy.dtype) for vector in (d_weight, d_bias))
        return dx, d_shortcut, *vectors, None, None, None


def batch_norm(
    layer: BatchNorm,
    call: Call,
    x: Tensor,
    shortcut: Tensor | None = None,
    *,
    relu: bool,
    **stored: Tensor,
) -> Tensor:
    norm, pixels = Norm(**stored), x.movedim(1, -1).contiguous()
    shortcut = None if shortcut is None else shortcut.movedim(1, -1).contiguous()
    if call.training:
        mean, variance = _Matrix(pixels.detach()).statistics()
        norm.keep(
            layer, call, torch.from_numpy(mean), torch.from_numpy(variance * bessel(layer, x))
        )
    else:
        mean, variance = (tensor.double().numpy() for tensor in norm.statistics())
    statistics = mean, (variance + layer.epsilon) ** -0.5
    arguments = pixels, shortcut, *norm.affine(layer), statistics, call.training, relu
    y: Tensor = _BatchNorm.apply(*arguments)  # type: ignore[no-untyped-call]
    return y.movedim(-1, 1)


class FrozenBatchNorm:
    """`batch_norm` at inference, with its terms worked out once."""

    def __init__(self, layer: BatchNorm, stored: Mapping[str, Tensor], *, relu: bool) -> None:
        norm, self._floor = Norm(**stored), 0.0 if relu else -math.inf
        mean, variance, weight, bias = (
            x.double().numpy(force=True) for x in (*norm.statistics(), *norm.affine(layer))
        )
        self._terms = mean, weight * (variance + layer.epsilon) ** -0.5, bias
        self._spread: dict[int, Array] = {}
        self.keeps_order = bool((self._terms[1] > 0).all())

    def __call__(self, x: Tensor, shortcut: Tensor | None = None) -> Tensor:
        matrix = _Matrix(pixels := _pixels(x))
        rows, y = matrix.rows, torch.empty_like(pixels)
        if rows.shape[1] not in self._spread:
            self._spread[rows.shape[1]] = matrix.spread(*self._terms)
        added = _rows(None if shortcut is None else _pixels(shortcut), rows)
        batch_norm_kernels.normalise(
            rows, self._spread[rows.shape[1]], added, self._floor, _rows(y, rows)
        )
        return y.movedim(-1, 1)


def library_batch_norm(
    layer: BatchNorm,
    call: Call,
    x: Tensor,
    shortcut: Tensor | None = None,
    *,
    relu: bool,
    **stored: Tensor,
) -> Tensor:
    """The same through PyTorch's own, which on CUDA is cuDNN's."""
    norm = Norm(**stored)
    if not layer.epsilon or (call.training and x.numel() == x.shape[1]):  # PyTorch refuses these
        y = normalization.batch_norm(layer, call, x, **stored)
    elif call.training:
        mean, variance = torch.zeros_like(norm.mean), torch.zeros_like(norm.mean)
        y = F.batch_norm(x, mean, variance, *norm.affine(layer), True, 1, layer.epsilon)
        count = x.numel() // x.shape[1]  # PyTorch's variance is the unbiased one
        norm.keep(layer, call, mean, variance * ((count - 1) / count * bessel(layer, x)))
    else:
        y = F.batch_norm(x, *norm.statistics(), *norm.affine(layer), False, 0, layer.epsilon)
    y = y if shortcut is None else y.add_(shortcut)
    return y.relu_() if relu else y
