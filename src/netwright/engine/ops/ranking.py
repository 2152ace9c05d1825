"""Ranking."""

import torch
from torch import Tensor

from netwright.engine.call import Call
from netwright.engine.ops.registry import op
from netwright.spec.layers.ranking import ArgMax, TopClasses


@op(TopClasses)
def top_classes(layer: TopClasses, call: Call, scores: Tensor) -> Tensor:
    return _best(scores.reshape(len(scores), -1), 1, layer.top)[0]


@op(ArgMax)
def arg_max(layer: ArgMax, call: Call, x: Tensor) -> Tensor:
    if layer.axis is not None:
        return _best(x, layer.axis, layer.top)[layer.values]
    both = _best(x.reshape(len(x), -1), 1, layer.top)
    return torch.stack(both[: 1 + layer.values], 1).reshape(layer.shapes([tuple(x.shape)])[0])


def _best(x: Tensor, axis: int, top: int) -> tuple[Tensor, Tensor]:
    """Indices and values."""
    order = x.argsort(dim=axis, stable=True).narrow(axis, -top, top).flip(axis)
    return order.to(x.dtype), x.gather(axis, order)
