"""Activations."""

import torch
import torch.nn.functional as F
from torch import Tensor

from netwright.engine.call import Call
from netwright.engine.ops.registry import op
from netwright.spec.layers.activation import Gelu, Multiply, Relu, Sigmoid, Silu, Softmax, Tanh


@op(Relu)
def relu(layer: Relu, call: Call, x: Tensor) -> Tensor:
    return F.leaky_relu(x, layer.slope) if layer.slope else F.relu(x)


@op(Sigmoid)
def sigmoid(layer: Sigmoid, call: Call, x: Tensor) -> Tensor:
    return torch.sigmoid(x)


@op(Tanh)
def tanh(layer: Tanh, call: Call, x: Tensor) -> Tensor:
    return layer.gain * torch.tanh(layer.slope * x)


@op(Silu)
def silu(layer: Silu, call: Call, x: Tensor) -> Tensor:
    return F.silu(x)


@op(Gelu)
def gelu(layer: Gelu, call: Call, x: Tensor) -> Tensor:
    return F.gelu(x)


@op(Multiply)
def multiply(layer: Multiply, call: Call, x: Tensor) -> Tensor:
    return layer.factor * x


@op(Softmax)
def softmax(layer: Softmax, call: Call, x: Tensor) -> Tensor:
    rows = x.reshape(len(x), -1) if layer.axis is None else x.movedim(layer.axis, -1)
    y: Tensor = rows.unflatten(-1, (layer.groups, -1)).softmax(-1).flatten(-2)
    y = y.reshape(x.shape) if layer.axis is None else y.movedim(-1, layer.axis)
    return y.reshape(len(x), -1) if layer.flatten else y
