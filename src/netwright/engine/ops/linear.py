"""Convolution and dense layers."""

import torch
import torch.nn.functional as F
from torch import Tensor

from netwright.engine.call import Call
from netwright.engine.convolution import Operands, convolve, subsampled
from netwright.engine.ops.indices import as_indices
from netwright.engine.ops.registry import op
from netwright.spec.layers.linear import (
    Conv,
    Deconv,
    Dense,
    Embedding,
    Local,
    OneHot,
    Unfold,
    Variable,
)


@op(Conv)
def conv(layer: Conv, call: Call, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if layer.cudnn:
        return by_library(layer, x, weight, bias)
    window, groups = layer.geometry(x.shape), layer.groups_of(x.shape[1])
    both_ways = Operands(x, weight), Operands(x.detach(), weight.detach())
    return _biased(convolve(*both_ways, window, groups, cudnn=False), bias)


def by_library(layer: Conv, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    (_, stride, pad, dilation), groups = layer.geometry(x.shape), layer.groups_of(x.shape[1])
    if weight.requires_grad:
        x, stride = subsampled(x, weight, stride, pad)
    return torch.convolution(x, weight, bias, stride, pad, dilation, False, [0] * len(pad), groups)


@op(Deconv)
def deconv(
    layer: Deconv, call: Call, x: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    (_, stride, _, dilation), margins = layer.geometry(x.shape), layer.margins(x.shape)
    zeros = [0] * len(margins)
    whole = torch.convolution(x, weight, None, stride, zeros, dilation, True, zeros, layer.groups)
    cuts = [cut for both in reversed(margins) for cut in both]
    # The zeros are added first, since the cut at the start may reach into them.
    extended = F.pad(whole, [max(-cut, 0) for cut in cuts]) if min(cuts) < 0 else whole
    return _biased(F.pad(extended, [min(-cut, 0) for cut in cuts]), bias)


def _biased(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y + bias.reshape(-1, *[1] * (y.ndim - 2))


@op(Unfold)
def unfold(layer: Unfold, call: Call, x: Tensor) -> Tensor:
    kernel, stride, pad, dilation = layer.geometry(x.shape)
    return F.unfold(x, kernel, dilation, pad, stride).reshape(layer.shapes([tuple(x.shape)])[0])


@op(Local)
def local(layer: Local, call: Call, x: Tensor, *, weight: Tensor, bias: Tensor) -> Tensor:
    kernel, stride, pad, dilation = layer.geometry(x.shape)
    y = torch.einsum("ntp,pft->nfp", F.unfold(x, kernel, dilation, pad, stride), weight) + bias
    return y.reshape(layer.shapes([tuple(x.shape)])[0])


@op(Dense)
def dense(
    layer: Dense, call: Call, x: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    rows = x.reshape(*layer.kept(x.shape), -1)
    return F.linear(rows, weight.T if layer.transpose else weight, bias)


@op(Embedding)
def embedding(
    layer: Embedding, call: Call, indices: Tensor, *, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    rows = F.embedding(
        as_indices(indices.reshape(layer.kept(indices.shape)), layer.entries, call), weight
    )
    return rows if bias is None else rows + bias


@op(OneHot)
def one_hot(layer: OneHot, call: Call, indices: Tensor) -> Tensor:
    entries = torch.arange(layer.entries, device=call.device)
    return (indices.reshape(*layer.kept(indices.shape), 1).long() == entries).to(call.dtype)


@op(Variable)
def variable(layer: Variable, call: Call, *like: Tensor, weight: Tensor) -> Tensor:
    return weight.clone()
