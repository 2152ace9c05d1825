"""Losses, accuracy and ranking."""

import math
from collections.abc import Sequence

from netwright.spec.layers.base import Layer
from netwright.spec.types import Count, Fraction, Positive, Shape, shape_text


class Score(Layer):
    """One number for a batch, from the net's output and what it should be."""

    arity = (2, 2)


class ClassScore(Score):
    """A score of class scores, all values of a sample, against one label per sample."""

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        scores, labels = inputs
        if math.prod(labels) != self.samples(scores)[0]:
            given = f"scores of {shape_text(scores)} and labels of {shape_text(labels)}"
            raise self.misfit(f"it needs one label per sample, but gets {given}", "from")
        return [()]


class Loss(Score):
    """A score that training makes smaller."""

    gradient_scale: float = 1.0
    """A factor on its gradient that the reported loss does not show."""

    def is_loss(self, output: Shape) -> bool:
        return True


class CrossEntropy(Loss, ClassScore):
    """The mean of `-log softmax(scores)[label]`. It reads the layer before and `label`."""

    kind = "cross_entropy"

    label_smoothing: Fraction = 0.0
    """The share of the target that is spread evenly over all classes."""
    ceiling: Positive | None = None
    """The most that one sample adds to the reported loss. Its gradient is not limited."""


class SquaredError(Loss):
    """`sum((x - target)²) / batch`. The two inputs need only hold equally many values."""

    kind = "squared_error"
    shorthand = "from"

    target_gradient: bool = True
    """Whether the second input gets a gradient too."""

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        self.samples(inputs[0])
        if math.prod(inputs[0]) != math.prod(inputs[1]):
            given = " with ".join(map(shape_text, inputs))
            raise self.misfit(f"it cannot compare {given}", "from")
        return [()]


class Accuracy(ClassScore):
    """The share of samples whose label is among the `top` best scores.

    Of equal scores the higher class ranks first, and a sample with a NaN is wrong. Tests report
    top-1 accuracy without this layer.
    """

    kind = "accuracy"
    shorthand = "top"

    top: Count = 1


class TopClasses(Layer):
    """The indices of each sample's `top` best scores, best first; of equals, the higher first."""

    kind = "top_classes"
    shorthand = "top"

    top: Count = 1

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        batch, classes = self.samples(inputs[0])
        if self.top > classes:
            raise self.misfit(f"it cannot rank the best {self.top} of {classes} classes", "top")
        return [(batch, self.top)]
