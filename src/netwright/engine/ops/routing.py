"""Joining, splitting and passing on."""

import torch
from torch import Tensor

from netwright.engine.call import Call
from netwright.engine.ops.registry import op
from netwright.spec.layers.routing import Add, Concat, Flatten, Identity, Slice


@op(Identity)
def identity(layer: Identity, call: Call, x: Tensor) -> Tensor:
    return x


@op(Flatten)
def flatten(layer: Flatten, call: Call, x: Tensor) -> Tensor:
    return x.reshape(len(x), -1)


@op(Add)
def add(layer: Add, call: Call, first: Tensor, *others: Tensor) -> Tensor:
    return sum(others, first)


@op(Concat)
def concat(layer: Concat, call: Call, *parts: Tensor) -> Tensor:
    return torch.cat(parts, layer.axis)


@op(Slice)
def slice_(layer: Slice, call: Call, x: Tensor) -> tuple[Tensor, ...]:
    return x.chunk(len(layer.output_names), layer.axis)
