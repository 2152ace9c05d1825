"""Convolution and dense layers."""

import torch
import torch.nn.functional as F
from torch import Tensor

from netwright.engine.call import Call
from netwright.engine.ops.registry import op
from netwright.spec.layers.linear import Conv, Dense, Embedding, OneHot


@op(Conv)
def conv(
    layer: Conv, call: Call, x: Tensor, *, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    return F.conv2d(x, weight, bias, layer.stride, layer.padding, layer.dilation, layer.groups)


@op(Dense)
def dense(
    layer: Dense, call: Call, x: Tensor, *, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    return F.linear(x.reshape(len(x), -1), weight.T if layer.transpose else weight, bias)


@op(Embedding)
def embedding(layer: Embedding, call: Call, indices: Tensor, *, weight: Tensor) -> Tensor:
    return F.embedding(indices.reshape(-1).long(), weight)


@op(OneHot)
def one_hot(layer: OneHot, call: Call, indices: Tensor) -> Tensor:
    entries = torch.arange(layer.entries, device=call.device)
    return (indices.reshape(-1, 1).long() == entries).to(call.dtype)
