"""Losses and accuracy. Losses are float64, so that no finite input overflows them."""

import math
from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from netwright.engine.call import Call
from netwright.engine.ops.indices import as_indices
from netwright.engine.ops.registry import op
from netwright.spec.layers.scoring import (
    Accuracy,
    BinaryCrossEntropy,
    ClassLoss,
    ClassScore,
    Contrastive,
    CrossEntropy,
    Divisor,
    Hinge,
    Infogain,
    LogLoss,
    Loss,
    SquaredError,
)

_LEAST_PROBABILITY = 1e-20


class _Places:
    """Class scores as a row for each label."""

    def __init__(self, layer: ClassScore, call: Call, scores: Tensor, labels: Tensor) -> None:
        axis = 1 if layer.axis is None else layer.axis % scores.ndim
        moved = scores if layer.axis is None else scores.movedim(axis, -1)
        self.rows = moved.reshape(labels.numel(), -1).double()
        self.counted = _counted(labels.reshape(-1), layer.ignore_label)
        self.labels = as_indices(labels.reshape(-1), self.rows.shape[1], call, self.counted)
        self._sizes = {"batch": math.prod(scores.shape[:axis]), "samples": len(scores)}

    def own(self, rows: Tensor) -> Tensor:
        """Each row's value at its label."""
        return rows.gather(1, self.labels[:, None])[:, 0]

    def loss(self, layer: ClassLoss, losses: Tensor, shown: Tensor | None = None) -> Tensor:
        shown = losses if shown is None else shown
        reported = _mean(shown, self.counted, [layer.divisor], self._sizes)
        sizes: dict[str, int | Tensor] = dict(self._sizes)
        if layer.uncounted_label is not None:
            counted = self.counted & (self.labels != layer.uncounted_label)
            sizes["counted"] = counted.sum().clamp(min=1)
        divisors = layer.gradient_divisors or [layer.divisor]
        return _reported(layer, _mean(losses, self.counted, divisors, sizes), reported)


@op(CrossEntropy)
def cross_entropy(
    layer: CrossEntropy, call: Call, scores: Tensor, labels: Tensor, *batch: Tensor
) -> Tensor:
    places, smoothing = _Places(layer, call, scores, labels), layer.label_smoothing
    losses = F.cross_entropy(
        places.rows, places.labels, reduction="none", label_smoothing=smoothing
    )
    shown = losses.clamp(max=layer.ceiling) if layer.ceiling else losses
    if share := layer.gradient_smoothing:
        logs = places.rows.log_softmax(1)
        others = (places.own(logs) - logs.sum(1)) / max(logs.shape[1] - 1, 1)
        losses = (1 - share) * losses + share * others
    if batch:
        losses = losses * (len(scores) / len(batch[0]))
    return places.loss(layer, losses, shown)


@op(LogLoss)
def log_loss(layer: LogLoss, call: Call, probabilities: Tensor, labels: Tensor) -> Tensor:
    places = _Places(layer, call, probabilities, labels)
    own = places.own(places.rows)
    floored = own.detach().clamp(min=_LEAST_PROBABILITY) + (own - own.detach())
    return places.loss(layer, -floored.log())


@op(Infogain)
def infogain(layer: Infogain, call: Call, scores: Tensor, labels: Tensor, *given: Tensor) -> Tensor:
    places = _Places(layer, call, scores, labels)
    matrix = given[0].detach() if given else places.rows.new_tensor(layer.gains)
    gains = matrix.reshape(-1, places.rows.shape[1])[places.labels]
    logs = places.rows.log_softmax(1)
    floored = logs.clamp(min=math.log(_LEAST_PROBABILITY))
    return places.loss(layer, -(gains * logs).sum(1), -(gains * floored).sum(1))


@op(Hinge)
def hinge(layer: Hinge, call: Call, scores: Tensor, labels: Tensor) -> Tensor:
    places = _Places(layer, call, scores, labels)
    is_label = torch.arange(places.rows.shape[1], device=call.device) == places.labels[:, None]
    margins = (1 + torch.where(is_label, -places.rows, places.rows)).relu()
    return places.loss(layer, (margins.square() if layer.squared else margins).sum(1))


@op(SquaredError)
def squared_error(layer: SquaredError, call: Call, x: Tensor, target: Tensor) -> Tensor:
    target = target if layer.target_gradient else target.detach()
    loss = layer.factor * (x.double() - target.reshape(x.shape)).square().sum() / len(x)
    return _reported(layer, loss, loss)


@op(BinaryCrossEntropy)
def binary_cross_entropy(
    layer: BinaryCrossEntropy, call: Call, x: Tensor, target: Tensor
) -> Tensor:
    target = target.reshape(x.shape).double()
    losses = F.binary_cross_entropy_with_logits(x.double(), target, reduction="none")
    loss = _mean(
        losses,
        _counted(target, layer.ignore_label),
        [layer.divisor],
        dict.fromkeys(["batch", "samples"], len(x)),
    )
    return _reported(layer, loss, loss)


@op(Contrastive)
def contrastive(layer: Contrastive, call: Call, a: Tensor, b: Tensor, same: Tensor) -> Tensor:
    squares = (a.double() - b.reshape(a.shape)).reshape(len(a), -1).square().sum(1)
    if layer.squared_distance:
        apart = shown = (layer.margin - squares).relu()
    else:
        distances = squares.detach().sqrt()
        gaps = (layer.margin - distances).relu()
        apart, shown = -gaps / (distances + layer.epsilon) * squares, gaps.square()
    is_same = same.reshape(-1).long() != 0
    return _reported(layer, *(torch.where(is_same, squares, x).mean() / 2 for x in (apart, shown)))


@op(Accuracy)
def accuracy(layer: Accuracy, call: Call, scores: Tensor, labels: Tensor) -> list[Tensor]:
    places = _Places(layer, call, scores, labels)
    rows, targets = places.rows, places.labels[:, None]
    true, classes = places.own(rows)[:, None], torch.arange(rows.shape[1], device=call.device)
    ahead = (rows > true) | ((rows == true) & (classes > targets))
    right = ((ahead.sum(1) < layer.top) & ~rows.isnan().any(1)).double()
    overall = _mean(right, places.counted, ["counted"], {})
    if len(layer.output_names) == 1:
        return [overall]
    members = ((classes == targets) & places.counted[:, None]).double()
    return [overall, right @ members / members.sum(0).clamp(min=1)]


def _counted(labels: Tensor, ignored: int | None) -> Tensor:
    if ignored is None:
        return torch.ones_like(labels, dtype=torch.bool)
    return labels.long() != ignored


def _mean(
    terms: Tensor, counted: Tensor, divisors: Sequence[Divisor], sizes: Mapping[str, int | Tensor]
) -> Tensor:
    total, known = terms.where(counted, 0).sum(), {"all": terms.numel(), "none": 1, **sizes}
    for divisor in divisors:
        total = total / (known[divisor] if divisor in known else counted.sum().clamp(min=1))
    return total


def _reported(layer: Loss, loss: Tensor, shown: Tensor) -> Tensor:
    """The value of `shown` with the gradient of `loss`."""
    return shown.detach() + layer.gradient_scale * (loss - loss.detach())
