"""The NaN replay: a step is run again, one operation at a time, to see where it goes wrong."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from netwright.diagnose.tensors import backward, has_non_finite, largest
from netwright.engine.context import PassContext
from netwright.engine.engine import Engine
from netwright.engine.gradients import batch_size_of
from netwright.engine.plan.operations import Operation
from netwright.spec.graph import Graph, Node, Value

Batches = Sequence[Mapping[Value, Tensor]]


@dataclass(frozen=True)
class Site:
    """An operation, with all that it takes to run it again."""

    operation: Operation
    inputs: Sequence[Tensor]
    context: PassContext
    batch: int
    incoming: Sequence[Tensor | None] = ()
    """The gradients of its outputs, in the backward pass."""

    @property
    def node(self) -> Node:
        return self.operation.nodes[0]


class Failure(NamedTuple):
    """The place where healthy values first gave one that is not."""

    site: Site
    what: str
    tensor: Tensor
    by_sample: bool = False
    """Whether the tensor's first axis may be the batch."""

    @property
    def is_backward(self) -> bool:
        return bool(self.site.incoming)


class _Forward(NamedTuple):
    """An operation's part in the forward pass."""

    site: Site
    outputs: Sequence[Tensor]
    statistics: dict[str, Tensor]


class _Backward(NamedTuple):
    """An operation's part in the backward pass."""

    site: Site
    inputs: dict[Value, Tensor]
    """The gradients of its inputs so far, those from other readers included."""
    weights: dict[str, Tensor]


class Replay:
    """Runs the batches of a step again, and changes nothing. `context` is as the step began."""

    def __init__(
        self, engine: Engine, graph: Graph, batches: Batches, context: PassContext
    ) -> None:
        self._engine = engine
        self._graph = graph
        self._batches = batches
        self._context = context

    def first_failure(self) -> Failure | None:
        """Return the origin of the first NaN or infinity that matters.

        That is one which reaches the loss, a running statistic or a weight's gradient. One that a
        later layer absorbs, as a mask's does, is no fault.
        """
        with self._engine.running(), torch.enable_grad():
            failure = (self._failure_in(trace) for trace in self._traces())
            return next(filter(None, failure), None)

    def largest_gradient_gain(self) -> tuple[float, Failure | None]:
        """Return the most that an operation's backward pass enlarges the gradient, and where."""
        gains: list[tuple[float, Failure | None]] = []
        with self._engine.running(), torch.enable_grad():
            for site, inputs, _ in (back for t in self._traces() for back in self._backward(t)):
                if (
                    (arrived := largest(site.incoming))
                    and inputs
                    and not site.node.is_loss_or_metric
                ):
                    value, dx = max(inputs.items(), key=lambda item: largest(item[1:]))
                    failure = Failure(site, f"the gradient of its input {value.name}", dx, True)
                    gains.append((largest([dx]) / arrived, failure))
        return max(gains, key=lambda pair: pair[0], default=(0.0, None))

    def max_magnitudes(self) -> list[tuple[object, float, Failure]]:
        """Return the largest magnitude of each output and gradient, in the order of their making.

        Each has a key that is the same on both engines.
        """
        made: list[tuple[object, Failure]] = []
        with self._engine.running(), torch.enable_grad():
            for trace in self._traces():
                for site, outputs, _ in trace:
                    for value, y in zip(site.operation.outputs, outputs, strict=True):
                        made.append((value, Failure(site, "its output", y)))
                for site, inputs, weights in self._backward(trace):
                    for value, dx in inputs.items():
                        what = f"the gradient of its input {value.name}"
                        made.append(((value,), Failure(site, what, dx)))
                    for name, dw in weights.items():
                        made.append((name, Failure(site, f"the gradient of {name}", dw)))
        return [(key, largest([failure.tensor]), failure) for key, failure in made]

    def _traces(self) -> Iterator[list[_Forward]]:
        context = replace(self._context, statistics={})
        for batch in self._batches:
            values = dict(batch)
            trace = []
            for operation in self._engine.plan(
                self._graph, batch, list(self._graph.losses), context
            ):
                inputs = [_leaf(values[value]) for value in operation.inputs]
                before = replace(context, statistics=dict(context.statistics))
                outputs = self._engine.run(operation, inputs, context)
                updated = {
                    n: x for n, x in context.statistics.items() if x is not before.statistics.get(n)
                }
                trace.append(
                    _Forward(
                        Site(operation, inputs, before, batch_size_of(batch)), outputs, updated
                    )
                )
                values |= dict(zip(operation.outputs, outputs, strict=True)) | dict(batch)
            yield trace
            context.first_sample += batch_size_of(batch)

    def _backward(self, trace: Sequence[_Forward]) -> Iterator[_Backward]:
        graph, step = self._graph, self._context.step
        gradients = {
            value: torch.full_like(y, graph.losses[value])
            for site, outputs, _ in trace
            for value, y in zip(site.operation.outputs, outputs, strict=True)
            if value in graph.losses
        }
        for site, outputs, _ in reversed(trace):
            operation = site.operation
            incoming = [gradients.pop(value, None) for value in operation.outputs]
            names = [n for n in _tensor_names(operation) if graph.parameters[n].gets_gradient(step)]
            weights = [self._engine.tensors[name] for name in names]
            parts = backward(outputs, incoming, [*site.inputs, *weights])
            for value, dx in zip(operation.inputs, parts, strict=False):
                if dx is not None:
                    gradients[value] = gradients[value] + dx if value in gradients else dx
            of_inputs = zip(operation.inputs, parts, strict=False)
            of_weights = zip(names, parts[len(site.inputs) :], strict=True)
            yield _Backward(
                replace(site, incoming=incoming),
                {value: gradients[value] for value, dx in of_inputs if dx is not None},
                {name: dw for name, dw in of_weights if dw is not None},
            )

    def _failure_in(self, trace: Sequence[_Forward]) -> Failure | None:
        origins: dict[Value, Failure] = {}
        for site, outputs, statistics in trace:
            origin = _first(origins, site.operation.inputs)
            for value, y in zip(site.operation.outputs, outputs, strict=True):
                if has_non_finite(y):
                    origins[value] = origin or Failure(site, "its output", y, True)
            for name in (name for name, x in statistics.items() if has_non_finite(x)):
                origin = origin or _first(origins, site.operation.outputs)
                return origin or Failure(site, f"the new value of {name}", statistics[name])
        if origin := _first(origins, self._graph.losses):
            return origin

        of_gradients: dict[Value, Failure] = {}
        for site, inputs, weights in self._backward(trace):
            operation = site.operation
            origin = _first(of_gradients, operation.outputs)
            origin = origin or _first(origins, (*operation.inputs, *operation.outputs))
            for value in (value for value, dx in inputs.items() if has_non_finite(dx)):
                here = Failure(site, f"the gradient of its input {value.name}", inputs[value], True)
                of_gradients.setdefault(value, origin or here)
            for name in (name for name, dw in weights.items() if has_non_finite(dw)):
                return origin or Failure(site, f"the gradient of {name}", weights[name])
        return None


def fails_alone(engine: Engine, site: Site, sample: int | None = None) -> bool | None:
    """Return whether an operation fails in this engine's type, on the batch or on one sample.

    The result is None if the operation cannot be run so.
    """

    def taken(x: Tensor) -> Tensor:
        is_batch = sample is not None and x.ndim and len(x) == site.batch
        return (x.narrow(0, sample or 0, 1) if is_batch else x).to(engine.dtype)

    inputs = [_leaf(taken(x)) for x in site.inputs]
    weights = [engine.tensors[name] for name in _tensor_names(site.operation)]
    context = replace(site.context, statistics={}, mixed=None)
    try:
        with engine.running(), torch.enable_grad():
            outputs = engine.run(site.operation, inputs, context)
            incoming = [None if dy is None else taken(dy) for dy in site.incoming]
            parts = backward(outputs, incoming, [*inputs, *weights]) if incoming else []
    except Exception:  # a user's layer need not take float64, or any batch size
        return None
    return any(has_non_finite(x) for x in (*outputs, *parts, *context.statistics.values()))


def _leaf(x: Tensor) -> Tensor:
    return x.detach().requires_grad_(x.requires_grad)


def _tensor_names(operation: Operation) -> list[str]:
    return list(dict.fromkeys(name for node in operation.nodes for name in node.params.values()))


def _first(origins: Mapping[Value, Failure], values: Iterable[Value]) -> Failure | None:
    return next((origins[value] for value in values if value in origins), None)
