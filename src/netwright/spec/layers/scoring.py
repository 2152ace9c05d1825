"""Losses and accuracy."""

import math
from collections.abc import Sequence
from typing import Literal

from netwright.spec.layers.base import Layer
from netwright.spec.types import Count, Fraction, Many, NonNegative, Positive, Shape, shape_text

FLOAT32_CEILING = 87.336544
"""-log of the smallest normal float32, at which Caffe and SINGA floor a probability."""

Divisor = Literal["counted", "all", "batch", "samples", "none"]


def _grows_with_batch(divisor: Divisor, ignored: int | None) -> bool:
    return divisor != "none" and (divisor != "counted" or ignored is None)


class Score(Layer):
    """One number for a batch, from the net's output and what it should be."""

    arity = (2, 2)


class ClassScore(Score):
    """A score of class scores against labels."""

    axis: int | None = None
    """That of the classes, for a label at each place along the others, as in segmentation. By
    default all values of a sample are classes."""
    ignore_label: int | None = None
    """Places with this label do not count."""

    def class_count(self, scores: Shape) -> int:
        if self.axis is None:
            return self.samples(scores)[1]
        return scores[self.axis_of(scores, self.axis)]

    def label_shape(self, scores: Shape) -> Shape:
        axis = None if self.axis is None else self.axis_of(scores, self.axis)
        return scores[:1] if axis is None else (*scores[:axis], *scores[axis + 1 :])

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        scores, labels = inputs[:2]
        if math.prod(labels) != (wanted := math.prod(scores) // self.class_count(scores)):
            given = f"scores of {shape_text(scores)} and labels of {shape_text(labels)}"
            raise self.misfit(f"it needs {wanted} labels, but gets {given}", "from")
        return [()]


class Loss(Score):
    """A score that training makes smaller."""

    gradient_scale: float = 1.0
    """A factor on its gradient that the reported loss does not show."""

    def is_loss(self, output: Shape) -> bool:
        return True


class ClassLoss(Loss, ClassScore):
    divisor: Divisor = "counted"
    """What the sum is divided by: the labels that count, all labels, the places before the class
    axis, the samples, or 1."""
    gradient_divisors: Many[Divisor] = ()
    """For the gradient, divide by each of these instead."""
    uncounted_label: int | None = None
    """For the gradient, `counted` leaves out places with this label, though they are trained on."""

    def averages_samples(self, inputs: Sequence[Shape]) -> bool:
        if self.axis in (0, -len(inputs[0])) or len(self.gradient_divisors) > 1:
            return False
        divisors = self.divisor, *self.gradient_divisors
        left_out = self.uncounted_label if self.ignore_label is None else self.ignore_label
        return all(_grows_with_batch(each, left_out) for each in divisors)


class CrossEntropy(ClassLoss):
    """The mean of `-log softmax(scores)[label]`. It reads the layer before and `label`.

    A third input gives the batch size, for a net that makes several rows of scores of each sample.
    The gradient then adds a sample's rows up, instead of averaging them.
    """

    kind = "cross_entropy"
    arity = (2, 3)

    label_smoothing: Fraction = 0.0
    """The share of the target that is spread evenly over all classes."""
    gradient_smoothing: Fraction = 0.0
    """The share of the target that goes to the other classes, for the gradient alone."""
    ceiling: Positive | None = None
    """The most that one label adds to the reported loss. Its gradient is not limited."""
    assumed: bool = False
    """The model's file has no loss, and this one lets it be trained. Until the job has training
    data, it is no sign that the outputs are class scores."""


class LogLoss(ClassLoss):
    """The mean of `-log max(p[label], 1e-20)`, for scores that are probabilities already."""

    kind = "log_loss"


class Infogain(ClassLoss):
    """The mean of `-Σ gains[label, c] * log softmax(scores)[c]`."""

    kind = "infogain"
    arity = (2, 3)

    gains: tuple[float, ...] = ()
    """Classes x classes, row by row; or a third input holds them."""

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        given = math.prod(inputs[2]) if len(inputs) > 2 else len(self.gains)
        if given != (classes := self.class_count(inputs[0])) ** 2:
            raise self.misfit(f"it needs {classes}x{classes} gains, but has {given}", "gains")
        return super().shapes(inputs)


class Hinge(ClassLoss):
    """The mean of `Σ max(0, 1 - t * score)`, with `t` 1 for the label and -1 for other classes."""

    kind = "hinge"

    squared: bool = False
    """Square each term."""


class Comparison(Loss):
    """A loss on two inputs that need only hold equally many values."""

    shorthand = "from"

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        self.samples(inputs[0])
        if math.prod(inputs[0]) != math.prod(inputs[1]):
            raise self.misfit(f"it cannot compare {self.listing(inputs)}", "from")
        return [()]

    def averages_samples(self, inputs: Sequence[Shape]) -> bool:
        return True


class SquaredError(Comparison):
    """`factor * sum((x - target)²) / batch`."""

    kind = "squared_error"

    factor: float = 1.0
    target_gradient: bool = True
    """Whether the second input gets a gradient too."""


class BinaryCrossEntropy(Comparison):
    """The cross-entropy of `sigmoid(x)` against targets from 0 to 1."""

    kind = "binary_cross_entropy"

    ignore_label: int | None = None
    """Targets of this value do not count."""
    divisor: Divisor = "counted"
    """What the sum is divided by: the targets that count, all targets, the batch size, or 1."""

    def averages_samples(self, inputs: Sequence[Shape]) -> bool:
        return _grows_with_batch(self.divisor, self.ignore_label)


class Contrastive(Comparison):
    """For two inputs at a distance `d`, the mean of `d² / 2` or of `max(margin - d, 0)² / 2`.

    A third input says which: it is 0 for pairs that differ (Hadsell et al., 2006).
    """

    kind = "contrastive"
    arity = (3, 3)

    margin: float = 1.0
    squared_distance: bool = False
    """Pairs that differ give `max(margin - d², 0) / 2`."""
    epsilon: NonNegative = 1e-4
    """The gradient of a pair that differs divides by `d + epsilon`."""

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        if math.prod(inputs[2]) != self.samples(inputs[0])[0]:
            raise self.misfit(
                f"it needs one label per pair, but gets {self.listing(inputs)}", "from"
            )
        return super().shapes(inputs)


class Accuracy(ClassScore):
    """The share of labels that are among the `top` best scores. A second output has it per class.

    Of equal scores the higher class ranks first, and scores with a NaN are wrong. Tests report
    top-1 accuracy without this layer.
    """

    kind = "accuracy"
    shorthand = "top"

    top: Count = 1

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        return [*super().shapes(inputs), (self.class_count(inputs[0]),)][: len(self.output_names)]
