"""The guard: it lets a step through only once that is known to be sound."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from netwright.diagnose.faults.causes import Case, Cause, Holders, Locate, Verdict
from netwright.diagnose.faults.nan_replay import Batches
from netwright.diagnose.faults.vitals import Memory, Vitals
from netwright.distributed.process_group import ProcessGroup
from netwright.engine.call import Pass
from netwright.engine.engine import Engine
from netwright.engine.gradients import Outcome, read_out
from netwright.engine.precision import FIRST_SCALE, LossScale, Mixed
from netwright.findings import Finding, TrainingFault
from netwright.spec.graph import Graph, Value

T = TypeVar("T")


@dataclass(frozen=True)
class GuardState:
    """The guard's part of a run's progress."""

    memory: Memory = Memory()  # noqa: RUF009 (it is frozen)
    loss_scale: LossScale | None = None
    pinned: tuple[str, ...] = ()
    """The layers that overflowed in half, and have been in fp32 since."""


class Step(NamedTuple):
    """A step that can be run any number of times, since running it changes nothing."""

    context: Pass
    rate: float
    compute: Callable[[Pass, float], Outcome]
    """Takes the pass and the loss scale."""
    batches: Callable[[], Iterable[dict[Value, Tensor]]]
    locate: Locate
    holders: Holders


class Passed(NamedTuple):
    outcome: Outcome
    loss: float
    state: GuardState
    remarks: list[Finding]


class RejectedStep(TrainingFault):
    """A step that the guard did not let through, with what it takes to repeat or pass over it."""

    cause: Cause
    batches: Batches = ()

    def __reduce__(self) -> tuple[Any, ...]:
        """The batches stay with the worker that explained the step."""
        return type(self), tuple(self.findings), {"cause": self.cause}


class Guard:
    """All workers come to the same verdict. The chief looks for the cause, on the whole batch.

    `restore` makes the engine's weights those from before the step, and whole.
    """

    def __init__(
        self, engine: Engine, graph: Graph, process_group: ProcessGroup, restore: Callable[[], None]
    ) -> None:
        self._engine, self._graph, self._solver = engine, graph, graph.job.solver
        self._process_group, self._restore = process_group, restore
        self._vitals = Vitals(engine, graph, process_group, restore)
        self._first_scale = None
        if self._solver.precision == "fp16":  # bf16 has the range of fp32
            self._first_scale = LossScale(self._solver.loss_scale or FIRST_SCALE)

    def run(self, step: Step, state: GuardState) -> Passed:
        """Raises WithheldStep. A step that overflows in half is run again: with a lower loss
        scale, or else with the layers at fault in fp32."""
        scale = usual = self._first_scale and (state.loss_scale or self._first_scale)
        pinned, remarks = state.pinned, []
        while True:
            mixed = Mixed.of(self._solver, self._engine.device, pinned)
            context = replace(step.context, statistics={}, mixed=mixed) if mixed else step.context
            outcome = step.compute(context, scale.factor if scale else 1.0)
            if self._engine.device.type == "meta":  # it has shapes, but no numbers
                return Passed(outcome, math.nan, state, [])
            loss, gradient = read_out(self._engine, outcome)
            if math.isfinite(loss + gradient):
                break
            self._restore()
            if scale and math.isfinite(loss) and (lower := scale.lowered()):
                scale = lower
                continue
            pins = self._examine(step, state.memory, mixed, partial(self._remedy, step, outcome))
            scale, pinned = usual, (*pinned, *(name for name, _ in pins))
            remarks += [found for _, found in pins]
        memory = self._judge(step, state.memory, loss, gradient)
        state = GuardState(memory, scale and scale.after_step(), pinned)
        return Passed(outcome, loss, state, remarks)

    def _judge(self, step: Step, memory: Memory, loss: float, gradient: float) -> Memory:
        after, symptom = self._vitals.read(memory, step.context.step, loss, gradient, step.rate)

        def explain(case: Case) -> None:
            if verdict := case.exploding(loss, gradient, diverged=symptom == "diverged"):
                raise _withheld(case, verdict)

        if symptom:
            self._examine(step, memory, None, explain)
        return after

    def _remedy(self, step: Step, outcome: Outcome, case: Case) -> list[tuple[str, Finding]]:
        if not (pins := self._pins(step, case) if case.context.mixed else []):
            raise _withheld(case, case.non_finite(outcome))
        return pins

    def _pins(self, step: Step, case: Case) -> list[tuple[str, Finding]]:
        """None, unless the step is sound in fp32: a net that diverges overflows half first."""
        loss, gradient = case.in_fp32()
        if not math.isfinite(loss + gradient):
            return []
        self._judge(step, case.memory, loss, gradient)
        return case.pins()

    def _examine(
        self, step: Step, memory: Memory, mixed: Mixed | None, work: Callable[[Case], T]
    ) -> T:
        self._restore()
        return self._process_group.on_rank_zero(lambda: work(self._case(step, memory, mixed)))

    def _case(self, step: Step, memory: Memory, mixed: Mixed | None) -> Case:
        context = replace(step.context, first_sample=0, statistics={}, mixed=mixed)
        engine, graph, batches = self._engine, self._graph, list(step.batches())
        names = step.locate, step.holders
        return Case(engine, graph, batches, context, step.rate, self._vitals, memory, *names)


def _withheld(case: Case, verdict: Verdict) -> RejectedStep:
    error = RejectedStep(verdict.finding)
    error.cause, error.batches = verdict.cause, case.batches
    return error
