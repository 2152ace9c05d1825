"""Normalisation."""

from collections.abc import Sequence

from pydantic import field_validator

from netwright.spec.layers.base import Layer
from netwright.spec.params import Slot, constant
from netwright.spec.types import Count, Fraction, Positive, Shape, shape_text


class Channelwise(Layer):
    """A layer that takes axis 1 for the channels."""

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        if len(inputs[0]) < 2:
            raise self.misfit(f"its input of {shape_text(inputs[0])} has no channels")
        return [inputs[0]]


class BatchNorm(Channelwise):
    """`weight * (x - mean) / sqrt(variance + epsilon) + bias` per channel (Ioffe and Szegedy).

    Training uses the batch's mean and biased variance, and moves the stored `mean` and `variance`
    towards its mean and unbiased variance. The other phases use the stored ones.
    """

    kind = "batch_norm"

    epsilon: Positive = 1e-5
    momentum: Fraction = 0.1
    """The share of each new batch in the stored statistics."""

    def slots(self, inputs: Sequence[Shape]) -> dict[str, Slot]:
        channels = inputs[0][1:2]
        return {
            "weight": constant(channels, 1),
            "bias": constant(channels, 0),
            "mean": constant(channels, 0, learned=False),
            "variance": constant(channels, 1, learned=False),
        }


class Lrn(Channelwise):
    """Local response normalisation: `x * (k + alpha / size * S) ^ -beta`.

    `S` is the sum of squares over `size` channels centred on this one, cut off at the ends.
    """

    kind = "lrn"
    shorthand = "size"

    size: Count = 5
    alpha: float = 1e-4
    beta: float = 0.75
    k: float = 1.0

    @field_validator("size")
    @classmethod
    def _odd(cls, size: int) -> int:
        if size % 2 == 0:
            raise ValueError(f"should be odd, but is {size}")
        return size
