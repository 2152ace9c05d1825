"""Pooling on the CPU kernels, with a bias and a leaky ReLU as its epilogue."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from netwright.engine.cache import Cache
from netwright.engine.cpu.activation import epilogue_backward
from netwright.engine.cpu.tensors import address, as_map, channels_last, new_map
from netwright.kernels import pooling
from netwright.kernels.feature_maps import Epilogue, Window
from netwright.spec.layers.pooling import AvgPool, MaxPool
from netwright.spec.types import Shape

_SIZES_KEPT = 8


class Pooling:
    """A pooling layer. Calling it returns `leaky_relu(pool(x) + bias, slope)`, with autograd."""

    def __init__(self, layer: MaxPool | AvgPool) -> None:
        self._layer = layer
        self.window = Window(*layer.kernel, *layer.step, *layer.pad)
        self._sizes: Cache[tuple[Shape, Tensor | None]] = Cache(_SIZES_KEPT)

    def __call__(self, x: Tensor, bias: Tensor | None = None, slope: float = 1.0) -> Tensor:
        if not torch.is_grad_enabled():
            return self.forward(x, bias, slope, keep_argmax=False)[0]
        y: Tensor = _Pooling.apply(x, bias, self, slope)  # type: ignore[no-untyped-call]
        return y

    def forward(
        self, x: Tensor, bias: Tensor | None, slope: float, *, keep_argmax: bool
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Return the output, an average's scales, and a maximum's argmax if it is kept."""
        x, input_size = channels_last(x), x.shape[2:]
        size, scales = self._sizes.get(input_size, self._size_and_scales, input_size)
        y = new_map(*x.shape[:2], *size)
        argmax = new_map(*y.shape) if keep_argmax and scales is None else None
        epilogue = Epilogue(address(bias), 0, slope)
        args = pooling.Args(
            as_map(x), as_map(y), self.window, address(scales), address(argmax), epilogue
        )
        pooling.forward(args, len(y) * size[0])
        return y, scales, argmax

    def _size_and_scales(self, input_size: Shape) -> tuple[Shape, Tensor | None]:
        """Return the output's size and, for an average, the reciprocal of each window's size."""
        layer = self._layer
        size = layer.shapes([(1, 1, *input_size)])[0][2:]
        if not isinstance(layer, AvgPool):
            return size, None
        counts = []
        for axis in (0, 1):
            starts = np.arange(size[axis]) * layer.step[axis] - layer.pad[axis]
            low, high = np.array([-layer.pad[axis], layer.end_pad[axis]]) * layer.count_padding
            ends = np.minimum(starts + layer.kernel[axis], input_size[axis] + high)
            counts.append(ends - np.maximum(starts, low))
        return size, torch.from_numpy(1 / np.outer(*counts)).float()


class _Pooling(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, bias: Tensor | None, operation: Pooling, slope: float
    ) -> Tensor:
        y, scales, argmax = operation.forward(x, bias, slope, keep_argmax=ctx.needs_input_grad[0])
        ctx.save_for_backward(None if slope == 1 else y, scales, argmax)
        ctx.options = x.shape, operation.window, slope
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        y, scales, argmax = ctx.saved_tensors
        shape, window, slope = ctx.options
        dx = None
        dy, d_bias = epilogue_backward(dy, y, slope, has_bias=ctx.needs_input_grad[1])
        if ctx.needs_input_grad[0]:
            dx = new_map(*shape)
            args = pooling.Args(
                as_map(dx), as_map(dy), window, address(scales), address(argmax), Epilogue()
            )
            pooling.backward(args, shape[0] * shape[2])
        return dx, d_bias, None, None
