"""The element-wise layer kinds as expressions, which fuse into chains in both passes.

A kind states only its function. Its gradient follows from those of the primitives.
"""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence

from netwright.kernels.expressions import Expr, call, clamp, relu, where
from netwright.spec.graph import Node
from netwright.spec.layers import Layer
from netwright.spec.layers import activation as kinds
from netwright.spec.layers.arithmetic import (
    Add,
    Broadcasting,
    Maximum,
    Product,
    Quotient,
    Scale,
    Shift,
)
from netwright.spec.layers.normalization import BatchNorm
from netwright.spec.layers.random import Dropout
from netwright.spec.layers.routing import Identity
from netwright.spec.registry import Registry
from netwright.spec.types import Shape

FORMULAS: Registry[type[Layer], Callable[..., Expr]] = Registry()
"""Each is called with the layer, its inputs, and its tensors as keywords."""
formula = FORMULAS.register
_POWERS = (-2, -1, -0.5, 0.5, 1, 2, 3, 4)


def has_formula(node: Node, inputs: Sequence[Shape], output: Shape) -> bool:
    """Return whether a node is element-wise, on operands that the kernels can line up."""
    layer = node.layer
    if type(layer) not in FORMULAS or len(node.outputs) != 1:
        return False
    if isinstance(layer, kinds.Power) and layer.power not in _POWERS:
        return False
    if isinstance(layer, BatchNorm) and layer.axis != 1:
        return False
    if isinstance(layer, Broadcasting):
        if len(inputs) == 1:
            return layer.axes == 0 or layer.axis == layer.axes == 1
        if layer.axis != 0 or node.slots:
            return False
    elif any(len(shape) != len(output) for shape in inputs):
        return False
    repeated = ((images, *output[1:2], 1, 1) for images in (1, *output[:1]))
    allowed = {output, *(shape[:rank] for shape in repeated for rank in (2, 4))}
    return allowed.issuperset(inputs)


def apply(node: Node, inputs: Sequence[Expr], tensors: Mapping[str, Expr]) -> Expr:
    """Return the expression of a node's output."""
    return FORMULAS[type(node.layer)](node.layer, *inputs, **tensors)


@formula(Identity)
def identity(layer: Identity, x: Expr) -> Expr:
    return x


@formula(Dropout)
def dropout(layer: Dropout, x: Expr, *, uniform: Expr | None = None) -> Expr:
    return x if uniform is None else x * where(uniform >= layer.ratio, 1 / (1 - layer.ratio), 0)


@formula(BatchNorm)
def frozen_batch_norm(layer: BatchNorm, x: Expr, *, mean: Expr, gain: Expr, bias: Expr) -> Expr:
    return (x - mean) * gain + bias


@formula(Add)
def add(layer: Add, *terms: Expr) -> Expr:
    factors = layer.factors or [1] * len(terms)
    first, *others = (x * factor for x, factor in zip(terms, factors, strict=True))
    return sum(others, first)


@formula(Product)
def product(layer: Product, *factors: Expr) -> Expr:
    return functools.reduce(operator.mul, factors)


@formula(Quotient)
def quotient(layer: Quotient, x: Expr, divisor: Expr) -> Expr:
    return x / divisor


@formula(Maximum)
def maximum(layer: Maximum, first: Expr, best: Expr, *others: Expr) -> Expr:
    for x in (first, *others):
        best = where(call("is_nan", x), x, where(x > best, x, best))
    return best


@formula(Scale)
def scale(layer: Scale, x: Expr, weight: Expr, bias: Expr | None = None) -> Expr:
    return x * weight if bias is None else x * weight + bias


@formula(Shift)
def shift(layer: Shift, x: Expr, bias: Expr) -> Expr:
    return x + bias


@formula(kinds.Relu)
def leaky_relu(layer: kinds.Relu, x: Expr) -> Expr:
    return relu(x, layer.slope)


@formula(kinds.Prelu)
def prelu(layer: kinds.Prelu, x: Expr, *, weight: Expr) -> Expr:
    return where(x > 0, x, weight * x)


@formula(kinds.Elu)
def elu(layer: kinds.Elu, x: Expr) -> Expr:
    return where(x > 0, x, layer.alpha * call("expm1", x))


@formula(kinds.Selu)
def selu(layer: kinds.Selu, x: Expr) -> Expr:
    return 1.0507009873554805 * where(x > 0, x, 1.6732632423543772 * call("expm1", x))


@formula(kinds.Softsign)
def softsign(layer: kinds.Softsign, x: Expr) -> Expr:
    return x / (1 + abs(x))


@formula(kinds.Clip)
def clip(layer: kinds.Clip, x: Expr) -> Expr:
    return clamp(x, layer.low, layer.high)


@formula(kinds.Softplus)
def softplus(layer: kinds.Softplus, x: Expr) -> Expr:
    return call("softplus", x)


@formula(kinds.Abs)
def abs_(layer: kinds.Abs, x: Expr) -> Expr:
    return abs(x)


@formula(kinds.Sigmoid)
def sigmoid(layer: kinds.Sigmoid, x: Expr) -> Expr:
    return call("sigmoid", x)


@formula(kinds.Tanh)
def tanh(layer: kinds.Tanh, x: Expr) -> Expr:
    return layer.gain * call("tanh", layer.slope * x)


@formula(kinds.Silu)
def silu(layer: kinds.Silu, x: Expr) -> Expr:
    return x * call("sigmoid", layer.slope * x)


@formula(kinds.Gelu)
def gelu(layer: kinds.Gelu, x: Expr) -> Expr:
    if layer.approximate:
        return x * call("sigmoid", math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x))
    return x * call("normal_cdf", x)


@formula(kinds.Mish)
def mish(layer: kinds.Mish, x: Expr) -> Expr:
    return x * (clamp(x * 0.5 + 1, 0, 1) if layer.hard else call("tanh_softplus", x))


@formula(kinds.LeakyClip)
def leaky_clip(layer: kinds.LeakyClip, x: Expr) -> Expr:
    clipped = clamp(x, layer.low, layer.high)
    return layer.slope * clipped + layer.outer_slope * (x - clipped) + layer.shift


@formula(kinds.Stair)
def stair(layer: kinds.Stair, x: Expr) -> Expr:
    level = call("floor", x * 0.5)
    return level + relu(x - 2 * level - 1)


@formula(kinds.Power)
def power(layer: kinds.Power, x: Expr) -> Expr:
    base = layer.scale * x + layer.shift
    factors = [base] * int(abs(layer.power)) or [call("sqrt", base)]
    y: Expr = functools.reduce(operator.mul, factors)
    return y if layer.power > 0 else 1 / y


@formula(kinds.Exp)
def exp(layer: kinds.Exp, x: Expr) -> Expr:
    return call("exp", (layer.scale * x + layer.shift) * math.log(layer.base or math.e))


@formula(kinds.Log)
def log(layer: kinds.Log, x: Expr) -> Expr:
    return call("log", layer.scale * x + layer.shift) / math.log(layer.base or math.e)
