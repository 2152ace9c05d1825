"""IoU and its variants GIoU, DIoU and CIoU, with Darknet's gradients for them."""

import math
from functools import cached_property

import torch
from torch import Tensor

from netwright.spec.layers.yolo import Overlap


class BoxPairs:
    """Predicted and ground-truth boxes that broadcast, as (x, y, width, height) of the centre."""

    def __init__(self, boxes: Tensor, truths: Tensor) -> None:
        self._sizes = boxes[..., 2:4]
        self._true_sizes = truths[..., 2:4]
        self._centres = boxes[..., :2]
        self._true_centres = truths[..., :2]
        self._low, self._high = _edges(boxes)
        self._true_low, self._true_high = _edges(truths)
        self._intersection = self._high.minimum(self._true_high) - self._low.maximum(self._true_low)

    @cached_property
    def iou(self) -> Tensor:
        """The IoU of each pair, which is 0 where it is undefined."""
        intersection = _area(self._intersection.clamp(min=0))
        return (intersection / self._union(intersection)).nan_to_num(0)

    def measure(self, kind: Overlap) -> Tensor:
        """Return the IoU, GIoU, DIoU or CIoU of each pair.

        These follow Rezatofighi et al., 2019, and Zheng et al., 2020, whose `v` is the aspect term.
        """
        if kind == "iou":
            return self.iou
        if kind == "giou":
            union = self._union(_area(self._intersection.clamp(min=0)))
            return self.iou - 1 + union / _area(self._enclosing)
        distance = self._offsets.square().sum(-1) / self._enclosing.square().sum(-1)
        if kind == "diou":
            return self.iou - distance**0.6
        v = 4 * self._aspect_gap.square() / math.pi**2
        return self.iou - distance - v.square() / (1 - self.iou + v + 1e-6)

    def darknet_gradient(self, kind: Overlap) -> Tensor:
        """Return what Darknet uses as the gradient of `measure` with respect to the box.

        It is not the true one: the intersection's sides are not clamped at 0, sizes count twice,
        and one sign is flipped. The loss weights in real configs are tuned to this.
        """
        intersection = _area(self._intersection)[..., None]
        enclosing = _area(self._enclosing)[..., None]
        union = self._union(intersection[..., 0])[..., None]
        swapped_sizes = self._sizes.flip(-1)
        d_sides = _side_gradients(self._low > self._true_low, self._high < self._true_high)
        d_enclosing = _side_gradients(self._low < self._true_low, self._high > self._true_high)
        d_intersection = d_sides * self._intersection.flip(-1).tile(2)
        d_union = torch.cat([torch.zeros_like(swapped_sizes), swapped_sizes], -1) - d_intersection

        intersects = (self._intersection > 0).all(-1, keepdim=True)
        has_gradient = (union > 0) & (intersects | (kind == "iou"))
        d_iou = (d_intersection * union - intersection * d_union) / union.square()
        g = d_iou.where(has_gradient, 0)
        if kind == "giou":
            other_sides = self._enclosing.flip(-1).tile(2)
            g = g + (d_union * enclosing - union * d_enclosing * other_sides) / enclosing**2
        centre = g[..., :2]
        size = 2 * g[..., 2:]
        if kind in ("diou", "ciou"):
            distance = self._offsets.square().sum(-1, keepdim=True)
            diagonal = self._enclosing.square().sum(-1, keepdim=True)
            widening = distance * 2 * self._enclosing.tile(2) * d_enclosing / diagonal.square()
            centre = centre - 2 * self._offsets / diagonal - widening[..., :2]
            size = size + widening[..., 2:]
        if kind == "ciou":
            v = 4 * self._aspect_gap.square() / math.pi**2
            alpha = v / (1 - (intersection / union)[..., 0] + v + 1e-6)
            strength = (8 * self._aspect_gap / math.pi**2 * alpha)[..., None]
            size = size + strength * swapped_sizes * swapped_sizes.new_tensor([1, -1])
        return torch.cat([centre, size], -1)

    def _union(self, intersection: Tensor) -> Tensor:
        return _area(self._sizes) + _area(self._true_sizes) - intersection

    @cached_property
    def _enclosing(self) -> Tensor:
        """The sides of the smallest box that encloses both."""
        return self._high.maximum(self._true_high) - self._low.minimum(self._true_low)

    @cached_property
    def _offsets(self) -> Tensor:
        return self._centres - self._true_centres

    @cached_property
    def _aspect_gap(self) -> Tensor:
        """The difference between the arctangents of the two aspect ratios."""
        return torch.atan2(*self._true_sizes.unbind(-1)) - torch.atan2(*self._sizes.unbind(-1))


def centred(sizes: Tensor) -> Tensor:
    """Return boxes of these sizes, all centred on the origin."""
    return torch.cat([torch.zeros_like(sizes), sizes], -1)


def _edges(boxes: Tensor) -> tuple[Tensor, Tensor]:
    centres = boxes[..., :2]
    halves = boxes[..., 2:4] / 2
    return centres - halves, centres + halves


def _area(sides: Tensor) -> Tensor:
    return sides[..., 0] * sides[..., 1]


def _side_gradients(has_low: Tensor, has_high: Tensor) -> Tensor:
    """Return the gradients of two sides by a box's centre and size, given the edges it sets."""
    low, high = has_low.float(), has_high.float()
    return torch.cat([high - low, (high + low) / 2], -1)
