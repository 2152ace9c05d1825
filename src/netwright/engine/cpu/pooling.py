"""Pooling on our own kernels, with a bias and a leaky ReLU after it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from netwright.engine.cache import Cache
from netwright.engine.cpu.activation import back_through
from netwright.engine.cpu.tensors import address, as_map, channels_last, new_map
from netwright.kernels import pooling
from netwright.kernels.maps import Finish, Window
from netwright.spec.layers.pooling import AvgPool, MaxPool
from netwright.spec.types import Shape

_SIZES_KEPT = 8


class Pooling:
    def __init__(self, layer: MaxPool | AvgPool) -> None:
        self._layer, self.window = layer, Window(*layer.kernel, *layer.step, *layer.pad)
        self._sizes: Cache[tuple[Shape, Tensor | None]] = Cache(_SIZES_KEPT)

    def __call__(self, x: Tensor, bias: Tensor | None = None, slope: float = 1.0) -> Tensor:
        if not torch.is_grad_enabled():
            return self.forward(x, bias, slope, remembers=False)[0]
        y: Tensor = _Pooling.apply(x, bias, self, slope)  # type: ignore[no-untyped-call]
        return y

    def forward(
        self, x: Tensor, bias: Tensor | None, slope: float, *, remembers: bool
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The result; an average's shares; and a maximum's winners."""
        x, given = channels_last(x), x.shape[2:]
        size, shares = self._sizes.get(given, self._size, given)
        y = new_map(*x.shape[:2], *size)
        winners = new_map(*y.shape) if remembers and shares is None else None
        how = self.window, address(shares), address(winners), Finish(address(bias), 0, slope)
        pooling.pool(pooling.Pooling(as_map(x), as_map(y), *how), len(y) * size[0])
        return y, shares, winners

    def _size(self, given: Shape) -> tuple[Shape, Tensor | None]:
        layer = self._layer
        size = layer.shapes([(1, 1, *given)])[0][2:]
        if not isinstance(layer, AvgPool):
            return size, None
        counts = []
        for axis in (0, 1):
            starts = np.arange(size[axis]) * layer.step[axis] - layer.pad[axis]
            low, high = np.array([-layer.pad[axis], layer.end_pad[axis]]) * layer.count_padding
            ends = np.minimum(starts + layer.kernel[axis], given[axis] + high)
            counts.append(ends - np.maximum(starts, low))
        return size, torch.from_numpy(1 / np.outer(*counts)).float()


class _Pooling(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, how: Pooling, slope: float) -> Tensor:
        y, shares, winners = how.forward(x, bias, slope, remembers=ctx.needs_input_grad[0])
        ctx.save_for_backward(None if slope == 1 else y, shares, winners)
        ctx.terms = x.shape, how.window, slope
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (y, shares, winners), (shape, window, slope), dx = ctx.saved_tensors, ctx.terms, None
        dy, d_bias = back_through(dy, y, slope, has_bias=ctx.needs_input_grad[1])
        if ctx.needs_input_grad[0]:
            dx, how = new_map(*shape), (window, address(shares), address(winners), Finish())
            pooling.unpool(pooling.Pooling(as_map(dx), as_map(dy), *how), shape[0] * shape[2])
        return dx, d_bias, None, None
