"""The first half of a step: from batches to the loss and its gradients. It changes nothing."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from netwright.engine.call import Pass
from netwright.engine.engine import Engine
from netwright.spec.graph import Graph, Value


@dataclass(frozen=True)
class Outcome:
    loss: Tensor
    """As reported: the mean over the step's batches."""
    gradients: dict[str, Tensor]
    """Of every trainable tensor of the graph, in that tensor's layout."""
    statistics: dict[str, Tensor]

    def non_finite(self) -> list[str]:
        """The tensors whose gradient or new statistic holds a NaN or an infinity."""
        tensors = self.gradients | self.statistics
        # A sum is many times cheaper than isfinite, which only has to rule out its overflowing.
        sums = torch.stack([self.loss.new_zeros(()), *(t.sum().double() for t in tensors.values())])
        if sums.isfinite().all():
            return []
        return [name for name, tensor in tensors.items() if not tensor.isfinite().all()]


def total_loss(graph: Graph, values: Mapping[Value, Tensor]) -> Tensor:
    terms = [weight * values[value].double().sum() for value, weight in graph.losses.items()]
    return torch.stack(terms).sum()


def compute_gradients(
    engine: Engine,
    graph: Graph,
    batches: Iterable[Mapping[Value, Tensor]],
    during: Pass,
    *,
    watched: Sequence[Value] = (),
    watch: Callable[[dict[Value, Tensor]], None] | None = None,
) -> Outcome:
    """Average over the batches. `watch` gets the `watched` values of each."""
    asked = [*graph.losses, *watched]
    names = [name for name, own in graph.parameters.items() if own.gets_gradient(during.step)]
    weights = [engine.tensors[name] for name in names]
    sums: dict[str, Tensor] = {}
    reported = []
    with engine.running(), torch.enable_grad():
        for fed in batches:
            values = dict(zip(asked, engine.forward(graph, fed, asked, during), strict=True))
            loss = total_loss(graph, values)
            if watch:
                watch(values)
            if loss.requires_grad and weights:
                parts = torch.autograd.grad(loss, weights, allow_unused=True)
                for name, part in zip(names, parts, strict=True):
                    if part is not None:
                        sums[name] = sums[name] + part if name in sums else part
            reported.append(loss.detach())
            during.first_sample += max((len(x) for x in fed.values() if x.ndim), default=1)

    count, gradients = len(reported), {}
    for name in (name for name, parameter in graph.parameters.items() if parameter.trainable):
        gradient = _laid_out_as(engine.tensors[name], sums.pop(name, None))
        gradients[name] = gradient / count if count > 1 else gradient
    return Outcome(torch.stack(reported).mean(), gradients, during.statistics)


def _laid_out_as(weight: Tensor, gradient: Tensor | None) -> Tensor:
    if gradient is None:
        return torch.zeros_like(weight)
    strides = zip(weight.shape, weight.stride(), gradient.stride(), strict=True)
    if all(size == 1 or own == other for size, own, other in strides):
        return gradient
    return torch.empty_like(weight).copy_(gradient)
