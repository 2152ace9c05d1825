"""The monitor: statistics of each layer's outputs, gradients, weights and updates."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple, NotRequired, TypedDict

import torch
from torch import Tensor

from netwright.engine.precision import widened
from netwright.findings import input_error, suggestion, warn
from netwright.spec.graph import Graph, Node, Value

Kind = Literal["output", "output_gradient", "weight", "gradient", "update"]
KINDS: tuple[Kind, ...] = ("output", "output_gradient", "weight", "gradient", "update")
Statistic = Callable[[Tensor], Any]
"""A user's function that reduces a tensor to one number."""
Gather = Callable[[Value, Tensor], Tensor]
"""A function that turns a worker's shard of a tensor into the whole tensor."""


class MonitorRow(TypedDict):
    """The statistics of one tensor at one step. A number that is not finite is None."""

    step: int
    """The number of updates made before this one."""
    layer: str
    name: str
    kind: Kind
    mean: float | None
    std: float | None
    mean_abs: float | None
    max_abs: float | None
    zeros: float | None
    """The fraction of the values that are 0."""
    ratio: NotRequired[float | None]
    """The norm of an update, divided by that of the weight before it."""
    value: NotRequired[float | None]
    """The user's statistic; with several batches to a step, its mean."""


class _Key(NamedTuple):
    layer: str
    name: str
    kind: Kind


class _BatchStatistics(NamedTuple):
    """The statistics of one tensor in one batch."""

    size: int
    numbers: Tensor
    """The mean, the deviation, the mean and the largest magnitude, and the fraction of zeros."""
    value: float


class Monitor:
    """Chooses the steps and the tensors to record, by the job's `solver.monitor`."""

    def __init__(self, graph: Graph, statistic: Statistic | None = None) -> None:
        settings = graph.job.solver.monitor
        self._every = settings.every
        self._statistic = statistic
        self._matches = re.compile(settings.pattern).search
        if self._every and not self._keys(graph.nodes):
            message = f"the monitor's pattern '{settings.pattern}' matches no layer or tensor"
            fix = suggestion(settings.pattern, (node.layer.name for node in graph.nodes))
            warn("no-effect", message, graph.job.solver.at("monitor"), fix=fix)

    def for_step(self, step: int, nodes: Sequence[Node]) -> "StepStatistics | None":
        """Return a collector for a step that runs these nodes, or None if the step is not due."""
        is_due = self._every and step % self._every == 0
        return StepStatistics(step, self._keys(nodes), self._statistic) if is_due else None

    def _keys(self, nodes: Sequence[Node]) -> dict[Value | str, tuple[str, str]]:
        """Map each matching output and stored tensor to its layer's name and its own."""
        keys: dict[Value | str, tuple[str, str]] = {}
        for node in nodes:
            layer = node.layer.name
            tensors: list[Value | str] = [*node.outputs, *node.params.values()]
            for key in tensors:
                name = key if isinstance(key, str) else key.name
                if self._matches(layer) or self._matches(name):
                    keys.setdefault(key, (layer, name))
        return keys


class StepStatistics:
    """The statistics of one step. They stay on the device until `rows` reads them all at once."""

    def __init__(
        self, step: int, keys: Mapping[Value | str, tuple[str, str]], statistic: Statistic | None
    ) -> None:
        self._step = step
        self._keys = keys
        self._statistic = statistic
        self.values = [key for key in keys if isinstance(key, Value)]
        self._batches: dict[_Key, list[_BatchStatistics]] = defaultdict(list)
        self._before: dict[str, Tensor] = {}

    def restart(self) -> None:
        """Forget the batches so far, for a step that is tried again."""
        self._batches.clear()

    def add_batch(
        self,
        values: Mapping[Value, Tensor],
        divisor: float,
        whole: Gather = lambda value, x: x,
        whole_gradient: Gather = lambda value, x: x,
    ) -> None:
        """Record a batch's outputs, and hook their gradients. Call it before the backward pass.

        The gradients are divided by `divisor`, to give those of the step's own loss.
        """

        def add_gradient(value: Value, dx: Tensor | None) -> None:
            if dx is not None:
                self._add(value, "output_gradient", divisor, whole_gradient(value, dx))

        for value in self.values:
            self._add(value, "output", 1.0, whole(value, values[value].detach()))
            if values[value].requires_grad:
                values[value].register_hook(partial(add_gradient, value))

    def add_weights(self, weights: Mapping[str, Tensor], gradients: Mapping[str, Tensor]) -> None:
        """Record the weights and their gradients. Call it before the update."""
        for name in (key for key in self._keys if isinstance(key, str)):
            self._add(name, "weight", 1.0, weights[name])
            if name in gradients:
                self._add(name, "gradient", 1.0, gradients[name])
                self._before[name] = weights[name].detach().clone()

    def add_updates(self, weights: Mapping[str, Tensor]) -> None:
        """Record how far the weights have moved since `add_weights`."""
        for name, before in self._before.items():
            self._add(name, "update", 1.0, weights[name].detach() - before)

    def rows(self) -> list[MonitorRow]:
        """Return a row for each tensor and kind that was recorded."""
        keys = (_Key(*names, kind) for names in self._keys.values() for kind in KINDS)
        batches = {key: self._batches[key] for key in keys if key in self._batches}
        merged = [_merge(each) for each in batches.values()]
        rows = []
        norms = {}
        for key, numbers in zip(
            batches, torch.stack(merged).tolist() if merged else (), strict=True
        ):
            mean, std, mean_abs, max_abs, zeros = map(_finite_or_none, numbers)
            row = MonitorRow(
                step=self._step,
                layer=key.layer,
                name=key.name,
                kind=key.kind,
                mean=mean,
                std=std,
                mean_abs=mean_abs,
                max_abs=max_abs,
                zeros=zeros,
            )
            norm = math.hypot(*numbers[:2])  # the RMS, from the mean and the deviation
            norms[key.name, key.kind] = norm
            if key.kind == "update":
                weight = norms[key.name, "weight"]
                row["ratio"] = _finite_or_none(norm / weight) if weight else None
            if self._statistic:
                row["value"] = _finite_or_none(
                    sum(batch.value for batch in batches[key]) / len(batches[key])
                )
            rows.append(row)
        return rows

    @torch.no_grad()
    def _add(self, key: Value | str, kind: Kind, divisor: float, tensor: Tensor) -> None:
        if not tensor.numel():
            return
        x = widened(tensor.detach()) / divisor  # a copy, which the user's function may change
        magnitudes = x.abs()
        peak = magnitudes.max()
        unit = peak.where(peak > 0, 1)  # so that no sum or square overflows
        variance, mean = torch.var_mean(x / unit, correction=0)
        scaled = torch.stack([mean, variance.sqrt(), magnitudes.div_(unit).mean()]).double() * unit
        zeros = 1 - x.count_nonzero().double() / x.numel()
        numbers = torch.cat([scaled, torch.stack([peak.double(), zeros])])
        self._batches[_Key(*self._keys[key], kind)].append(
            _BatchStatistics(x.numel(), numbers, self._user_statistic(x))
        )

    def _user_statistic(self, x: Tensor) -> float:
        if self._statistic is None:
            return math.nan
        result = self._statistic(x.contiguous())
        try:
            return float(result)
        except (TypeError, ValueError, RuntimeError):
            message = f"the monitor's statistic should give one number, not {result!r:.60}"
            raise input_error("bad-value", message) from None


def _merge(batches: Sequence[_BatchStatistics]) -> Tensor:
    """Return the statistics of several batches, as if they were one."""
    if len(batches) == 1:
        return batches[0].numbers
    numbers = torch.stack([batch.numbers for batch in batches])
    fractions = numbers.new_tensor([batch.size for batch in batches])
    fractions /= fractions.sum()
    means, deviations, magnitudes, peaks, zeros = numbers.T
    mean = fractions @ means
    std = (fractions @ (deviations.square() + (means - mean).square())).sqrt()
    return torch.stack([mean, std, fractions @ magnitudes, peaks.max(), fractions @ zeros])


def _finite_or_none(number: float) -> float | None:
    return number if math.isfinite(number) else None
