"""Convolution and dense layers."""

import torch
import torch.nn.functional as F
from torch import Tensor

from netwright.engine.context import LayerContext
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
def conv(
    layer: Conv, call: LayerContext, x: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    if layer.cudnn:
        return torch_conv(layer, x, weight, bias)
    window = layer.geometry(x.shape)
    groups = layer.groups_of(x.shape[1])
    operands = Operands(x, weight), Operands(x.detach(), weight.detach())
    return _biased(convolve(*operands, window, groups, cudnn=False), bias)


def torch_conv(layer: Conv, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Run a convolution layer on PyTorch's own convolution."""
    _, stride, pad, dilation = layer.geometry(x.shape)
    groups = layer.groups_of(x.shape[1])
    if weight.requires_grad:
        x, stride = subsampled(x, weight, stride, pad)
    return torch.convolution(x, weight, bias, stride, pad, dilation, False, [0] * len(pad), groups)


@op(Deconv)
def deconv(
    layer: Deconv, call: LayerContext, x: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    _, stride, _, dilation = layer.geometry(x.shape)
    margins = layer.margins(x.shape)
    zeros = [0] * len(margins)
    uncropped = torch.convolution(
        x, weight, None, stride, zeros, dilation, True, zeros, layer.groups
    )
    crops = [crop for ends in reversed(margins) for crop in ends]
    # The zeros are added first, since the crop at the start may reach into them.
    extended = F.pad(uncropped, [max(-crop, 0) for crop in crops]) if min(crops) < 0 else uncropped
    return _biased(F.pad(extended, [min(-crop, 0) for crop in crops]), bias)


def _biased(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y + bias.reshape(-1, *[1] * (y.ndim - 2))


@op(Unfold)
def unfold(layer: Unfold, call: LayerContext, x: Tensor) -> Tensor:
    kernel, stride, pad, dilation = layer.geometry(x.shape)
    return F.unfold(x, kernel, dilation, pad, stride).reshape(layer.shapes([tuple(x.shape)])[0])


@op(Local)
def local(layer: Local, call: LayerContext, x: Tensor, *, weight: Tensor, bias: Tensor) -> Tensor:
    kernel, stride, pad, dilation = layer.geometry(x.shape)
    y = torch.einsum("ntp,pft->nfp", F.unfold(x, kernel, dilation, pad, stride), weight) + bias
    return y.reshape(layer.shapes([tuple(x.shape)])[0])


@op(Dense)
def dense(
    layer: Dense, call: LayerContext, x: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    rows = x.reshape(*layer.kept(x.shape), -1)
    return F.linear(rows, weight.T if layer.transpose else weight, bias)


@op(Embedding)
def embedding(
    layer: Embedding,
    call: LayerContext,
    indices: Tensor,
    *,
    weight: Tensor,
    bias: Tensor | None = None,
) -> Tensor:
    indices = as_indices(indices.reshape(layer.kept(indices.shape)), layer.entries, call)
    rows = F.embedding(indices, weight)
    return rows if bias is None else rows + bias


@op(OneHot)
def one_hot(layer: OneHot, call: LayerContext, indices: Tensor) -> Tensor:
    entries = torch.arange(layer.entries, device=call.device)
    return (indices.reshape(*layer.kept(indices.shape), 1).long() == entries).to(call.dtype)


@op(Variable)
def variable(layer: Variable, call: LayerContext, *like: Tensor, weight: Tensor) -> Tensor:
    return weight.clone()
