"""Detection."""

import math
from collections.abc import Sequence
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from netwright.spec.layers.base import Layer
from netwright.spec.types import Count, Many, NonNegative, Pair, Positive, Shape

ROW = 7
"""A detection is its image, class, score, left, top, right and bottom."""


class PriorBoxes(Layer):
    """SSD's default boxes (Liu et al., 2016) for each cell. It reads a map and the image.

    The output is 1 x 2 x 4·boxes: left, top, right and bottom as shares of the image, and then
    the variances. Only the sizes of its inputs matter.
    """

    kind = "prior_boxes"
    arity = (2, 2)

    min_sizes: Annotated[Many[Positive], Field(min_length=1)]
    """In pixels. Each gives a square, and a box of the same area for each ratio."""
    max_sizes: Many[Positive] = ()
    """One for each of those. Each gives a square of side `sqrt(min * max)`, after the first."""
    ratios: Many[Positive] = ()
    """Of width to height."""
    flip: bool = True
    """Follow each ratio with its inverse."""
    clip: bool = False
    """Keep the boxes within the image."""
    variances: Many[Positive] = (0.1,)
    """The factors on the offsets that the net predicts: one, or four."""
    step: Pair[Positive] | None = None
    """Pixels from cell to cell. By default, the image's size over the map's."""
    offset: float = 0.5
    """Of a box's centre within its cell."""
    picture: Pair[Count] | None = None
    """The image's size, if not that of the second input."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(self.max_sizes) not in (0, len(self.min_sizes)):
            raise ValueError("needs one max size for each min size, or none")
        if len(self.variances) not in (1, 4):
            raise ValueError(f"needs one variance or four, but has {len(self.variances)}")
        return self

    def sizes(self) -> list[tuple[float, float]]:
        """The width and height of each box of a cell."""
        ratios = [1.0]
        for ratio in self.ratios:
            if all(abs(ratio - known) >= 1e-6 for known in ratios):
                ratios += [ratio, 1 / ratio] if self.flip else [ratio]
        sizes = []
        for index, side in enumerate(self.min_sizes):
            squares = [side, *(math.sqrt(side * most) for most in self.max_sizes[index:][:1])]
            sizes += [(each, each) for each in squares]
            sizes += [(side * math.sqrt(ratio), side / math.sqrt(ratio)) for ratio in ratios[1:]]
        return sizes

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        (*_, height, width), _ = map(self.images, inputs)
        return [(1, 2, 4 * height * width * len(self.sizes()))]


class Suppression(Layer):
    """A layer that gives a net's boxes, as 1 x 1 x rows x 7."""

    jumps = True


class Detections(Suppression):
    """Boxes from offsets, class scores and prior boxes, after non-maximum suppression.

    The output is 1 x 1 x rows x 7: image, class, score, left, top, right and bottom, ordered by
    image, class and falling score. How many rows there are depends on the images. If there are
    none, each image has a row of its number and six times -1. It has no gradient.
    """

    kind = "detections"
    arity = (3, 3)

    classes: Count
    """The background included."""
    background: int | None = 0
    """The class that gives no boxes."""
    coding: Literal["centre_size", "corner", "corner_size"] = "centre_size"
    """What the offsets move: the centre and the logarithm of the size, or the corners, the last
    in units of the prior's size."""
    shared_boxes: bool = True
    """One set of offsets for all classes."""
    use_variances: bool = True
    """Multiply the offsets by the priors' variances."""
    clip: bool = False
    """Keep the boxes within the image."""
    threshold: float | None = None
    """Scores must be above it."""
    candidates: Count | None = None
    """Only this many of each class's best boxes enter the suppression."""
    overlap: NonNegative = 0.3
    """A box goes if its intersection over union with a better one is above this."""
    tightening: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The factor on `overlap` after each box that is kept, while it is above 0.5."""
    keep: Count | None = None
    """The most boxes per image."""

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        (batch, offsets), scores, priors = *map(self.samples, inputs[:2]), inputs[2]
        boxes, sets = math.prod(priors) // 8, 1 if self.shared_boxes else self.classes
        if offsets != 4 * boxes * sets or scores != (batch, boxes * self.classes):
            raise self.misfit(
                f"{boxes} priors and {self.classes} classes need {4 * boxes * sets} offsets and "
                f"{boxes * self.classes} scores, but it gets {self.listing(inputs)}",
                "classes",
            )
        return [(1, 1, 1, ROW)]


class Suppress(Suppression):
    """The boxes of one or more heads, after non-maximum suppression within each class.

    Each input is N x boxes x (4 + classes), as `yolo_boxes` gives it. The output is as that of
    `detections`. `detect` and `test` put their own threshold in the place of its two limits.
    """

    kind = "suppress"
    shorthand = "from"
    arity = (1, math.inf)

    threshold: float = 0.25
    """Scores must be above it."""
    candidates: Count = 1024
    """Only this many of an image's best scores enter the suppression."""
    overlap: NonNegative = 0.45
    """A box goes if its intersection over union with a better one is above this."""
    distance_power: Positive | None = None
    """First subtract `(d² / c²)` to this power, for centres `d` apart within a box of diagonal
    `c` (Zheng et al., 2020)."""

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        forms = {(len(shape), shape[:1], shape[2:]) for shape in inputs}
        if len(forms) > 1 or len(inputs[0]) != 3 or inputs[0][2] < 5:
            given = self.listing(inputs)
            raise self.misfit(f"it needs N x boxes x (4 + classes), but gets {given}", "from")
        return [(1, 1, 1, ROW)]
