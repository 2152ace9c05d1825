"""How a layer's stored tensors start, learn and are shared."""

import math
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from netwright.spec.document import Spec
from netwright.spec.types import Array, Natural, NonNegative, Positive, Shape


class Init(Spec):
    """Starting values: `value * draw / sqrt(fan)`. A bare number is a constant."""

    shorthand: ClassVar[str] = "value"

    type: Literal["constant", "normal", "uniform", "unit_rows", "bilinear"] = "constant"
    """What is drawn: 1, a normal number or a uniform one; positive numbers whose rows sum to 1; or
    in the last two axes the kernel with which a `deconv` interpolates."""
    value: float = 1.0
    """The factor on the draw."""
    mean: float = 0.0
    """Of a normal draw."""
    std: NonNegative = 1.0
    """Of a normal draw."""
    low: float = -1.0
    """Of a uniform draw."""
    high: float = 1.0
    """Of a uniform draw."""
    fan: Literal["none", "columns", "rows_and_columns", "out", "average"] = "none"
    """1, or a count on the tensor seen as a matrix whose rows are its first axis. Unless a dense
    layer is transposed, the columns are its fan-in. `out` is its size over that of its second axis,
    and `average` the mean of that and the columns."""
    sparse: Natural | None = None
    """Keep this many values of each column, on average, and zero the rest."""

    def draw(self, shape: Shape, random: np.random.Generator) -> Array:
        rows, columns = math.prod(shape[:1]), math.prod(shape[1:])
        out = rows * columns // math.prod(shape[1:2])
        fans = {"columns": columns, "rows_and_columns": rows + columns, "out": out}
        fan = (columns + out) / 2 if self.fan == "average" else fans.get(self.fan, 1)
        values = np.asarray(self._unscaled(shape, random), np.float32)
        values *= self.value / math.sqrt(fan)
        if self.sparse is not None:
            values *= random.random(shape) < self.sparse / rows
        return values

    def _unscaled(self, shape: Shape, random: np.random.Generator) -> Array:
        match self.type:
            case "normal":
                return random.standard_normal(shape, np.float32) * self.std + self.mean
            case "uniform":
                return random.random(shape, np.float32) * (self.high - self.low) + self.low
            case "unit_rows":
                values = 1 - random.random(shape)
                return np.asarray(values / values.sum(tuple(range(1, len(shape))), keepdims=True))
            case "bilinear":
                tents = (1 - abs(np.arange(k) - (k - 1) / 2) / math.ceil(k / 2) for k in shape[-2:])
                return np.ones(shape) * math.prod(np.ix_(*tents))
        return np.ones(shape, np.float32)


class Param(Spec):
    """Settings for one of a layer's tensors, under `params: {weight: ..., bias: ...}`."""

    init: Init | None = None
    """Its starting values, if not the layer's usual ones."""
    lr_scale: NonNegative = 1.0
    """The factor on the learning rate. 0 freezes the tensor."""
    decay_scale: NonNegative | None = None
    """The factor on weight decay: by default 1 for filters and matrices, 0 for the rest."""
    gradient_from: Natural | None = 0
    """Before this step its gradient counts as 0, though it decays. `null` is never."""
    limit: Positive | None = None
    """After each update, clamp its values to this size."""
    share: str | None = None
    """Use this tensor of another layer, such as `encode.weight`, with its settings."""
    reshape: bool = False
    """The shared tensor need only hold equally many values."""
    stored_as: str | None = None
    """Its name in another framework's weight files."""
    unnamed: Literal["plain", "transposed", "absent"] = "plain"
    """How a weights file without names holds it, when that is read."""
    pretrained: bool = False
    """Refuse to train unless a weights file supplies it."""


@dataclass(frozen=True)
class Slot:
    """A tensor that a layer needs."""

    shape: Shape
    init: Init | Array
    """How it starts unless the job says otherwise."""
    learned: bool = True
    """False for running statistics, which the layer keeps up itself."""
    decays: bool = False


def constant(shape: Shape, value: float, *, learned: bool = True) -> Slot:
    return Slot(shape, Init(value=value), learned)


def matrix(shape: Shape, std: float) -> Slot:
    return Slot(shape, Init(type="normal", std=std), decays=True)
