"""How two sets of boxes overlap, and the way that Darknet moves one towards the other."""

import math
from functools import cached_property

import torch
from torch import Tensor

from netwright.spec.layers.yolo import Overlap


class Pairs:
    """Boxes and true boxes that broadcast, each with its centre and size along the last axis."""

    def __init__(self, boxes: Tensor, truths: Tensor) -> None:
        self._sizes, self._true_sizes = boxes[..., 2:4], truths[..., 2:4]
        self._centres, self._true_centres = boxes[..., :2], truths[..., :2]
        self._low, self._high = _edges(boxes)
        self._true_low, self._true_high = _edges(truths)
        self._shared = self._high.minimum(self._true_high) - self._low.maximum(self._true_low)

    @cached_property
    def iou(self) -> Tensor:
        shared = _area(self._shared.clamp(min=0))
        return (shared / self._union(shared)).nan_to_num(0)

    def measure(self, kind: Overlap) -> Tensor:
        """By Rezatofighi et al., 2019, and Zheng et al., 2020."""
        if kind == "iou":
            return self.iou
        if kind == "giou":
            return self.iou - 1 + self._union(_area(self._shared.clamp(min=0))) / _area(self._outer)
        apart = self._offsets.square().sum(-1) / self._outer.square().sum(-1)
        if kind == "diou":
            return self.iou - apart**0.6
        skew = 4 * self._turn.square() / math.pi**2
        return self.iou - apart - skew.square() / (1 - self.iou + skew + 1e-6)

    def pull(self, kind: Overlap) -> Tensor:
        """Darknet's stand-in for the gradient of `measure` by the box.

        The overlap's sides are not clamped at 0, sizes count twice, and one sign is turned. Real
        files' weights are tuned to this.
        """
        shared, outer = _area(self._shared)[..., None], _area(self._outer)[..., None]
        union, across = self._union(shared[..., 0])[..., None], self._sizes.flip(-1)
        d_sides = _of_edges(self._low > self._true_low, self._high < self._true_high)
        d_outer = _of_edges(self._low < self._true_low, self._high > self._true_high)
        d_shared = d_sides * self._shared.flip(-1).tile(2)
        d_union = torch.cat([torch.zeros_like(across), across], -1) - d_shared

        pulls = (union > 0) & ((self._shared > 0).all(-1, keepdim=True) | (kind == "iou"))
        g = ((d_shared * union - shared * d_union) / union.square()).where(pulls, 0)
        if kind == "giou":
            g = g + (d_union * outer - union * d_outer * self._outer.flip(-1).tile(2)) / outer**2
        centre, size = g[..., :2], 2 * g[..., 2:]
        if kind in ("diou", "ciou"):
            distance = self._offsets.square().sum(-1, keepdim=True)
            diagonal = self._outer.square().sum(-1, keepdim=True)
            widening = distance * 2 * self._outer.tile(2) * d_outer / diagonal.square()
            centre = centre - 2 * self._offsets / diagonal - widening[..., :2]
            size = size + widening[..., 2:]
        if kind == "ciou":
            skew = 4 * self._turn.square() / math.pi**2
            share = skew / (1 - (shared / union)[..., 0] + skew + 1e-6)
            strength = (8 * self._turn / math.pi**2 * share)[..., None]
            size = size + strength * across * across.new_tensor([1, -1])
        return torch.cat([centre, size], -1)

    def _union(self, shared: Tensor) -> Tensor:
        return _area(self._sizes) + _area(self._true_sizes) - shared

    @cached_property
    def _outer(self) -> Tensor:
        """The sides of the box that encloses both."""
        return self._high.maximum(self._true_high) - self._low.minimum(self._true_low)

    @cached_property
    def _offsets(self) -> Tensor:
        return self._centres - self._true_centres

    @cached_property
    def _turn(self) -> Tensor:
        return torch.atan2(*self._true_sizes.unbind(-1)) - torch.atan2(*self._sizes.unbind(-1))


def centred(sizes: Tensor) -> Tensor:
    """Boxes of these sizes, all at one place."""
    return torch.cat([torch.zeros_like(sizes), sizes], -1)


def _edges(boxes: Tensor) -> tuple[Tensor, Tensor]:
    centres, halves = boxes[..., :2], boxes[..., 2:4] / 2
    return centres - halves, centres + halves


def _area(sides: Tensor) -> Tensor:
    return sides[..., 0] * sides[..., 1]


def _of_edges(has_low: Tensor, has_high: Tensor) -> Tensor:
    """How two sides grow with a box's centre and size, given which of their edges are the box's."""
    low, high = has_low.float(), has_high.float()
    return torch.cat([high - low, (high + low) / 2], -1)
