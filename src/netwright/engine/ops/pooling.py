"""Pooling. PyTorch pads by half a kernel at most, so wider padding is added beforehand."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from netwright.engine.context import LayerContext
from netwright.engine.ops.registry import op
from netwright.spec.layers.pooling import (
    AvgPool,
    Blur,
    GlobalPool,
    MaxPool,
    Pool,
    PyramidPool,
    StochasticPool,
    SumPool,
)
from netwright.spec.types import FLOAT32_MAX


@op(MaxPool)
def max_pool(layer: MaxPool, call: LayerContext, x: Tensor) -> Tensor | tuple[Tensor, Tensor]:
    if len(layer.output_names) > 1:
        y, taps = _windows(layer, x, -FLOAT32_MAX if layer.may_be_empty else -math.inf).max(-1)
        indices = torch.arange(x[0, 0].numel(), device=x.device).view(1, 1, *x.shape[2:])
        indices = _windows(layer, indices, fill=-1).expand(*y.shape, -1)
        return y, indices.gather(-1, taps[..., None])[..., 0].to(x.dtype)
    if layer.may_be_empty:
        return _windows(layer, x, fill=-FLOAT32_MAX).max(-1)[0]
    if _torch_can_pad(layer):
        return F.max_pool2d(x, layer.kernel, layer.step, layer.pad, ceil_mode=_ceils(layer))
    return _pool_padded(layer, x, F.max_pool2d, fill=-math.inf)


@op(StochasticPool)
def stochastic_pool(layer: StochasticPool, call: LayerContext, x: Tensor) -> Tensor:
    windows = _windows(layer, x, fill=0)
    if not call.training:
        return windows.square().sum(-1) / (windows.sum(-1) + torch.finfo(torch.float32).tiny)
    sums = windows.detach().cumsum(-1)
    drawn = call.uniform(*sums.shape[:-1], 1) * sums[..., -1:]
    return windows.gather(-1, (sums >= drawn).byte().argmax(-1, keepdim=True))[..., 0]


@op(AvgPool)
def avg_pool(layer: AvgPool, call: LayerContext, x: Tensor) -> Tensor:
    if layer.may_be_empty:
        counts = _windows(
            layer, torch.ones_like(x[:1, :1]), fill=0, margin=int(layer.count_padding)
        )
        return _windows(layer, x, fill=0).sum(-1) / counts.sum(-1).clamp(min=1)
    # On CUDA, PyTorch's gradient is wrong if it pads a channels-last input (its issue 188344).
    if _torch_can_pad(layer) and (x.is_cpu or not any(layer.pad)):
        return F.avg_pool2d(
            x, layer.kernel, layer.step, layer.pad, _ceils(layer), layer.count_padding
        )
    means = _pool_padded(layer, x, F.avg_pool2d, fill=0)
    if layer.count_padding:
        return means
    return means / _pool_padded(layer, torch.ones_like(x[:1, :1]), F.avg_pool2d, fill=0)


@op(SumPool)
def sum_pool(layer: SumPool, call: LayerContext, x: Tensor) -> Tensor:
    return _windows(layer, x, fill=0).sum(-1)


@op(Blur)
def blur(layer: Blur, call: LayerContext, x: Tensor) -> Tensor:
    filters = torch.from_numpy(layer.filters(x.shape[1])).to(x)
    return F.conv2d(x, filters, None, layer.stride, layer.margin, groups=x.shape[1])


@op(GlobalPool)
def global_pool(layer: GlobalPool, call: LayerContext, x: Tensor) -> Tensor:
    return x.mean((2, 3), keepdim=True) if layer.mode == "avg" else F.max_pool2d(x, x.shape[2:])


@op(PyramidPool)
def pyramid_pool(layer: PyramidPool, call: LayerContext, x: Tensor) -> Tensor:
    pooled: Callable[..., Any] = max_pool if layer.mode == "max" else avg_pool
    levels: list[Tensor] = [pooled(pool, call, x) for pool in layer.pools(x.shape)]
    return levels[0] if layer.levels == 1 else torch.cat([y.flatten(1) for y in levels], 1)


def _windows(layer: Pool, x: Tensor, fill: float, margin: float | None = None) -> Tensor:
    """Return each window's values along a new last axis.

    `margin` fills the layer's padding, if it is given, and `fill` everything else outside the
    input.
    """
    *_, height, width = layer.shapes([tuple(x.shape)])[0]
    rows, columns = layer.kernel
    stride_y, stride_x = layer.step
    padded = _padded(layer, x, fill if margin is None else margin)
    padded = F.pad(padded, (0, stride_x, 0, stride_y), value=fill)
    windows = padded.unfold(2, rows, stride_y).unfold(3, columns, stride_x)
    return windows[:, :, :height, :width].flatten(4)


def _padded(layer: Pool, x: Tensor, fill: float) -> Tensor:
    top, left = layer.pad
    bottom, right = layer.end_pad
    return F.pad(x, (left, right, top, bottom), value=fill)


def _ceils(layer: Pool) -> bool:
    return layer.rounding == "ceil"


def _torch_can_pad(layer: Pool) -> bool:
    """Return whether PyTorch's pooling can add this layer's padding itself."""
    axes = zip(layer.pad, layer.kernel, strict=True)
    return not any(layer.extra) and all(2 * pad <= kernel for pad, kernel in axes)


def _pool_padded(layer: Pool, x: Tensor, pool: Callable[..., Tensor], fill: float) -> Tensor:
    """Pad with `fill`, pool, and crop to the layer's output size."""
    *_, height, width = layer.shapes([tuple(x.shape)])[0]
    padded = _padded(layer, x, fill)
    return pool(padded, layer.kernel, layer.step, ceil_mode=_ceils(layer))[:, :, :height, :width]
