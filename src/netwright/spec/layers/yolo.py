"""YOLO's heads."""

from collections.abc import Sequence
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from netwright.spec.layers.base import Layer
from netwright.spec.layers.scoring import Loss
from netwright.spec.types import (
    Count,
    Fraction,
    Many,
    Natural,
    NonNegative,
    Positive,
    Shape,
    shape_text,
)

TRUTH = 5
"""A true box is its centre's x and y, its width and height, and its class."""
Overlap = Literal["iou", "giou", "diou", "ciou"]


class Head(Layer):
    """Reads a map that has, for each anchor in turn, x, y, w, h, objectness and the classes."""

    classes: Count
    anchors: Annotated[tuple[tuple[Positive, Positive], ...], Field(min_length=1)]
    """The width and height of each, in the input's pixels: those of all the net's heads."""
    mask: Many[Natural] = ()
    """The positions of this head's anchors. By default, all."""
    coding: Literal["exp", "square", "region", "gaussian"] = "exp"
    """With `exp`, a box's size is `exp(w)` times its anchor, and all else goes through a sigmoid.
    `square` has no sigmoid, and the size `4 * w²`. `region` is YOLOv2's: anchors count cells.
    `gaussian` follows each of x, y, w and h with its uncertainty."""
    scale_xy: Positive = 1.0
    """Stretch the offsets within a cell by this, about its centre."""
    softmax: bool = True
    """For `region`: a softmax over the classes, and not their raw values."""

    @model_validator(mode="after")
    def _check_mask(self) -> Self:
        if max(self.mask, default=0) >= len(self.anchors):
            raise ValueError(f"has anchor {max(self.mask)} in its mask, of {len(self.anchors)}")
        return self

    @property
    def used(self) -> tuple[int, ...]:
        return self.mask or tuple(range(len(self.anchors)))

    @property
    def own_anchors(self) -> list[tuple[float, float]]:
        return [self.anchors[position] for position in self.used]

    @property
    def box_entries(self) -> int:
        """Those before the classes."""
        return 9 if self.coding == "gaussian" else 5

    @property
    def channels(self) -> int:
        return len(self.used) * (self.box_entries + self.classes)

    @property
    def channels_text(self) -> str:
        return f"{self.channels} = {len(self.used)} x ({self.classes} + {self.box_entries})"

    def cells(self, inputs: Sequence[Shape]) -> tuple[int, int, int]:
        """The batch, and the rows and columns of the map."""
        batch, channels, rows, columns = self.images(inputs[0])
        if channels != self.channels:
            message = f"its input has {channels} channels, and should have {self.channels_text}"
            raise self.misfit(message, "classes")
        return batch, rows, columns


class YoloMap(Head):
    """A head's map after its activations. With `region`, x and y stay raw."""

    kind = "yolo_map"

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        self.cells(inputs)
        return [inputs[0]]


class YoloBoxes(Head):
    """The boxes of a head's raw map (Redmon and Farhadi, 2018). The image gives only its size.

    The output is N x boxes x (4 + classes): left, top, right and bottom as shares of the image,
    then each class's score. `- yolo: {...}` in a job stands for this layer and its `yolo_loss`.
    """

    kind = "yolo_boxes"
    arity = (2, 2)

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        (batch, rows, columns), _ = self.cells(inputs), self.images(inputs[1])
        return [(batch, rows * columns * len(self.used), 4 + self.classes)]


class GridBoxes(Layer):
    """The boxes of YOLOv1's row of class values, confidences and boxes, as by `yolo_boxes`."""

    kind = "grid_boxes"

    classes: Count
    side: Count = 7
    """Of the grid."""
    boxes: Count = 2
    """For each cell."""
    squared: bool = True
    """Square the sizes."""

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        (batch, values), cells = self.samples(inputs[0]), self.side**2
        if values != (wanted := cells * (self.classes + 5 * self.boxes)):
            sum_text = f"{wanted} = {cells} x ({self.classes} + 5 x {self.boxes})"
            raise self.misfit(f"its input has {values} values, and should have {sum_text}")
        return [(batch, cells * self.boxes, 4 + self.classes)]


class BoxLoss(Head, Loss):
    """A loss on a head's raw map, the true boxes and the image."""

    arity = (3, 3)
    states_gradient = True

    def label_shape(self, scores: Shape) -> Shape:
        return scores[0], 1, TRUTH

    def shapes(self, inputs: Sequence[Shape]) -> list[Shape]:
        (batch, *_), labels, _ = self.cells(inputs), inputs[1], self.images(inputs[2])
        if len(labels) != 3 or labels[::2] != (batch, TRUTH):
            message = f"it needs labels of {batch} x boxes x {TRUTH}, but gets {shape_text(labels)}"
            fix = "give the feed 'boxes', the most that an image may have"
            raise self.fault("shape-mismatch", message, "from", fix=fix)
        return [()]

    def averages_samples(self, inputs: Sequence[Shape]) -> bool:
        return True


class YoloLoss(BoxLoss):
    """The loss of YOLOv3 to v7, from a head's raw map, the true boxes and the image.

    Each true box is matched, in its centre's cell, with the anchor of the most similar size. The
    gradient is Darknet's hand-written one, which is no derivative of the value.
    """

    kind = "yolo_loss"

    coding: Literal["exp", "square"] = "exp"
    box_loss: Literal["mse", "iou", "giou", "diou", "ciou"] = "mse"
    box_weight: NonNegative = 0.75
    object_weight: NonNegative = 1.0
    ignore_above: NonNegative = 0.5
    """A box that overlaps a true one by more, and has a class above 0.25, is not pushed down."""
    match_above: NonNegative = 1.0
    """A box that overlaps a true one by more is a match too."""
    anchors_above: NonNegative = 1.0
    """Match every anchor whose size overlaps that of a true box by more."""
    anchor_overlap: Overlap = "iou"
    """The measure for `anchors_above`."""
    smooth_objectness: bool = False
    """Objectness learns the overlap, and not 1."""
    label_smoothing: Fraction = 0.0
    focal: bool = False
    """Weight the classes' gradient as the focal loss does (Lin et al., 2017)."""
    class_weights: Many[Positive] = ()
    """A factor for the matches of each class."""
    first_class_weight: NonNegative = 1.0
    """With those, one more on the class of a box's first match."""
    box_limit: Positive | None = None
    """Clamp a match's box gradient to this size, except with `mse`."""

    @model_validator(mode="after")
    def _check_weights(self) -> Self:
        if len(self.class_weights) not in (0, self.classes):
            raise ValueError(f"has {len(self.class_weights)} weights for {self.classes} classes")
        return self


class RegionLoss(BoxLoss):
    """The loss of YOLOv2, with the inputs of `yolo_loss` and Darknet's hand-written gradient."""

    kind = "region_loss"

    coding: Literal["region"] = "region"
    box_weight: NonNegative = 1.0
    object_weight: NonNegative = 1.0
    background_weight: NonNegative = 1.0
    class_weight: NonNegative = 1.0
    ignore_above: NonNegative = 0.5
    """A box that overlaps a true one by more is not pushed down."""
    smooth_objectness: bool = False
    """Objectness learns the overlap, and not 1."""
    match_anchors: bool = False
    """Match a true box by the anchors' sizes, and not by those that the net gives."""
    settling: Natural = 12_800
    """Until this many images have been seen, all boxes are drawn towards their anchors."""
