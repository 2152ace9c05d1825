"""Element-wise expressions, which are built symbolically, differentiated, and fused into kernels.

Each primitive states its function on vectors and its derivative, once. A layer kind's formula is
composed of them, so its gradient follows by the chain rule, and takes the branches of its `where`.
"""

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from netwright.kernels import vector_math
from netwright.kernels.feature_maps import FeatureMap
from netwright.kernels.jit import vectors
from netwright.kernels.jit.vectors import Vector


@dataclass(frozen=True, eq=False)
class Expr:
    """A node of an expression: a primitive applied to operands, or a leaf.

    A leaf is a `constant` with a number, a `load` with a feature map, or a `variable`.
    """

    op: str
    operands: tuple["Expr", ...] = ()
    detail: Any = None
    """A leaf's number or feature map, or a primitive's parameter."""

    def __add__(self, other: "Operand") -> "Expr":
        return self if other == 0 else _apply("add", self, other)

    def __mul__(self, other: "Operand") -> "Expr":
        return self if other == 1 else _apply("multiply", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: "Operand") -> "Expr":
        return _apply("subtract", self, other)

    def __rsub__(self, other: float) -> "Expr":
        return _apply("subtract", other, self)

    def __truediv__(self, other: "Operand") -> "Expr":
        return self if other == 1 else _apply("divide", self, other)

    def __rtruediv__(self, other: float) -> "Expr":
        return _apply("divide", other, self)

    def __neg__(self) -> "Expr":
        return _apply("negate", self)

    def __abs__(self) -> "Expr":
        return _apply("abs", self)

    def __lt__(self, other: "Operand") -> "Expr":
        return _apply("less", self, other)

    def __le__(self, other: "Operand") -> "Expr":
        return _apply("at_most", self, other)

    def __gt__(self, other: "Operand") -> "Expr":
        return _apply("less", other, self)

    def __ge__(self, other: "Operand") -> "Expr":
        return _apply("at_most", other, self)


Operand = Expr | float
RESULT = Expr("variable")
"""What the kernel has computed, to which an expression is fused as an epilogue."""


def as_expr(x: Operand) -> Expr:
    return x if isinstance(x, Expr) else Expr("constant", detail=float(x))


def load(x: FeatureMap) -> Expr:
    """Return the values of a feature map."""
    return Expr("load", detail=x)


def _apply(op: str, *operands: Operand, detail: float | None = None) -> Expr:
    return Expr(op, tuple(map(as_expr, operands)), detail)


def where(condition: Expr, chosen: Operand, other: Operand) -> Expr:
    return _apply("where", condition, chosen, other)


def clamp(x: Expr, low: float | None, high: float | None) -> Expr:
    """Clamp to a range. A NaN stays, and a value at a bound has a gradient."""
    x = x if low is None else where(x < low, low, x)
    return x if high is None else where(x > high, high, x)


def relu(x: Expr, slope: float = 0.0) -> Expr:
    """Return a leaky ReLU. Unless the slope is negative, its gradient needs only its output."""
    return _apply("relu", x, detail=slope) if slope >= 0 else where(x > 0, x, x * slope)


def call(name: str, *operands: Operand) -> Expr:
    """Apply one of the `PRIMITIVES`, such as `exp`."""
    return _apply(name, *operands)


class Primitive(NamedTuple):
    """An element-wise operation."""

    function: Callable[..., Vector]
    """Takes the operands as vectors, and then the parameter if there is one."""
    gradients: Callable[..., Sequence[Expr | None]] | None = None
    """Takes the output's gradient, the output and the operands, and gives the operands' gradients.
    Where it can, it uses the output, which is stored anyway, and not the operands."""


def _relu_gradient(g: Expr, y: Expr, x: Expr) -> list[Expr]:
    return [where(y <= 0, g * y.detail if y.detail else 0, g)]


def _tanh_softplus_gradient(g: Expr, y: Expr, x: Expr) -> list[Expr]:
    return [g * (1 - y * y) * call("sigmoid", x)]


def _normal_density(x: Expr) -> Expr:
    return call("bounded_exp", -0.5 * x * x) * (1 / math.sqrt(2 * math.pi))


PRIMITIVES = {
    "add": Primitive(operator.add, lambda g, y, a, b: [g, g]),
    "subtract": Primitive(operator.sub, lambda g, y, a, b: [g, -g]),
    "multiply": Primitive(operator.mul, lambda g, y, a, b: [g * b, g * a]),
    "divide": Primitive(operator.truediv, lambda g, y, a, b: [(q := g / b), -q * y]),
    "negate": Primitive(operator.neg, lambda g, y, x: [-g]),
    "abs": Primitive(abs, lambda g, y, x: [where(x > 0, g, where(x < 0, -g, 0))]),
    "less": Primitive(operator.lt),
    "at_most": Primitive(operator.le),
    "is_nan": Primitive(lambda x: x != x),
    "where": Primitive(vectors.where, lambda g, y, c, a, b: [None, where(c, g, 0), where(c, 0, g)]),
    "relu": Primitive(vector_math.relu, _relu_gradient),
    "floor": Primitive(lambda x: x.apply("floor")),
    "sqrt": Primitive(lambda x: x.apply("sqrt"), lambda g, y, x: [g / (2 * y)]),
    "exp": Primitive(vector_math.exp, lambda g, y, x: [g * y]),
    "bounded_exp": Primitive(vector_math.bounded_exp, lambda g, y, x: [g * y]),
    "expm1": Primitive(vector_math.expm1, lambda g, y, x: [g * (y + 1)]),
    "log": Primitive(vector_math.log, lambda g, y, x: [g / x]),
    "sigmoid": Primitive(vector_math.sigmoid, lambda g, y, x: [g * y * (1 - y)]),
    "tanh": Primitive(vector_math.tanh, lambda g, y, x: [g * (1 - y * y)]),
    "softplus": Primitive(vector_math.softplus, lambda g, y, x: [g * call("sigmoid", x)]),
    "tanh_softplus": Primitive(vector_math.tanh_softplus, _tanh_softplus_gradient),
    "normal_cdf": Primitive(vector_math.normal_cdf, lambda g, y, x: [g * _normal_density(x)]),
    "uniform": Primitive(vector_math.uniform),
}


def nodes_of(roots: Iterable[Expr]) -> list[Expr]:
    """Return all the nodes of some expressions, each after its operands."""
    order: dict[Expr, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            order[node] = None
        elif node not in order:
            stack += [(node, True), *((each, False) for each in reversed(node.operands))]
    return list(order)


def gradients(y: Expr, seed: Expr, inputs: Iterable[Expr]) -> dict[Expr, Expr]:
    """Return the gradient of each of the nodes `inputs` that has one, given that of `y`."""
    found = {y: seed}
    ends = dict.fromkeys(inputs)
    for node in reversed(nodes_of([y])):
        if node.operands and node in found and node not in ends:
            rule = PRIMITIVES[node.op].gradients
            terms = rule(found[node], node, *node.operands) if rule else ()
            for operand, term in zip(node.operands, terms, strict=False):
                if term is not None:
                    found[operand] = found[operand] + term if operand in found else term
    return {node: found[node] for node in ends if node in found}


def substitute(roots: Sequence[Expr], replacements: Mapping[Expr, Expr]) -> list[Expr]:
    """Return the expressions with some of their nodes replaced."""
    new = dict(replacements)
    for node in nodes_of(roots):
        if node not in new:
            operands = tuple(new[each] for each in node.operands)
            new[node] = node if operands == node.operands else Expr(node.op, operands, node.detail)
    return [new[root] for root in roots]
