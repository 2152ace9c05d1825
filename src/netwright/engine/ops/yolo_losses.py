"""YOLO's losses, which are defined by their deltas: minus the gradient of the raw feature map.

Darknet goes through the ground-truth boxes one by one. Here all matches of a batch are computed at
once, and where their order matters, each slot finds its first and its last. A row of padding is a
match too, whose results go to a spare slot after the real ones.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from netwright.engine.context import LayerContext
from netwright.engine.ops.iou import BoxPairs, centred
from netwright.engine.ops.registry import op
from netwright.engine.ops.yolo import activated, as_map, as_slots, decoded, relative_anchors
from netwright.spec.layers.yolo import BoxLoss, RegionLoss, YoloLoss

_CONFIDENT_CLASS = 0.25
_SETTLING_WEIGHT = 0.01


class _Head:
    """A head's predictions as N x slots x entries, with the ground-truth boxes of each image."""

    def __init__(self, layer: BoxLoss, x: Tensor, labels: Tensor, image: Tensor) -> None:
        slots = as_slots(layer, x.detach().to(torch.promote_types(x.dtype, torch.float32)))
        y = activated(layer, slots)
        labels = labels.detach().to(slots.dtype)
        self.shape = y.shape
        self.count = len(layer.anchor_indices)
        self.y = y.flatten(1, 3)
        self.boxes = decoded(layer, y, image).flatten(1, 3)
        self.cells = y.new_tensor([y.shape[2], y.shape[1]])
        self.anchors = relative_anchors(layer, y, image)
        self.used_anchors = self.anchors[list(layer.anchor_indices)]

        self._nan_if_non_finite = 0 * labels.sum()  # or a box with a NaN would pass for padding
        real = (labels[..., 0] != 0).cumprod(1).bool()
        max_truths = max(int(real.sum(1).max()), 1) if real.is_cpu else real.shape[1]
        self.real = (real & (labels[..., 2:4] > 0).all(-1))[:, :max_truths]
        self.truths = labels[:, :max_truths, :4].where(self.real[..., None], 0.5)
        self.labels = labels[:, :max_truths, 4].long().clamp(0, layer.classes - 1)
        cells = (self.truths[..., :2] * self.cells).clamp(min=0).minimum(self.cells - 1)
        column, row = cells.long().unbind(-1)
        self.first_slots = (row * y.shape[2] + column) * self.count
        """The first slot of the cell that holds each true box's centre."""

        ious = BoxPairs(self.boxes[:, :, None], self.truths[:, None]).iou * self.real[:, None]
        self.best_iou, self.best_truth = ious.max(-1)

    def loss(self, layer: BoxLoss, x: Tensor, deltas: Tensor, cost: Tensor) -> Tensor:
        """Return a loss whose value is `cost` and whose gradient is `-deltas`, both per image."""
        gradient = as_map(deltas.reshape(self.shape)).to(x.dtype) * (-layer.gradient_scale / len(x))
        value = (cost + self._nan_if_non_finite).double() / len(x)
        return value + ((x - x.detach()) * gradient).sum()


class _Matches:
    """The matches of slots with ground-truth boxes, as N x matches in Darknet's order."""

    def __init__(self, head: _Head, slots: Tensor, truths: Tensor, real: Tensor) -> None:
        self._head = head
        self._spare = head.y.shape[1]
        self.real = real
        self._slots = slots.where(real, self._spare)
        self._order = torch.arange(slots.shape[1], device=slots.device).expand_as(slots)
        self.y, self.boxes = (_gather_rows(x, slots).double() for x in (head.y, head.boxes))
        self.truths = _gather_rows(head.truths, truths).double()
        self.labels = head.labels.gather(1, truths)
        self.anchors = head.used_anchors[slots % head.count]
        cell = slots // head.count
        columns = head.shape[2]
        cells = torch.stack([cell % columns, cell // columns], -1)
        self.offsets = self.truths[..., :2] * head.cells - cells

    def is_extreme(self, reduction: str) -> Tensor:
        """Return whether each match is the first (`amin`) or the last (`amax`) of its slot."""
        extremes = self._order.new_zeros(len(self._slots), self._spare + 1)
        extremes = extremes.scatter_reduce(
            1, self._slots, self._order, reduction, include_self=False
        )
        return self.real & (extremes.gather(1, self._slots) == self._order)

    def summed(self, values: Tensor, chosen: Tensor) -> Tensor:
        """Return, for each slot, the sum of `values` over its chosen matches."""
        rows = values.to(self._head.y.dtype).where(chosen[..., None], 0)
        sums = rows.new_zeros(len(rows), self._spare + 1, rows.shape[2])
        return sums.scatter_add_(1, self._slots[..., None].expand_as(rows), rows)[:, :-1]

    def count(self, chosen: Tensor) -> Tensor:
        """Return the number of chosen matches of each slot."""
        return self.summed(chosen[..., None], chosen)


def _gather_rows(rows: Tensor, indices: Tensor) -> Tensor:
    return rows.gather(1, indices[..., None].expand(-1, -1, rows.shape[2]))


def _one_hot(labels: Tensor, classes: int) -> Tensor:
    return (labels[..., None] == torch.arange(classes, device=labels.device)).double()


@op(YoloLoss)
def yolo_loss(
    layer: YoloLoss, call: LayerContext, x: Tensor, labels: Tensor, image: Tensor
) -> Tensor:
    head = _Head(layer, x, labels, image)
    matches = _yolo_matches(layer, head)
    factors = matches.y.new_tensor(layer.class_weights or [1] * layer.classes)[matches.labels, None]
    pairs = BoxPairs(matches.boxes, matches.truths)

    boxes = matches.summed(_box_deltas(layer, matches, pairs, factors), matches.real)
    objectness = _objectness_deltas(layer, head, matches, factors)
    classes = _class_deltas(layer, matches, factors)
    if layer.anchors_above < 1:
        boxes /= ((classes > 0).sum(-1, keepdim=True) * (objectness != 0)).clamp(min=1)

    cost = objectness.square().sum() + classes.square().sum()
    if layer.box_loss == "mse":
        cost = cost + boxes.square().sum()
    else:
        gaps = (1 - pairs.measure("giou" if layer.box_loss == "giou" else "iou")) * matches.real
        count = call.shard.all_reduce(matches.real.sum()) if call.shard else matches.real.sum()
        mean_gap = gaps.sum() / count.clamp(min=1)
        cost = layer.object_weight * cost + layer.box_weight * mean_gap
    return head.loss(layer, x, torch.cat([boxes, objectness, classes], -1), cost)


def _yolo_matches(layer: YoloLoss, head: _Head) -> _Matches:
    """Match each true box with its best anchor, and with others above the IoU thresholds."""
    sizes = BoxPairs(centred(head.anchors), centred(head.truths[:, :, None, 2:]))
    used = head.first_slots.new_tensor(layer.anchor_indices)
    chosen = sizes.iou.argmax(-1, keepdim=True) == used
    if layer.anchors_above < 1:
        chosen |= sizes.measure(layer.anchor_overlap)[..., used] > layer.anchors_above
    slots = head.first_slots[..., None] + torch.arange(head.count, device=used.device)
    truths = torch.arange(slots.shape[1], device=used.device)[:, None].expand_as(slots)
    parts = [x.flatten(1) for x in (slots, truths, chosen & head.real[..., None])]
    if layer.match_above < 1:
        every = torch.arange(head.y.shape[1], device=used.device).expand_as(head.best_truth)
        close = every, head.best_truth, head.best_iou > layer.match_above
        parts = [torch.cat(both, 1) for both in zip(close, parts, strict=True)]
    return _Matches(head, *parts)


def _box_deltas(layer: YoloLoss, matches: _Matches, pairs: BoxPairs, factors: Tensor) -> Tensor:
    predicted = matches.y[..., :4]
    sizes = matches.truths[..., 2:]
    if layer.box_loss == "mse":
        ratios = sizes / matches.anchors
        coded = ratios.sqrt() / 2 if layer.coding == "square" else ratios.log()
        weights = factors * layer.box_weight * (2 - sizes.prod(-1, keepdim=True))
        return weights * (torch.cat([matches.offsets, coded], -1) - predicted)
    deltas = pairs.darknet_gradient(layer.box_loss) * factors * layer.box_weight
    if layer.coding == "exp":
        deltas[..., 2:] *= predicted[..., 2:].exp()
    return deltas.clamp(-layer.box_limit, layer.box_limit) if layer.box_limit else deltas


def _objectness_deltas(layer: YoloLoss, head: _Head, matches: _Matches, factors: Tensor) -> Tensor:
    predicted = head.y[..., 4:5]
    iou = head.best_iou[..., None]
    is_confident = head.y[..., 5:].amax(-1, keepdim=True) > _CONFIDENT_CLASS
    spared = iou - predicted if layer.smooth_objectness else 0
    deltas = torch.where(is_confident & (iou > layer.ignore_above), spared, -predicted)
    deciding = matches.is_extreme("amin" if layer.smooth_objectness else "amax")
    is_set = matches.count(deciding) > 0
    is_set &= (deltas == 0) | (not layer.smooth_objectness)
    raised = matches.summed(factors * (1 - matches.y[..., 4:5]), deciding)
    return layer.object_weight * raised.where(is_set, deltas)


def _class_deltas(layer: YoloLoss, matches: _Matches, factors: Tensor) -> Tensor:
    """Return the class deltas. A slot's first match sets all classes, a later one only its own."""
    predicted = matches.y[..., 5:]
    is_true = _one_hot(matches.labels, layer.classes)
    plain = is_true * (1 - layer.label_smoothing) + layer.label_smoothing / 2 - predicted
    if layer.focal:
        p = (predicted * is_true).sum(-1, keepdim=True) + 1e-15
        first_deltas = (is_true - predicted) * (p - 1) * (2 * p * p.log() + p - 1) / 2
    else:
        extra = factors * layer.first_class_weight - 1 if layer.class_weights else 0
        first_deltas = plain * (1 + is_true * extra)
    is_first = matches.is_extreme("amin")
    is_later = matches.real & ~is_first
    later_counts = matches.summed(is_true, is_later)
    replaced = matches.summed(factors * plain * is_true, is_later) / later_counts.clamp(min=1)
    return replaced.where(later_counts > 0, matches.summed(first_deltas, is_first))


@op(RegionLoss)
def region_loss(
    layer: RegionLoss, call: LayerContext, x: Tensor, labels: Tensor, image: Tensor
) -> Tensor:
    head = _Head(layer, x, labels, image)
    p = head.y[..., 4:5]
    is_background = head.best_iou[..., None] <= layer.ignore_above
    objectness = -layer.background_weight * p * p * (1 - p) * is_background
    batch = call.shard.total if call.shard else len(x)
    is_settling = call.context.seen + call.context.first_sample + batch < layer.settling
    boxes = _region_box(head.y, 0.5, 0) * (_SETTLING_WEIGHT * is_settling)
    deltas = F.pad(torch.cat([boxes, objectness], -1), (0, layer.classes))

    matches = _region_matches(layer, head)
    p = matches.y[..., 4:5]
    sizes = (matches.truths[..., 2:] / matches.anchors).log()
    target = (
        BoxPairs(matches.boxes, matches.truths).iou[..., None] if layer.smooth_objectness else 1
    )
    matched = [
        layer.box_weight * _region_box(matches.y, matches.offsets, sizes),
        layer.object_weight * (target - p) * p * (1 - p),
        layer.class_weight * (_one_hot(matches.labels, layer.classes) - matches.y[..., 5:]),
    ]
    is_last = matches.is_extreme("amax")
    matched_deltas = matches.summed(torch.cat(matched, -1), is_last)
    deltas = matched_deltas.where(matches.count(is_last) > 0, deltas)
    return head.loss(layer, x, deltas, deltas.square().sum())


def _region_matches(layer: RegionLoss, head: _Head) -> _Matches:
    """Match each true box with the slot in its cell whose size gives the highest IoU."""
    sizes = head.used_anchors
    device = head.first_slots.device
    if not layer.match_anchors:
        slots = head.first_slots[..., None] + torch.arange(head.count, device=device)
        sizes = _gather_rows(head.boxes, slots.flatten(1))[..., 2:].unflatten(1, (-1, head.count))
    best = BoxPairs(centred(sizes), centred(head.truths[:, :, None, 2:])).iou.argmax(-1)
    truths = torch.arange(best.shape[1], device=device).expand_as(best)
    return _Matches(head, head.first_slots + best, truths, head.real)


def _region_box(y: Tensor, offsets: Tensor | float, sizes: Tensor | float) -> Tensor:
    """Return the deltas that move boxes towards these offsets and log sizes."""
    predicted = y[..., :2].sigmoid()
    return torch.cat([(offsets - predicted) * predicted * (1 - predicted), sizes - y[..., 2:4]], -1)
