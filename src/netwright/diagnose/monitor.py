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
"""The user's own: one number for a tensor."""
Joining = Callable[[Value, Tensor], Tensor]
"""From a worker's part of a tensor to the whole."""


class Row(TypedDict):
    """One tensor at one step. A number that is not finite is None."""

    step: int
    """The updates made before."""
    layer: str
    name: str
    kind: Kind
    mean: float | None
    std: float | None
    mean_abs: float | None
    max_abs: float | None
    zeros: float | None
    """Their share."""
    ratio: NotRequired[float | None]
    """Of an update's norm to that of the weight before it."""
    value: NotRequired[float | None]
    """The user's statistic; with several batches to a step, its mean."""


class _Key(NamedTuple):
    layer: str
    name: str
    kind: Kind


class _Part(NamedTuple):
    """Of one batch."""

    size: int
    numbers: Tensor
    """The mean, the deviation, the mean and the largest magnitude, and the share of zeros."""
    value: float


class Monitor:
    def __init__(self, graph: Graph, statistic: Statistic | None = None) -> None:
        settings = graph.job.solver.monitor
        self._every, self._statistic = settings.every, statistic
        self._matches = re.compile(settings.pattern).search
        if self._every and not self._keys(graph.nodes):
            message = f"the monitor's pattern '{settings.pattern}' matches no layer or tensor"
            fix = suggestion(settings.pattern, (node.layer.name for node in graph.nodes))
            warn("no-effect", message, graph.job.solver.at("monitor"), fix=fix)

    def look(self, step: int, nodes: Sequence[Node]) -> "Look | None":
        """For a step that is due, and runs these nodes."""
        is_due = self._every and step % self._every == 0
        return Look(step, self._keys(nodes), self._statistic) if is_due else None

    def _keys(self, nodes: Sequence[Node]) -> dict[Value | str, tuple[str, str]]:
        """The outputs and stored tensors that match, each with its layer's name and its own."""
        keys: dict[Value | str, tuple[str, str]] = {}
        for node in nodes:
            layer = node.layer.name
            own: list[Value | str] = [*node.outputs, *node.params.values()]
            for key in own:
                name = key if isinstance(key, str) else key.name
                if self._matches(layer) or self._matches(name):
                    keys.setdefault(key, (layer, name))
        return keys


class Look:
    """The statistics of one step. They stay on the device until `rows` reads them all at once."""

    def __init__(
        self, step: int, keys: Mapping[Value | str, tuple[str, str]], statistic: Statistic | None
    ) -> None:
        self._step, self._keys, self._statistic = step, keys, statistic
        self.values = [key for key in keys if isinstance(key, Value)]
        self._parts: dict[_Key, list[_Part]] = defaultdict(list)
        self._before: dict[str, Tensor] = {}

    def restart(self) -> None:
        self._parts.clear()

    def add_batch(
        self,
        values: Mapping[Value, Tensor],
        divisor: float,
        whole: Joining = lambda value, x: x,
        whole_gradient: Joining = lambda value, x: x,
    ) -> None:
        """Between the two passes. `divisor` takes gradients to those of the step's own loss."""

        def add_gradient(value: Value, dx: Tensor | None) -> None:
            if dx is not None:
                self._add(value, "output_gradient", divisor, whole_gradient(value, dx))

        for value in self.values:
            self._add(value, "output", 1.0, whole(value, values[value].detach()))
            if values[value].requires_grad:
                values[value].register_hook(partial(add_gradient, value))

    def add_weights(self, weights: Mapping[str, Tensor], gradients: Mapping[str, Tensor]) -> None:
        for name in (key for key in self._keys if isinstance(key, str)):
            self._add(name, "weight", 1.0, weights[name])
            if name in gradients:
                self._add(name, "gradient", 1.0, gradients[name])
                self._before[name] = weights[name].detach().clone()

    def add_updates(self, weights: Mapping[str, Tensor]) -> None:
        for name, before in self._before.items():
            self._add(name, "update", 1.0, weights[name].detach() - before)

    def rows(self) -> list[Row]:
        keys = (_Key(*names, kind) for names in self._keys.values() for kind in KINDS)
        parts = {key: self._parts[key] for key in keys if key in self._parts}
        joined = [_joined(own) for own in parts.values()]
        rows, sizes = [], {}
        for key, numbers in zip(parts, torch.stack(joined).tolist() if joined else (), strict=True):
            mean, std, mean_abs, max_abs, zeros = map(_finite, numbers)
            row = Row(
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
            sizes[key.name, key.kind] = size = math.hypot(*numbers[:2])
            if key.kind == "update":
                weight = sizes[key.name, "weight"]
                row["ratio"] = _finite(size / weight) if weight else None
            if self._statistic:
                row["value"] = _finite(sum(part.value for part in parts[key]) / len(parts[key]))
            rows.append(row)
        return rows

    @torch.no_grad()
    def _add(self, key: Value | str, kind: Kind, divisor: float, tensor: Tensor) -> None:
        if not tensor.numel():
            return
        x = widened(tensor.detach()) / divisor  # a copy, which the user's function may change
        sizes = x.abs()
        most = sizes.max()
        unit = most.where(most > 0, 1)  # so that no sum or square overflows
        variance, mean = torch.var_mean(x / unit, correction=0)
        scaled = torch.stack([mean, variance.sqrt(), sizes.div_(unit).mean()]).double() * unit
        zeros = 1 - x.count_nonzero().double() / x.numel()
        numbers = torch.cat([scaled, torch.stack([most.double(), zeros])])
        self._parts[_Key(*self._keys[key], kind)].append(_Part(x.numel(), numbers, self._own(x)))

    def _own(self, x: Tensor) -> float:
        if self._statistic is None:
            return math.nan
        result = self._statistic(x.contiguous())
        try:
            return float(result)
        except (TypeError, ValueError, RuntimeError):
            message = f"the monitor's statistic should give one number, not {result!r:.60}"
            raise input_error("bad-value", message) from None


def _joined(parts: Sequence[_Part]) -> Tensor:
    """The numbers of several batches, as if they were one."""
    if len(parts) == 1:
        return parts[0].numbers
    numbers = torch.stack([part.numbers for part in parts])
    shares = numbers.new_tensor([part.size for part in parts])
    shares /= shares.sum()
    means, deviations, sizes, peaks, zeros = numbers.T
    mean = shares @ means
    std = (shares @ (deviations.square() + (means - mean).square())).sqrt()
    return torch.stack([mean, std, shares @ sizes, peaks.max(), shares @ zeros])


def _finite(number: float) -> float | None:
    return number if math.isfinite(number) else None
