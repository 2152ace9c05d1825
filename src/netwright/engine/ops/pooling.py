"""Pooling. PyTorch pads by half a kernel at most, so wider padding is added beforehand."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from netwright.engine.call import Call
from netwright.engine.ops.registry import op
from netwright.spec.layers.pooling import AvgPool, GlobalPool, MaxPool, Pool


@op(MaxPool)
def max_pool(layer: MaxPool, call: Call, x: Tensor) -> Tensor:
    if _is_narrow(layer):
        return F.max_pool2d(x, layer.kernel, layer.step, layer.pad, ceil_mode=_ceils(layer))
    return _over_padded(layer, x, F.max_pool2d, fill=-math.inf)


@op(AvgPool)
def avg_pool(layer: AvgPool, call: Call, x: Tensor) -> Tensor:
    if _is_narrow(layer):
        return F.avg_pool2d(
            x, layer.kernel, layer.step, layer.pad, _ceils(layer), layer.count_padding
        )
    means = _over_padded(layer, x, F.avg_pool2d, fill=0)
    if layer.count_padding:
        return means
    return means / _over_padded(layer, torch.ones_like(x[:1, :1]), F.avg_pool2d, fill=0)


@op(GlobalPool)
def global_pool(layer: GlobalPool, call: Call, x: Tensor) -> Tensor:
    return x.mean((2, 3), keepdim=True) if layer.mode == "avg" else F.max_pool2d(x, x.shape[2:])


def _ceils(layer: Pool) -> bool:
    return layer.rounding == "ceil"


def _is_narrow(layer: Pool) -> bool:
    return all(2 * pad <= kernel for pad, kernel in zip(layer.pad, layer.kernel, strict=True))


def _over_padded(layer: Pool, x: Tensor, pool: Callable[..., Tensor], fill: float) -> Tensor:
    (above, beside), (*_, height, width) = layer.pad, layer.shapes([tuple(x.shape)])[0]
    padded = F.pad(x, (beside, beside, above, above), value=fill)
    return pool(padded, layer.kernel, layer.step, ceil_mode=_ceils(layer))[:, :, :height, :width]
