"""Activations."""

from collections.abc import Sequence
from typing import Literal

from pydantic import field_validator

from netwright.spec.layers.base import Layer
from netwright.spec.params import Slot, constant
from netwright.spec.types import Count, Positive, Shape


class Elementwise(Layer):
    """A layer that applies one fixed function to each value."""

    per_channel = True


class Relu(Elementwise):
    """`x` above 0, otherwise `slope * x`."""

    kind = "relu"
    shorthand = "slope"
    half = "follows"
    folds_into_product = True

    slope: float = 0.0


class Prelu(Layer):
    """`x` above 0, otherwise `weight * x`, with a `weight` per channel that starts at 0.25."""

    kind = "prelu"
    half = "follows"
    saves_for_backward = "input"

    shared: bool = False
    """One weight for all channels."""

    def slots(self, inputs: Sequence[Shape]) -> dict[str, Slot]:
        channels = inputs[0][self.axis_of(inputs[0], 1)]
        return {"weight": constant(() if self.shared else (channels,), 0.25)}


class Elu(Elementwise):
    """`x` above 0, otherwise `alpha * (exp(x) - 1)`."""

    kind = "elu"
    shorthand = "alpha"
    half = "follows"

    alpha: float = 1.0


class Selu(Elementwise):
    """1.0507 times `elu` with an alpha of 1.6733 (Klambauer et al., 2017)."""

    kind = "selu"
    half = "follows"


class Softsign(Elementwise):
    """`x / (1 + abs(x))`."""

    kind = "softsign"
    half = "follows"


class Clip(Elementwise):
    """`x`, kept within a range. By default it is ReLU6."""

    kind = "clip"

    low: float = 0.0
    high: float = 6.0


class Softplus(Elementwise):
    """`log(1 + exp(x))`."""

    kind = "softplus"
    saves_for_backward = "input"


class Abs(Elementwise):
    """The absolute value."""

    kind = "abs"
    half = "follows"


class Threshold(Elementwise):
    """1 where `x` is above `level`, otherwise 0. It has no gradient."""

    kind = "threshold"
    shorthand = "level"
    jumps = True

    level: float = 0.0


class Sigmoid(Elementwise):
    """`1 / (1 + exp(-x))`."""

    kind = "sigmoid"
    half = "follows"


class Tanh(Elementwise):
    """`gain * tanh(slope * x)`."""

    kind = "tanh"
    half = "follows"

    gain: float = 1.0
    slope: float = 1.0


class Silu(Elementwise):
    """`x * sigmoid(slope * x)`."""

    kind = "silu"
    half = "follows"
    saves_for_backward = "input"

    slope: float = 1.0


class Gelu(Elementwise):
    """`x * Φ(x)`, where Φ is the normal distribution function."""

    kind = "gelu"
    half = "follows"
    saves_for_backward = "input"

    approximate: bool = False
    """Take Φ as `(1 + tanh(sqrt(2 / π) * (x + 0.044715 * x³))) / 2`."""


class Mish(Elementwise):
    """`x * tanh(softplus(x))` (Misra, 2019)."""

    kind = "mish"
    half = "follows"
    saves_for_backward = "input"

    hard: bool = False
    """Instead `x * clip(x / 2 + 1, 0, 1)`."""


class LeakyClip(Elementwise):
    """`slope * x + shift` from `low` to `high`, going on with `outer_slope` beyond them."""

    kind = "leaky_clip"

    low: float = 0.0
    high: float | None = None
    slope: float = 1.0
    shift: float = 0.0
    outer_slope: float = 0.01


class Stair(Elementwise):
    """Steps that are level from each even number, and rise by 1 from each odd one."""

    kind = "stair"


class Shares(Layer):
    """`f(x) / (Σ f(x) + epsilon)`, summed over the channels."""

    kind = "shares"
    shorthand = "of"

    of: Literal["relu", "exp", "exp_below_max"] = "relu"
    """`f`. The last subtracts the largest channel first."""
    epsilon: Positive = 1e-4

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        self.axis_of(inputs[0], 1)
        return [inputs[0]]


class Affine(Elementwise):
    """A function of `scale * x + shift`."""

    scale: float = 1.0
    shift: float = 0.0


class Power(Affine):
    """`(scale * x + shift) ^ power`. By default it only scales and shifts."""

    kind = "power"
    shorthand = "power"

    power: float = 1.0


class Exp(Affine):
    """`base ^ (scale * x + shift)`."""

    kind = "exp"

    base: Positive | None = None
    """By default, e."""


class Log(Affine):
    """The logarithm of `scale * x + shift`."""

    kind = "log"

    base: Positive | None = None
    """By default, e."""

    @field_validator("base")
    @classmethod
    def _not_one(cls, base: float | None) -> float | None:
        if base == 1:
            raise ValueError("cannot be 1")
        return base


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

    def mixes_samples(self, inputs: Sequence[Shape]) -> bool:
        return self.axis in (0, -len(inputs[0]))
