"""Layers that concatenate, split, gather or pass on their inputs."""

import torch
from torch import Tensor

from netwright.engine.call import Call
from netwright.engine.ops.indices import as_indices
from netwright.engine.ops.registry import op
from netwright.spec.layers.routing import Concat, Gather, Identity, Slice


@op(Identity)
def identity(layer: Identity, call: Call, x: Tensor) -> list[Tensor]:
    return [x] * len(layer.output_names)


@op(Concat)
def concat(layer: Concat, call: Call, *parts: Tensor) -> Tensor:
    return torch.cat(parts, layer.axis)


@op(Slice)
def slice_(layer: Slice, call: Call, x: Tensor) -> tuple[Tensor, ...]:
    return x.tensor_split(layer.points or len(layer.output_names), layer.axis)


@op(Gather)
def gather(layer: Gather, call: Call, x: Tensor, indices: Tensor) -> Tensor:
    return x[as_indices(indices, len(x), call)]
