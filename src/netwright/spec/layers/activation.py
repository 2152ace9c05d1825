"""Activations."""

from collections.abc import Sequence

from netwright.spec.layers.base import Layer
from netwright.spec.types import Count, Shape


class Relu(Layer):
    """`x` above 0, otherwise `slope * x`."""

    kind = "relu"
    shorthand = "slope"

    slope: float = 0.0


class Sigmoid(Layer):
    """`1 / (1 + exp(-x))`."""

    kind = "sigmoid"


class Tanh(Layer):
    """`gain * tanh(slope * x)`."""

    kind = "tanh"

    gain: float = 1.0
    slope: float = 1.0


class Silu(Layer):
    """`x * sigmoid(x)`."""

    kind = "silu"


class Gelu(Layer):
    """`x * Φ(x)`, where Φ is the normal distribution function."""

    kind = "gelu"


class Multiply(Layer):
    """`factor * x`."""

    kind = "multiply"
    shorthand = "factor"

    factor: float


class Softmax(Layer):
    """`exp(x) / sum(exp(x))`."""

    kind = "softmax"

    axis: int | None = 1
    """The axis to sum over, or `null` for all values of a sample."""
    groups: Count = 1
    """Cut the values to sum over into this many equal runs, each with a sum of its own."""
    flatten: bool = False
    """Give each sample as one row."""

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        rows = self.samples(inputs[0])
        count = rows[1] if self.axis is None else inputs[0][self.axis_of(inputs[0], self.axis)]
        if count % self.groups:
            raise self.misfit(f"{self.groups} groups do not divide {count} values", "groups")
        return [rows if self.flatten else inputs[0]]
