"""Normalisation."""

from collections.abc import Sequence
from typing import Literal

from pydantic import field_validator

from netwright.spec.layers.base import Layer
from netwright.spec.params import Slot, constant
from netwright.spec.types import Count, Fraction, NonNegative, Shape, shape_text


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
    half = "follows"
    saves_for_backward = "input"
    folds_into_product = True

    epsilon: NonNegative = 1e-5
    momentum: Fraction = 0.1
    """The share of each new batch in the stored statistics."""
    affine: bool = True
    """False leaves out `weight` and `bias`."""
    fixed_weight: bool = False
    """Take `weight` as 1, whatever is stored."""
    unbiased: bool = True
    """False moves the stored variance towards the batch's biased one."""
    axis: int = 1
    """That of the channels."""
    summed: bool = False
    """Store weighted sums, all starting at 0: each batch multiplies `mean`, `variance` and `count`
    by 1 - momentum, and adds its own and 1. The statistics are the sums over `count`."""

    def slots(self, inputs: Sequence[Shape]) -> dict[str, Slot]:
        channels = (inputs[0][self.axis_of(inputs[0], self.axis)],)
        slots = {"weight": constant(channels, 1), "bias": constant(channels, 0)}
        statistics = {
            "mean": constant(channels, 0, learned=False),
            "variance": constant(channels, 0 if self.summed else 1, learned=False),
        }
        count = {"count": constant((1,), 0, learned=False)} if self.summed else {}
        return (slots if self.affine else {}) | statistics | count


class Standardize(Channelwise):
    """`(x - mean) / (deviation + epsilon)`, over each channel of each sample."""

    kind = "standardize"

    across_channels: bool = False
    """Over each sample as a whole."""
    divide: bool = True
    """False only subtracts the mean."""
    epsilon: NonNegative = 1e-9


class L2Norm(Channelwise):
    """`weight * x / sqrt(Σ x² + epsilon)`. `weight` starts at 1."""

    kind = "l2_norm"

    over: Literal["channels", "sample", "space"] = "channels"
    """What the sum runs over."""
    affine: bool = True
    """False leaves out `weight`."""
    shared: bool = False
    """One weight for all channels."""
    epsilon: NonNegative = 1e-10

    def axes(self, rank: int) -> list[int]:
        return list(range(1 + (self.over == "space"), 2 if self.over == "channels" else rank))

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        self.axis_of(inputs[0], 1 + (self.over == "space"))
        return [inputs[0]]

    def slots(self, inputs: Sequence[Shape]) -> dict[str, Slot]:
        return {"weight": constant(() if self.shared else inputs[0][1:2], 1)} if self.affine else {}


class Lrn(Channelwise):
    """Local response normalisation: `x * (k + alpha / size * S) ^ -beta`.

    `S` is the sum of squares over `size` channels centred on this one, cut off at the ends.
    """

    kind = "lrn"
    shorthand = "size"
    saves_for_backward = "input"

    size: Count = 5
    alpha: float = 1e-4
    beta: float = 0.75
    k: float = 1.0
    within_channel: bool = False
    """Sum over `size` x `size` pixels of the same channel, and divide `alpha` by their number."""

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        return [self.images(inputs[0])] if self.within_channel else super().shapes(inputs)

    @field_validator("size")
    @classmethod
    def _odd(cls, size: int) -> int:
        if size % 2 == 0:
            raise ValueError(f"should be odd, but is {size}")
        return size
