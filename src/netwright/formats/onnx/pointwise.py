"""Exporters of activations and arithmetic."""

import functools
import math

import numpy as np

from netwright.formats.onnx.builder import Builder, exports
from netwright.spec.layers import Layer
from netwright.spec.layers import activation as act
from netwright.spec.layers.arithmetic import (
    Add,
    Broadcasting,
    Maximum,
    Overlay,
    Product,
    Quotient,
    Reduce,
    Scale,
    Shift,
)
from netwright.spec.types import FLOAT32_MAX, Shape

_PLAIN: dict[type[Layer], str] = {
    **{act.Abs: "Abs", act.Selu: "Selu", act.Sigmoid: "Sigmoid", act.Softplus: "Softplus"},
    **{act.Softsign: "Softsign", Maximum: "Max", Quotient: "Div"},
}


@exports(*_PLAIN)
def plain(layer: Layer, b: Builder, *inputs: str) -> str:
    return b(_PLAIN[type(layer)], *inputs)


def _times(b: Builder, x: str, factor: float) -> str:
    return x if factor == 1 else b("Mul", x, factor)


def _affine(layer: act.Affine, b: Builder, x: str) -> str:
    scaled = _times(b, x, layer.scale)
    return b("Add", scaled, layer.shift) if layer.shift else scaled


@exports(act.Relu)
def relu(layer: act.Relu, b: Builder, x: str) -> str:
    return b("LeakyRelu", x, alpha=layer.slope) if layer.slope else b("Relu", x)


@exports(act.Prelu)
def prelu(layer: act.Prelu, b: Builder, x: str) -> str:
    return b("PRelu", x, b.stored("weight", 1 if layer.shared else b.rank() - 2))


@exports(act.Elu)
def elu(layer: act.Elu, b: Builder, x: str) -> str:
    return b("Elu", x, alpha=layer.alpha)


@exports(act.Clip)
def clip(layer: act.Clip, b: Builder, x: str) -> str:
    return b("Clip", x, layer.low, layer.high)


@exports(act.Threshold)
def threshold(layer: act.Threshold, b: Builder, x: str) -> str:
    return b.as_floats(b("Greater", x, layer.level))


@exports(act.Tanh)
def tanh(layer: act.Tanh, b: Builder, x: str) -> str:
    return _times(b, b("Tanh", _times(b, x, layer.slope)), layer.gain)


@exports(act.Silu)
def silu(layer: act.Silu, b: Builder, x: str) -> str:
    return b("Mul", x, b("Sigmoid", _times(b, x, layer.slope)))


@exports(act.Gelu)
def gelu(layer: act.Gelu, b: Builder, x: str) -> str:
    if layer.approximate:
        cubic = b("Add", x, b("Mul", b("Mul", b("Mul", x, x), x), 0.044715))
        curve = b("Tanh", b("Mul", cubic, math.sqrt(2 / math.pi)))
    else:
        curve = b("Erf", b("Div", x, math.sqrt(2)))
    return b("Mul", b("Mul", x, b("Add", curve, 1)), 0.5)


@exports(act.Mish)
def mish(layer: act.Mish, b: Builder, x: str) -> str:
    if layer.hard:
        return b("Mul", x, b("Clip", b("Add", b("Mul", x, 0.5), 1), 0, 1))
    return b("Mul", x, b("Tanh", b("Softplus", x)))


@exports(act.LeakyClip)
def leaky_clip(layer: act.LeakyClip, b: Builder, x: str) -> str:
    within = b("Clip", x, layer.low, FLOAT32_MAX if layer.high is None else layer.high)
    beyond = b("Mul", b("Sub", x, within), layer.outer_slope)
    return b("Add", b("Add", _times(b, within, layer.slope), beyond), layer.shift)


@exports(act.Stair)
def stair(layer: act.Stair, b: Builder, x: str) -> str:
    level = b("Floor", b("Mul", x, 0.5))
    return b("Add", level, b("Relu", b("Sub", b("Sub", x, b("Mul", level, 2)), 1)))


@exports(act.Shares)
def shares(layer: act.Shares, b: Builder, x: str) -> str:
    epsilon: str | float = layer.epsilon
    if layer.of == "relu":
        sizes = b("Relu", x)
    else:
        largest = b("ReduceMax", x, axes=[1])
        sizes = b("Exp", b("Sub", x, largest))
        epsilon = (
            b("Exp", b("Sub", math.log(layer.epsilon), largest)) if layer.of == "exp" else epsilon
        )
    return b("Div", sizes, b("Add", b("ReduceSum", sizes, b.ints([1])), epsilon))


@exports(act.Power)
def power(layer: act.Power, b: Builder, x: str) -> str:
    return _affine(layer, b, x) if layer.power == 1 else b("Pow", _affine(layer, b, x), layer.power)


@exports(act.Exp)
def exp(layer: act.Exp, b: Builder, x: str) -> str:
    return b("Exp", _times(b, _affine(layer, b, x), math.log(layer.base or math.e)))


@exports(act.Log)
def log(layer: act.Log, b: Builder, x: str) -> str:
    return _times(b, b("Log", _affine(layer, b, x)), 1 / math.log(layer.base or math.e))


@exports(act.Softmax)
def softmax(layer: act.Softmax, b: Builder, x: str) -> str:
    y = b.rows(x) if layer.axis is None and b.rank() != 2 else x
    axis, is_reshaped = (
        1 if layer.axis is None else layer.axis % b.rank(),
        y != x or layer.groups > 1,
    )
    if layer.groups > 1:
        y = b.reshape(y, [0] * axis, [layer.groups, -1], b.sizes(y, axis + 1))
    y = b("Softmax", y, axis=axis + (layer.groups > 1))
    if layer.flatten:
        return b.rows(y) if b.rank() != 2 or layer.groups > 1 else y
    return b("Reshape", y, b("Shape", x)) if is_reshaped else y


@exports(Add)
def add(layer: Add, b: Builder, *terms: str) -> str:
    scaled = [
        _times(b, x, f) for x, f in zip(terms, layer.factors or [1] * len(terms), strict=True)
    ]
    return functools.reduce(functools.partial(b, "Add"), scaled)


@exports(Overlay)
def overlay(layer: Overlay, b: Builder, *terms: str) -> str:
    weight = np.ones((len(terms), 1)) if layer.weights == "none" else b.array("weight")
    if layer.weights != "none" and layer.normalize != "none":
        sizes = weight.clip(0.001) if layer.normalize == "relu" else np.exp(weight - weight.max(0))
        weight = sizes / (sizes.sum(0) + 1e-4)
    fitted = [_fitted(layer, b, x, b.shape(position)) for position, x in enumerate(terms)]
    if layer.weights != "none":
        fitted = [
            b("Mul", x, b.floats(w[:, None, None])) for x, w in zip(fitted, weight, strict=True)
        ]
    return functools.reduce(functools.partial(b, "Add"), fitted)


def _fitted(layer: Overlay, b: Builder, x: str, shape: Shape) -> str:
    """One of the inputs, in the shape of the first."""
    own = b.shape()
    (spread, skip), (channels, *size) = layer.strides(own, shape), map(min, own[1:], shape[1:])
    x = b.slice(x, [0], [channels], [1]) if channels < shape[1] else x
    spare = [0, 0]
    if shape[2:] != own[2:]:
        b.fixes_size = True
        x = b("Slice", x, *map(b.ints, ([0, 0], np.multiply(size, skip), [2, 3], [skip] * 2)))
        if spread > 1:
            ones = b.floats(np.ones((channels, 1, 1, 1)))
            x = b("ConvTranspose", x, ones, group=channels, strides=[spread] * 2)
        spare = [whole - (part - 1) * spread - 1 for whole, part in zip(own[2:], size, strict=True)]
    margins = [0, 0, 0, 0, 0, own[1] - channels, *spare]
    return b("Pad", x, b.ints(margins)) if any(margins) else x


@exports(Product)
def product(layer: Product, b: Builder, *factors: str) -> str:
    return functools.reduce(functools.partial(b, "Mul"), factors)


def _operand(layer: Broadcasting, b: Builder, role: str, given: tuple[str, ...]) -> str:
    rank = b.rank(1) if given else b.array(role).ndim
    trailing = layer.trailing(b.rank(), rank)
    if not given:
        return b.stored(role, trailing)
    return b("Unsqueeze", given[0], b.ints(range(rank, rank + trailing))) if trailing else given[0]


@exports(Scale)
def scale(layer: Scale, b: Builder, x: str, *given: str) -> str:
    y = b("Mul", x, _operand(layer, b, "weight", given))
    return b("Add", y, _operand(layer, b, "bias", ())) if layer.bias else y


@exports(Shift)
def shift(layer: Shift, b: Builder, x: str, *given: str) -> str:
    return b("Add", x, _operand(layer, b, "bias", given))


@exports(Reduce)
def reduce(layer: Reduce, b: Builder, x: str) -> str:
    axes, keep = layer.folded(b.shape()), int(layer.keep)
    if layer.mode == "sum":
        return _times(b, b("ReduceSum", x, b.ints(axes), keepdims=keep), layer.factor)
    operator = {
        "mean": "ReduceMean",
        "max": "ReduceMax",
        "abs_sum": "ReduceL1",
        "square_sum": "ReduceSumSquare",
    }
    return _times(b, b(operator[layer.mode], x, axes=axes, keepdims=keep), layer.factor)
