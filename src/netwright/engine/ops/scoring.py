"""Losses, accuracy and ranking. Losses are float64, so that no finite input overflows them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from netwright.engine.call import Call
from netwright.engine.ops.registry import op
from netwright.spec.layers.scoring import Accuracy, CrossEntropy, Loss, SquaredError, TopClasses


@op(CrossEntropy)
def cross_entropy(layer: CrossEntropy, call: Call, scores: Tensor, labels: Tensor) -> Tensor:
    rows, targets = scores.reshape(len(scores), -1).double(), labels.reshape(-1).long()
    losses = F.cross_entropy(rows, targets, reduction="none", label_smoothing=layer.label_smoothing)
    shown = losses if layer.ceiling is None else losses.clamp(max=layer.ceiling)
    return _reported(layer, losses.mean(), shown.mean())


@op(SquaredError)
def squared_error(layer: SquaredError, call: Call, x: Tensor, target: Tensor) -> Tensor:
    target = target if layer.target_gradient else target.detach()
    loss = (x.double() - target.reshape(x.shape)).square().sum() / len(x)
    return _reported(layer, loss, loss)


def _reported(layer: Loss, loss: Tensor, shown: Tensor) -> Tensor:
    """The value of `shown` with the gradient of `loss`."""
    return shown.detach() + layer.gradient_scale * (loss - loss.detach())


@op(Accuracy)
def accuracy(layer: Accuracy, call: Call, scores: Tensor, labels: Tensor) -> Tensor:
    rows, targets = scores.reshape(len(scores), -1), labels.reshape(-1, 1).long()
    true, classes = rows.gather(1, targets), torch.arange(rows.shape[1], device=call.device)
    ahead = (rows > true) | ((rows == true) & (classes > targets))
    return ((ahead.sum(1) < layer.top) & ~rows.isnan().any(1)).double().mean()


@op(TopClasses)
def top_classes(layer: TopClasses, call: Call, scores: Tensor) -> Tensor:
    order = scores.reshape(len(scores), -1).argsort(dim=1, stable=True)
    return order[:, -layer.top :].flip(1).to(call.dtype)
