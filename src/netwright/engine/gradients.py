"""The first half of a step: from batches to the loss and its gradients. It changes nothing."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from netwright.engine.call import Pass
from netwright.engine.engine import Engine
from netwright.kernels import norms
from netwright.spec.graph import Graph, Value


class Reading(NamedTuple):
    """What the workers have agreed on, since none of them may have all gradients."""

    loss: float
    norm: float
    spoilt: str
    """Names the workers whose own numbers were not finite, if only some."""


@dataclass(frozen=True)
class Outcome:
    loss: Tensor
    """As reported: the mean over the step's batches."""
    gradients: dict[str, Tensor]
    """Of every trainable tensor of the graph, in that tensor's layout."""
    statistics: dict[str, Tensor]
    reading: Reading | None = None


def total_loss(graph: Graph, values: Mapping[Value, Tensor]) -> Tensor:
    terms = [weight * values[value].double().sum() for value, weight in graph.losses.items()]
    return torch.stack(terms).sum()


def samples_in(fed: Mapping[Value, Tensor]) -> int:
    return max((len(x) for x in fed.values() if x.ndim), default=1)


def compute_gradients(
    engine: Engine,
    graph: Graph,
    batches: Iterable[Mapping[Value, Tensor]],
    context: Pass,
    *,
    scale: float = 1.0,
    watched: Sequence[Value] = (),
    watch: Callable[[dict[Value, Tensor]], None] | None = None,
) -> Outcome:
    """Average over the batches. `watch` gets the `watched` values of each, before going back.

    The gradients are `scale` times too large on their way through the net, and not in the result.
    """
    asked = [*graph.losses, *watched]
    names = [name for name, own in graph.parameters.items() if own.gets_gradient(context.step)]
    weights = [engine.tensors[name] for name in names]
    sums: dict[str, Tensor] = {}
    reported = []
    with engine.running(tf32=graph.job.solver.precision == "tf32"), torch.enable_grad():
        for fed in batches:
            values = dict(zip(asked, engine.forward(graph, fed, asked, context), strict=True))
            loss = total_loss(graph, values)
            if watch:
                watch(values)
            if loss.requires_grad and weights:
                scaled = loss if scale == 1 else loss * scale
                parts = torch.autograd.grad(scaled, weights, allow_unused=True)
                for name, part in zip(names, parts, strict=True):
                    if part is not None:
                        sums[name] = sums[name] + part if name in sums else part
            reported.append(loss.detach())
            context.first_sample += context.stride or samples_in(fed)

    divisor, gradients = len(reported) * scale, {}
    for name in (name for name, parameter in graph.parameters.items() if parameter.trainable):
        gradient = _laid_out_as(engine.tensors[name], sums.pop(name, None))
        gradients[name] = gradient if divisor == 1 else gradient / divisor
    loss = reported[0] if len(reported) == 1 else torch.stack(reported).mean()
    return Outcome(loss, gradients, context.statistics)


def _laid_out_as(weight: Tensor, gradient: Tensor | None) -> Tensor:
    if gradient is None:
        return torch.zeros_like(weight)
    if gradient.stride() == weight.stride():
        return gradient
    strides = zip(weight.shape, weight.stride(), gradient.stride(), strict=True)
    if all(size == 1 or own == other for size, own, other in strides):
        return gradient
    return torch.empty_like(weight).copy_(gradient)


def read_out(engine: Engine, outcome: Outcome) -> tuple[float, float]:
    """The loss and the gradient's norm, in one read from the device.

    The norm is NaN if a gradient or a new statistic holds a value that is not finite.
    """
    if outcome.reading:
        return outcome.reading.loss, outcome.reading.norm
    count = len(outcome.gradients)
    tensors = [*outcome.gradients.values(), *(x.contiguous() for x in outcome.statistics.values())]
    loss, squares = squared_norms(engine, tensors, outcome.loss)
    return loss, math.sqrt(sum(squares[:count])) if math.isfinite(sum(squares)) else math.nan


def squared_norms(
    engine: Engine, tensors: Sequence[Tensor], also: Tensor | None = None
) -> tuple[float, list[float]]:
    """The number in `also`, and the sum of squares of each of these dense tensors."""
    if engine.own_kernels and engine.dtype == torch.float32:
        squares = norms.squares([(x.data_ptr(), x.numel()) for x in tensors]).tolist()
        if math.isfinite(sum(squares)):  # else the squares may have overflowed
            return 0.0 if also is None else also.item(), squares
    first = torch.zeros((), dtype=torch.float64, device=engine.device) if also is None else also
    with torch.no_grad():
        sizes = torch._foreach_norm(list(tensors), 2, torch.float64) if tensors else ()
    number, *read = torch.stack([first, *sizes]).tolist()
    return number, [size * size for size in read]
