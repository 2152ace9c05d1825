"""YOLO's losses, which are defined by their deltas: minus the gradient of the raw map.

Darknet goes through the true boxes one by one. Here all matches of a batch are worked out at once,
and where their order matters, each slot is told its first and its last. A row of padding is a
match too, whose results go to a spare slot after the real ones.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from netwright.engine.call import Call
from netwright.engine.ops.overlaps import Pairs, centred
from netwright.engine.ops.registry import op
from netwright.engine.ops.yolo import activated, anchor_shares, as_map, as_slots, decoded
from netwright.spec.layers.yolo import BoxLoss, RegionLoss, YoloLoss

_SURE_CLASS = 0.25
_SETTLING_WEIGHT = 0.01


class _Scene:
    """A head's slots as N x slots x entries, with the true boxes that they should find."""

    def __init__(self, layer: BoxLoss, x: Tensor, labels: Tensor, image: Tensor) -> None:
        slots = as_slots(layer, x.detach().to(torch.promote_types(x.dtype, torch.float32)))
        y, labels = activated(layer, slots), labels.detach().to(slots.dtype)
        self.shape, self.count = y.shape, len(layer.used)
        self.y, self.boxes = y.flatten(1, 3), decoded(layer, y, image).flatten(1, 3)
        self.cells = y.new_tensor([y.shape[2], y.shape[1]])
        self.anchors = anchor_shares(layer, y, image)
        self.own_anchors = self.anchors[list(layer.used)]

        self._spoilt = 0 * labels.sum()  # or a box with a NaN would pass for padding
        real = (labels[..., 0] != 0).cumprod(1).bool()
        most = max(int(real.sum(1).max()), 1) if real.is_cpu else real.shape[1]
        self.real = (real & (labels[..., 2:4] > 0).all(-1))[:, :most]
        self.truths = labels[:, :most, :4].where(self.real[..., None], 0.5)
        self.labels = labels[:, :most, 4].long().clamp(0, layer.classes - 1)
        places = (self.truths[..., :2] * self.cells).clamp(min=0).minimum(self.cells - 1)
        column, row = places.long().unbind(-1)
        self.homes = (row * y.shape[2] + column) * self.count
        """The first slot of the cell that holds each true box's centre."""

        overlaps = Pairs(self.boxes[:, :, None], self.truths[:, None]).iou * self.real[:, None]
        self.best_overlap, self.best_truth = overlaps.max(-1)

    def loss(self, layer: BoxLoss, x: Tensor, deltas: Tensor, cost: Tensor) -> Tensor:
        gradient = as_map(deltas.reshape(self.shape)).to(x.dtype) * (-layer.gradient_scale / len(x))
        return (cost + self._spoilt).double() / len(x) + ((x - x.detach()) * gradient).sum()


class _Matches:
    """N x matches of slots with true boxes, in Darknet's order."""

    def __init__(self, scene: _Scene, slots: Tensor, truths: Tensor, real: Tensor) -> None:
        self._scene, self._spare, self.real = scene, scene.y.shape[1], real
        self._slots = slots.where(real, self._spare)
        self._order = torch.arange(slots.shape[1], device=slots.device).expand_as(slots)
        self.y, self.boxes = (_picked(x, slots).double() for x in (scene.y, scene.boxes))
        self.truths = _picked(scene.truths, truths).double()
        self.labels = scene.labels.gather(1, truths)
        self.anchors = scene.own_anchors[slots % scene.count]
        cell, columns = slots // scene.count, scene.shape[2]
        places = torch.stack([cell % columns, cell // columns], -1)
        self.offsets = self.truths[..., :2] * scene.cells - places

    def is_extreme(self, which: str) -> Tensor:
        """Whether each is the first (`amin`) or the last (`amax`) of its slot."""
        each = self._order.new_zeros(len(self._slots), self._spare + 1)
        each = each.scatter_reduce(1, self._slots, self._order, which, include_self=False)
        return self.real & (each.gather(1, self._slots) == self._order)

    def summed(self, values: Tensor, chosen: Tensor) -> Tensor:
        """For each slot, the sum of its chosen matches' rows."""
        rows = values.to(self._scene.y.dtype).where(chosen[..., None], 0)
        sums = rows.new_zeros(len(rows), self._spare + 1, rows.shape[2])
        return sums.scatter_add_(1, self._slots[..., None].expand_as(rows), rows)[:, :-1]

    def count(self, chosen: Tensor) -> Tensor:
        return self.summed(chosen[..., None], chosen)


def _picked(rows: Tensor, indices: Tensor) -> Tensor:
    return rows.gather(1, indices[..., None].expand(-1, -1, rows.shape[2]))


def _one_hot(labels: Tensor, classes: int) -> Tensor:
    return (labels[..., None] == torch.arange(classes, device=labels.device)).double()


@op(YoloLoss)
def yolo_loss(layer: YoloLoss, call: Call, x: Tensor, labels: Tensor, image: Tensor) -> Tensor:
    scene = _Scene(layer, x, labels, image)
    matches = _yolo_matches(layer, scene)
    factors = matches.y.new_tensor(layer.class_weights or [1] * layer.classes)[matches.labels, None]
    pairs = Pairs(matches.boxes, matches.truths)

    boxes = matches.summed(_box_deltas(layer, matches, pairs, factors), matches.real)
    objectness = _objectness_deltas(layer, scene, matches, factors)
    classes = _class_deltas(layer, matches, factors)
    if layer.anchors_above < 1:
        boxes /= ((classes > 0).sum(-1, keepdim=True) * (objectness != 0)).clamp(min=1)

    cost = objectness.square().sum() + classes.square().sum()
    if layer.box_loss == "mse":
        cost = cost + boxes.square().sum()
    else:
        gaps = (1 - pairs.measure("giou" if layer.box_loss == "giou" else "iou")) * matches.real
        count = call.share.all_reduce(matches.real.sum()) if call.share else matches.real.sum()
        mean_gap = gaps.sum() / count.clamp(min=1)
        cost = layer.object_weight * cost + layer.box_weight * mean_gap
    return scene.loss(layer, x, torch.cat([boxes, objectness, classes], -1), cost)


def _yolo_matches(layer: YoloLoss, scene: _Scene) -> _Matches:
    sizes = Pairs(centred(scene.anchors), centred(scene.truths[:, :, None, 2:]))
    used = scene.homes.new_tensor(layer.used)
    chosen = sizes.iou.argmax(-1, keepdim=True) == used
    if layer.anchors_above < 1:
        chosen |= sizes.measure(layer.anchor_overlap)[..., used] > layer.anchors_above
    slots = scene.homes[..., None] + torch.arange(scene.count, device=used.device)
    truths = torch.arange(slots.shape[1], device=used.device)[:, None].expand_as(slots)
    parts = [x.flatten(1) for x in (slots, truths, chosen & scene.real[..., None])]
    if layer.match_above < 1:
        every = torch.arange(scene.y.shape[1], device=used.device).expand_as(scene.best_truth)
        close = every, scene.best_truth, scene.best_overlap > layer.match_above
        parts = [torch.cat(both, 1) for both in zip(close, parts, strict=True)]
    return _Matches(scene, *parts)


def _box_deltas(layer: YoloLoss, matches: _Matches, pairs: Pairs, factors: Tensor) -> Tensor:
    own, sizes = matches.y[..., :4], matches.truths[..., 2:]
    if layer.box_loss == "mse":
        ratios = sizes / matches.anchors
        coded = ratios.sqrt() / 2 if layer.coding == "square" else ratios.log()
        weights = factors * layer.box_weight * (2 - sizes.prod(-1, keepdim=True))
        return weights * (torch.cat([matches.offsets, coded], -1) - own)
    deltas = pairs.pull(layer.box_loss) * factors * layer.box_weight
    if layer.coding == "exp":
        deltas[..., 2:] *= own[..., 2:].exp()
    return deltas.clamp(-layer.box_limit, layer.box_limit) if layer.box_limit else deltas


def _objectness_deltas(
    layer: YoloLoss, scene: _Scene, matches: _Matches, factors: Tensor
) -> Tensor:
    own, overlap = scene.y[..., 4:5], scene.best_overlap[..., None]
    is_sure = scene.y[..., 5:].amax(-1, keepdim=True) > _SURE_CLASS
    spared = overlap - own if layer.smooth_objectness else 0
    deltas = torch.where(is_sure & (overlap > layer.ignore_above), spared, -own)
    deciding = matches.is_extreme("amin" if layer.smooth_objectness else "amax")
    is_set = matches.count(deciding) > 0
    is_set &= (deltas == 0) | (not layer.smooth_objectness)
    raised = matches.summed(factors * (1 - matches.y[..., 4:5]), deciding)
    return layer.object_weight * raised.where(is_set, deltas)


def _class_deltas(layer: YoloLoss, matches: _Matches, factors: Tensor) -> Tensor:
    """A slot's first match sets all classes, and each later one only its own."""
    own, is_true = matches.y[..., 5:], _one_hot(matches.labels, layer.classes)
    plain = is_true * (1 - layer.label_smoothing) + layer.label_smoothing / 2 - own
    if layer.focal:
        p = (own * is_true).sum(-1, keepdim=True) + 1e-15
        opening = (is_true - own) * (p - 1) * (2 * p * p.log() + p - 1) / 2
    else:
        extra = factors * layer.first_class_weight - 1 if layer.class_weights else 0
        opening = plain * (1 + is_true * extra)
    is_first = matches.is_extreme("amin")
    is_later = matches.real & ~is_first
    again = matches.summed(is_true, is_later)
    replaced = matches.summed(factors * plain * is_true, is_later) / again.clamp(min=1)
    return replaced.where(again > 0, matches.summed(opening, is_first))


@op(RegionLoss)
def region_loss(layer: RegionLoss, call: Call, x: Tensor, labels: Tensor, image: Tensor) -> Tensor:
    scene = _Scene(layer, x, labels, image)
    own = scene.y[..., 4:5]
    is_background = scene.best_overlap[..., None] <= layer.ignore_above
    objectness = -layer.background_weight * own * own * (1 - own) * is_background
    batch = call.share.total if call.share else len(x)
    is_settling = call.context.seen + call.context.first_sample + batch < layer.settling
    boxes = _region_box(scene.y, 0.5, 0) * (_SETTLING_WEIGHT * is_settling)
    deltas = F.pad(torch.cat([boxes, objectness], -1), (0, layer.classes))

    matches = _region_matches(layer, scene)
    own, sizes = matches.y[..., 4:5], (matches.truths[..., 2:] / matches.anchors).log()
    target = Pairs(matches.boxes, matches.truths).iou[..., None] if layer.smooth_objectness else 1
    matched = [
        layer.box_weight * _region_box(matches.y, matches.offsets, sizes),
        layer.object_weight * (target - own) * own * (1 - own),
        layer.class_weight * (_one_hot(matches.labels, layer.classes) - matches.y[..., 5:]),
    ]
    is_last = matches.is_extreme("amax")
    of_matches = matches.summed(torch.cat(matched, -1), is_last)
    deltas = of_matches.where(matches.count(is_last) > 0, deltas)
    return scene.loss(layer, x, deltas, deltas.square().sum())


def _region_matches(layer: RegionLoss, scene: _Scene) -> _Matches:
    sizes, device = scene.own_anchors, scene.homes.device
    if not layer.match_anchors:
        slots = scene.homes[..., None] + torch.arange(scene.count, device=device)
        sizes = _picked(scene.boxes, slots.flatten(1))[..., 2:].unflatten(1, (-1, scene.count))
    best = Pairs(centred(sizes), centred(scene.truths[:, :, None, 2:])).iou.argmax(-1)
    truths = torch.arange(best.shape[1], device=device).expand_as(best)
    return _Matches(scene, scene.homes + best, truths, scene.real)


def _region_box(y: Tensor, offsets: Tensor | float, sizes: Tensor | float) -> Tensor:
    own = y[..., :2].sigmoid()
    return torch.cat([(offsets - own) * own * (1 - own), sizes - y[..., 2:4]], -1)
