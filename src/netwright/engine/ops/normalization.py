"""Normalisation."""

import torch
import torch.nn.functional as F
from torch import Tensor

from netwright.engine.call import Call
from netwright.engine.ops.registry import op
from netwright.spec.layers.normalization import BatchNorm, Lrn


@op(BatchNorm)
def batch_norm(
    layer: BatchNorm,
    call: Call,
    x: Tensor,
    *,
    weight: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
) -> Tensor:
    """In float64, where neither a square nor a difference of float32 values overflows."""
    wide = x.double().movedim(1, -1)
    if call.training:
        batch_variance, batch_mean = torch.var_mean(wide.flatten(0, -2), 0, correction=0)
        keep_statistics(layer, call, x, (mean, variance), (batch_mean, batch_variance))
        mean, variance = batch_mean, batch_variance
    y = (wide - mean) * (variance.double() + layer.epsilon).rsqrt() * weight + bias
    return y.movedim(-1, 1).to(x.dtype)


def keep_statistics(
    layer: BatchNorm,
    call: Call,
    x: Tensor,
    stored: tuple[Tensor, Tensor],
    batch: tuple[Tensor, Tensor],
) -> None:
    """Move the stored statistics towards those of the batch `x`, whose variance is biased."""
    count, largest = x.numel() // x.shape[1], torch.finfo(x.dtype).max
    unbiased = batch[1].detach() * (count / max(count - 1, 1))
    for role, old, new in (
        ("mean", stored[0], batch[0].detach()),
        ("variance", stored[1], unbiased),
    ):
        moved = old.to(new.dtype).lerp(new, layer.momentum)
        call.keep(role, moved.clamp(max=largest).to(old.dtype))


@op(Lrn)
def lrn(layer: Lrn, call: Call, x: Tensor) -> Tensor:
    squares = F.pad(x.movedim(1, -1).square(), (layer.size // 2, layer.size // 2))
    sums = squares.unfold(-1, layer.size, 1).sum(-1).movedim(-1, 1)
    return x * (layer.k + layer.alpha / layer.size * sums) ** -layer.beta
