"""The forward and backward passes of a step: from batches to the loss and its gradients.

Nothing here changes the weights or the running statistics.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from netwright.engine.context import PassContext
from netwright.engine.engine import Engine
from netwright.kernels import norms
from netwright.spec.graph import Graph, Value


class ReducedMetrics(NamedTuple):
    """The loss and the gradient norm, reduced over all workers."""

    loss: float
    norm: float
    non_finite_workers: str
    """Names the workers whose own numbers were not finite, unless all or none of them were."""


@dataclass(frozen=True)
class StepResult:
    """The result of a step's forward and backward passes."""

    loss: Tensor
    """The loss as it is reported: the mean over the step's batches."""
    gradients: dict[str, Tensor]
    """The gradient of every trainable tensor of the graph, in that tensor's memory layout."""
    statistics: dict[str, Tensor]
    """The new running statistics, which are not stored yet."""
    reduced: ReducedMetrics | None = None


def total_loss(graph: Graph, values: Mapping[Value, Tensor]) -> Tensor:
    """Return the weighted sum of the graph's losses, in float64."""
    terms = [weight * values[value].double().sum() for value, weight in graph.losses.items()]
    return torch.stack(terms).sum()


def batch_size_of(inputs: Mapping[Value, Tensor]) -> int:
    """Return the batch size of some inputs, which is the longest of their first axes."""
    return max((len(x) for x in inputs.values() if x.ndim), default=1)


def gradients_of(loss: Tensor, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Go backward, and return the gradients of those weights that the loss depends on."""
    if not (loss.requires_grad and weights):
        return {}
    gradients = torch.autograd.grad(loss, list(weights.values()), allow_unused=True)
    return {name: x for name, x in zip(weights, gradients, strict=True) if x is not None}


class GradientAccumulator:
    """Sums the gradients of a step's batches."""

    def __init__(self) -> None:
        self._sums: dict[str, Tensor] = {}

    def backward(self, loss: Tensor, weights: Mapping[str, Tensor]) -> None:
        """Go backward from one batch's loss, and add the weights' gradients to their sums."""
        for name, gradient in gradients_of(loss, weights).items():
            self._add(name, gradient)

    def copy_sums(self) -> None:
        """Give the sums memory of their own. A gradient may lie in an arena, and keep it in use."""
        self._sums = {name: x.clone() for name, x in self._sums.items()}

    def mean(self, name: str, weight: Tensor, divisor: float) -> Tensor:
        """Take a weight's sum out, and return it divided and in the weight's memory layout."""
        gradient = _laid_out_as(weight, self._sums.pop(name, None))
        return gradient if divisor == 1 else gradient / divisor

    def _add(self, name: str, gradient: Tensor) -> None:
        self._sums[name] = self._sums[name] + gradient if name in self._sums else gradient


def compute_gradients(
    engine: Engine,
    graph: Graph,
    batches: Iterable[Mapping[Value, Tensor]],
    context: PassContext,
    *,
    scale: float = 1.0,
    watched: Sequence[Value] = (),
    watch: Callable[[dict[Value, Tensor]], None] | None = None,
    accumulator: GradientAccumulator | None = None,
) -> StepResult:
    """Return the loss and its gradients, averaged over the batches.

    `watch` gets each batch's `watched` values before its backward pass. `scale` is the loss scale:
    it applies during the backward pass, and is divided out of the result. Several workers pass an
    `accumulator` that also sends the gradients.
    """
    outputs = [*graph.losses, *watched]
    names = [name for name, p in graph.parameters.items() if p.gets_gradient(context.step)]
    weights = {name: engine.tensors[name] for name in names}
    accumulator = accumulator or GradientAccumulator()
    reported: list[Tensor] = []
    with engine.running(tf32=graph.job.solver.precision == "tf32"), torch.enable_grad():
        for inputs in batches:
            if len(reported) == 1:
                accumulator.copy_sums()
            results = engine.forward(graph, inputs, outputs, context)
            values = dict(zip(outputs, results, strict=True))
            loss = total_loss(graph, values)
            if watch:
                watch(values)
            accumulator.backward(loss if scale == 1 else loss * scale, weights)
            reported.append(loss.detach())
            context.first_sample += context.stride or batch_size_of(inputs)

    divisor = len(reported) * scale
    gradients = {
        name: accumulator.mean(name, engine.tensors[name], divisor)
        for name, parameter in graph.parameters.items()
        if parameter.trainable
    }
    loss = reported[0] if len(reported) == 1 else torch.stack(reported).mean()
    return StepResult(loss, gradients, context.statistics)


def _laid_out_as(weight: Tensor, gradient: Tensor | None) -> Tensor:
    """Return the gradient in the weight's memory layout, or zeros if there is none."""
    if gradient is None:
        return torch.zeros_like(weight)
    if gradient.stride() == weight.stride():
        return gradient
    strides = zip(weight.shape, weight.stride(), gradient.stride(), strict=True)
    if all(size == 1 or a == b for size, a, b in strides):
        return gradient
    return torch.empty_like(weight).copy_(gradient)


def loss_and_grad_norm(engine: Engine, result: StepResult) -> tuple[float, float]:
    """Return the loss and the gradient norm, in one read from the device.

    The norm is NaN if a gradient or a new statistic holds a value that is not finite.
    """
    if result.reduced:
        return result.reduced.loss, result.reduced.norm
    count = len(result.gradients)
    tensors = [*result.gradients.values(), *map(Tensor.contiguous, result.statistics.values())]
    loss, squares = squared_norms(engine, tensors, result.loss)
    return loss, math.sqrt(sum(squares[:count])) if math.isfinite(sum(squares)) else math.nan


def squared_norms(
    engine: Engine, tensors: Sequence[Tensor], also: Tensor | None = None
) -> tuple[float, list[float]]:
    """Return the scalar `also`, or 0, and each dense tensor's sum of squares, in one read."""
    if engine.own_kernels and engine.dtype == torch.float32:
        addresses, sizes = list(map(Tensor.data_ptr, tensors)), tuple(map(Tensor.numel, tensors))
        squares = norms.squared_norms(addresses, sizes)
        if math.isfinite(sum(squares)):  # else the squares may have overflowed
            return 0.0 if also is None else also.item(), squares
    first = torch.zeros((), dtype=torch.float64, device=engine.device) if also is None else also
    with torch.no_grad():
        lengths = torch._foreach_norm(list(tensors), 2, torch.float64) if tensors else ()
    number, *read = torch.stack([first, *lengths]).tolist()
    return number, [length * length for length in read]
