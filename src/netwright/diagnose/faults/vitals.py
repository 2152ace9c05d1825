"""Telling an exploding step from a noisy one, by two numbers a step.

A high loss alone proves nothing: a small batch or a new input size gives one too. So it counts
only beside weights that have grown, and those are measured now and then, and when in doubt.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from netwright.distributed.process_group import ProcessGroup
from netwright.engine.engine import Engine
from netwright.engine.gradients import squared_norms
from netwright.spec.graph import Graph, Node
from netwright.spec.layers.scoring import CrossEntropy, LogLoss

STIRRED, GROWN, BURST = 1.25, 2.0, 10.0
"""Factors on the norm of a layer's weights, since the run was last calm."""

_OPENING_STEPS, _STEPS_TO_MEASURE = 10, 50
_UNEASY, _HIGH, _ABSURD = 3.0, 1e2, 1e4
"""Factors on the opening loss. The last two also apply to the largest gradient so far."""
_HINT = 1.05
"""Beside a high loss, this much growth marks a layer as the first, before the rest follow."""
_LEAST_SIZE = 0.1
"""Weights that start at 0, or nearly, have not burst by reaching an ordinary size."""

Symptom = Literal["diverged", "jumped"]
"""What has `jumped` is a fault only if a replay finds a cause."""


class Growth(NamedTuple):
    layer: str
    factor: float
    since: int
    step: int


@dataclass(frozen=True)
class Memory:
    """What the guard keeps from step to step."""

    steps: int = 0
    first_loss: float = 0.0
    opening_loss: float = 0.0
    """The largest of the first steps."""
    largest_gradient: float = 0.0
    high_steps: int = 0
    """The last steps in a row whose loss was high."""
    recent_loss: float = 0.0
    """A running mean."""
    flat_steps: int = 0
    """The last steps in a row at which that was the loss of guessing."""
    sizes: dict[str, float] = field(default_factory=dict)
    """The norm of each layer's weights at the calm step `sized_at`."""
    sized_at: int = 0
    grew_first: Growth | None = None

    @property
    def level(self) -> float:
        """A net that starts well trained may still meet a hard sample."""
        return max(self.opening_loss, 1.0)


class Vitals:
    def __init__(
        self,
        engine: Engine,
        graph: Graph,
        process_group: ProcessGroup,
        before_measuring: Callable[[], None],
    ) -> None:
        self._process_group, self._before_measuring = process_group, before_measuring
        self._engine, solver = engine, graph.job.solver
        self._owners = {n: own.layer.name for n, own in graph.parameters.items() if own.trainable}
        self._clips = solver.clip_norm is not None or solver.clip_values is not None
        self._is_plain = solver.optimizer in ("sgd", "nag") and not self._clips
        losses = [(graph.producers[value], weight) for value, weight in graph.losses.items()]
        self.ceiling = sum(weight * _ceiling(node) for node, weight in losses)
        """The most that the reported loss can be; without a limit NaN, which nothing reaches."""
        self._chance = sum(weight * _chance(node) for node, weight in losses)

    def read(
        self, memory: Memory, step: int, loss: float, gradient: float, rate: float
    ) -> tuple[Memory, Symptom | None]:
        """Judge a finite step by its loss and the norm of its gradient."""
        size, is_capped = abs(loss), loss > self.ceiling / 2 > 0
        if not memory.steps:
            memory = Memory(0, loss, size, gradient, 0, loss, sizes=self.sizes(), sized_at=step)
        is_high = is_capped or size > _HIGH * memory.level
        opening, sizes, sized_at = memory.opening_loss, memory.sizes, memory.sized_at
        symptom: Symptom | None = None
        growth, factor = None, 1.0
        if is_high or size > _UNEASY * memory.level or gradient > _HIGH * memory.largest_gradient:
            growth = self.growth(memory, step)
            factor = growth.factor if growth else 1.0
            swamps = rate * gradient > math.hypot(*sizes.values())
            if is_high and self._has_diverged(memory, loss, factor, swamps):
                symptom = "diverged"
            elif self._has_jumped(memory, size, gradient, swamps):
                symptom = "jumped"
        elif step - sized_at >= _STEPS_TO_MEASURE:
            sizes, sized_at = self.sizes(), step
        recent = memory.recent_loss + (min(loss, _HIGH * memory.level) - memory.recent_loss) / 8
        is_flat = 0.97 * self._chance < recent < 1.25 * self._chance
        return Memory(
            memory.steps + 1,
            memory.first_loss,
            max(opening, size) if memory.steps < _OPENING_STEPS and factor < STIRRED else opening,
            max(memory.largest_gradient, gradient),
            memory.high_steps + 1 if is_high else 0,
            recent,
            memory.flat_steps + 1 if is_flat else 0,
            sizes,
            sized_at,
            (memory.grew_first or growth) if factor >= (_HINT if is_high else GROWN) else None,
        ), symptom

    def sizes(self) -> dict[str, float]:
        self._before_measuring()
        tensors = [self._engine.tensors[name] for name in self._owners]
        with self._engine.running():
            _, squares = squared_norms(self._engine, tensors)
        sums: dict[str, float] = defaultdict(float)
        for layer, square in zip(self._owners.values(), squares, strict=True):
            sums[layer] += square
        return self._process_group.broadcast_object(
            {layer: math.sqrt(total) for layer, total in sums.items()}
        )

    def growth(self, memory: Memory, step: int) -> Growth | None:
        """Of the layer that has grown most."""
        factors = {
            layer: size / max(memory.sizes[layer], _LEAST_SIZE) if size < math.inf else math.inf
            for layer, size in self.sizes().items()
            if memory.sizes.get(layer, math.nan) < math.inf
        }
        layer = max(factors, key=factors.__getitem__, default=None)
        return None if layer is None else Growth(layer, factors[layer], memory.sized_at, step)

    def _has_diverged(self, memory: Memory, loss: float, growth: float, swamps: bool) -> bool:
        """For a high loss. A run can recover from a short, mild bout.

        `swamps` says that the rate times the gradient is larger than the weights.
        """
        steps = memory.high_steps + 1
        if steps >= 10 and loss > 0.99 * self.ceiling:
            return True
        if steps >= 25 and min(loss, memory.recent_loss) > 0.8 * self.ceiling:
            return True  # a net that saturates still guesses some labels right
        if abs(loss) > _ABSURD * memory.level or (swamps and self._is_plain):
            return growth >= STIRRED
        return growth >= (GROWN if steps >= 5 else BURST)

    def _has_jumped(self, memory: Memory, size: float, gradient: float, swamps: bool) -> bool:
        if size > _HIGH * memory.level and not memory.high_steps:
            return True
        return swamps and not self._clips and gradient > _ABSURD * memory.largest_gradient > 0


def _is_mean_log_loss(node: Node) -> bool:
    layer = node.layer
    if not isinstance(layer, CrossEntropy | LogLoss):
        return False
    has_one_label = math.prod(node.inputs[1].shape) == node.inputs[0].shape[0]
    return layer.divisor in ("counted", "all") or (has_one_label and layer.divisor != "none")


def _ceiling(node: Node) -> float:
    stated = node.layer.ceiling if isinstance(node.layer, CrossEntropy) else None
    return stated if stated and _is_mean_log_loss(node) else math.nan


def _chance(node: Node) -> float:
    """The loss of a net that gives every class the same score."""
    if isinstance(node.layer, CrossEntropy | LogLoss) and _is_mean_log_loss(node):
        return math.log(node.layer.class_count(node.inputs[0].shape))
    return math.nan
