"""The learning-rate scheduler. It also knows a run's length, and when its cadences fall due.

The schedules' formulas are in `spec/schedules.py`.
"""

import functools
import math
from collections.abc import Callable

from netwright.findings import input_error
from netwright.spec.solver import Cadence, Solver


class LRScheduler:
    """A solver's schedule, counted in steps.

    `batches` returns the number of batches in an epoch. It is called only if the job counts epochs.
    """

    def __init__(self, solver: Solver, batches: Callable[[], float]) -> None:
        self._solver = solver
        self._batches = batches

    @functools.cached_property
    def steps_per_epoch(self) -> int:
        return math.ceil(self._batches() / self._solver.accumulate)

    @property
    def length(self) -> int | None:
        """The job's last step, if it states one."""
        epochs = self._solver.epochs
        return self._solver.steps if epochs is None else self._epochs(epochs)

    def steps(self, span: int | str) -> int:
        """Return the steps in a span, which is a number of steps or a text such as `2 epochs`."""
        return span if isinstance(span, int) else self._epochs(float(span.partition("epoch")[0]))

    def learning_rate(self, step: int) -> float:
        """Return the learning rate of the update after `step` updates, warm-up included."""
        solver = self._solver
        warmup = self.steps(solver.warmup)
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

    def occurrence(self, cadence: Cadence, step: int) -> int | None:
        """Return how often a cadence has fallen due before, or None if it is not due now."""
        every = self.steps(cadence.every)
        since = step - (every if cadence.after is None else cadence.after)
        return since // every if every and since >= 0 and since % every == 0 else None

    def due(self, cadence: Cadence, step: int) -> bool:
        return self.occurrence(cadence, step) is not None

    def _epochs(self, epochs: float) -> int:
        return math.ceil(round(epochs * self.steps_per_epoch, 6))
