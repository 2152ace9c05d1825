"""A solver's course in steps: its length, its rates, and when things fall due."""

import functools
import math
from collections.abc import Callable

from netwright.findings import input_error
from netwright.spec.solver import Cadence, Solver


class LRScheduler:
    """`batches` gives those of one epoch. It is called only if the job counts in epochs."""

    def __init__(self, solver: Solver, batches: Callable[[], float]) -> None:
        self._solver, self._batches = solver, batches

    @functools.cached_property
    def steps_per_epoch(self) -> int:
        return math.ceil(self._batches() / self._solver.accumulate)

    @property
    def length(self) -> int | None:
        epochs = self._solver.epochs
        return self._solver.steps if epochs is None else self._epochs(epochs)

    def steps(self, span: int | str) -> int:
        return span if isinstance(span, int) else self._epochs(float(span.partition("epoch")[0]))

    def rate(self, step: int) -> float:
        solver, warmup = self._solver, self.steps(self._solver.warmup)
        if step + solver.counts_updates < warmup:
            return solver.lr * math.pow((step + 1) / warmup, solver.warmup_power)
        length = self.length if solver.schedule.needs_length else 0
        if length is None:
            message = f"the {solver.schedule.kind} schedule needs to know the job's length"
            fix = "set solver.epochs or solver.steps"
            raise input_error("missing-field", message, solver.at("schedule"), fix=fix)
        if solver.counts_updates:
            return solver.schedule.rate(solver.lr, step + 1, length)
        return solver.schedule.rate(solver.lr, step - warmup, length - warmup)

    def turn(self, cadence: Cadence, step: int) -> int | None:
        """How often it has fallen due before, or None if it is not due at this step."""
        every = self.steps(cadence.every)
        since = step - (every if cadence.after is None else cadence.after)
        return since // every if every and since >= 0 and since % every == 0 else None

    def due(self, cadence: Cadence, step: int) -> bool:
        return self.turn(cadence, step) is not None

    def _epochs(self, epochs: float) -> int:
        return math.ceil(round(epochs * self.steps_per_epoch, 6))
