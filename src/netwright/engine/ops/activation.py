"""Activation functions."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from netwright.engine.context import LayerContext
from netwright.engine.ops.registry import op
from netwright.spec.layers.activation import (
    Abs,
    Affine,
    Clip,
    Elu,
    Exp,
    Gelu,
    LeakyClip,
    Log,
    Mish,
    Power,
    Prelu,
    Relu,
    Selu,
    Shares,
    Sigmoid,
    Silu,
    Softmax,
    Softplus,
    Softsign,
    Stair,
    Tanh,
    Threshold,
)


@op(Relu)
def relu(layer: Relu, call: LayerContext, x: Tensor) -> Tensor:
    return F.leaky_relu(x, layer.slope) if layer.slope else F.relu(x)


@op(Prelu)
def prelu(layer: Prelu, call: LayerContext, x: Tensor, *, weight: Tensor) -> Tensor:
    return F.prelu(x, weight.reshape(-1))


@op(Elu)
def elu(layer: Elu, call: LayerContext, x: Tensor) -> Tensor:
    return F.elu(x, layer.alpha)


@op(Selu)
def selu(layer: Selu, call: LayerContext, x: Tensor) -> Tensor:
    return F.selu(x)


@op(Softsign)
def softsign(layer: Softsign, call: LayerContext, x: Tensor) -> Tensor:
    return x / (1 + x.abs())


@op(Clip)
def clip(layer: Clip, call: LayerContext, x: Tensor) -> Tensor:
    return x.clamp(layer.low, layer.high)


@op(Softplus)
def softplus(layer: Softplus, call: LayerContext, x: Tensor) -> Tensor:
    return F.softplus(x)


@op(Abs)
def abs_(layer: Abs, call: LayerContext, x: Tensor) -> Tensor:
    return x.abs()


@op(Threshold)
def threshold(layer: Threshold, call: LayerContext, x: Tensor) -> Tensor:
    return (x > layer.level).to(x.dtype)


@op(Sigmoid)
def sigmoid(layer: Sigmoid, call: LayerContext, x: Tensor) -> Tensor:
    return torch.sigmoid(x)


@op(Tanh)
def tanh(layer: Tanh, call: LayerContext, x: Tensor) -> Tensor:
    return layer.gain * torch.tanh(layer.slope * x)


@op(Silu)
def silu(layer: Silu, call: LayerContext, x: Tensor) -> Tensor:
    return F.silu(x) if layer.slope == 1 else x * torch.sigmoid(layer.slope * x)


@op(Gelu)
def gelu(layer: Gelu, call: LayerContext, x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh" if layer.approximate else "none")


@op(Mish)
def mish(layer: Mish, call: LayerContext, x: Tensor) -> Tensor:
    return x * (x / 2 + 1).clamp(0, 1) if layer.hard else F.mish(x)


@op(LeakyClip)
def leaky_clip(layer: LeakyClip, call: LayerContext, x: Tensor) -> Tensor:
    clipped = x.clamp(layer.low, layer.high)
    return layer.slope * clipped + layer.outer_slope * (x - clipped) + layer.shift


@op(Stair)
def stair(layer: Stair, call: LayerContext, x: Tensor) -> Tensor:
    level = (x / 2).floor()
    return level + (x - 2 * level - 1).relu()


@op(Shares)
def shares(layer: Shares, call: LayerContext, x: Tensor) -> Tensor:
    if layer.of == "exp":  # a softmax with the epsilon as one more channel, which cannot overflow
        rest = torch.full_like(x[:, :1], math.log(layer.epsilon))
        return torch.cat([x, rest], 1).softmax(1)[:, :-1]
    weights = x.relu() if layer.of == "relu" else (x - x.amax(1, keepdim=True)).exp()
    return weights / (weights.sum(1, keepdim=True) + layer.epsilon)


@op(Power)
def power(layer: Power, call: LayerContext, x: Tensor) -> Tensor:
    return _affine(layer, x) if layer.power == 1 else _affine(layer, x).pow(layer.power)


@op(Exp)
def exp(layer: Exp, call: LayerContext, x: Tensor) -> Tensor:
    return torch.exp(_affine(layer, x) * math.log(layer.base or math.e))


@op(Log)
def log(layer: Log, call: LayerContext, x: Tensor) -> Tensor:
    return torch.log(_affine(layer, x)) / math.log(layer.base or math.e)


def _affine(layer: Affine, x: Tensor) -> Tensor:
    return layer.scale * x + layer.shift if layer.shift else layer.scale * x


@op(Softmax)
def softmax(layer: Softmax, call: LayerContext, x: Tensor) -> Tensor:
    rows = x.reshape(len(x), -1) if layer.axis is None else x.movedim(layer.axis, -1)
    y: Tensor = rows.unflatten(-1, (layer.groups, -1)).softmax(-1).flatten(-2)
    y = y.reshape(x.shape) if layer.axis is None else y.movedim(-1, layer.axis)
    return y.reshape(len(x), -1) if layer.flatten else y
