"""What a run does about a step that the guard withholds, by `solver.on_fault`."""

from dataclasses import replace

from netwright.findings import emit, finding
from netwright.train.guard import RejectedStep
from netwright.train.step import Learner

SKIPS_IN_A_ROW, ROLLBACKS = 10, 10
RATE_FACTOR, STEPS_BETWEEN_STATES = 0.25, 100


class Recovery:
    """Each remedy is bounded, so a run that none can help ends with the fault itself."""

    def __init__(self, learner: Learner) -> None:
        self._learner, self._policy = learner, learner.solver.on_fault
        self._skips, self._skipped_at = 0, -1

    def prepare(self) -> None:
        """Before a step. Of two kept states the older counts as good: the run has outlived it."""
        if self._policy == "rollback":
            learner, progress = self._learner, self._learner.progress
            kept, memory = learner.kept, progress.guard.memory
            is_calm = not memory.high_steps and not memory.grew_first
            is_due = not kept or progress.step >= kept[-1].progress.step + STEPS_BETWEEN_STATES
            if is_due and (is_calm or not kept):
                learner.kept = [*kept[-1:], learner.snapshot()]

    def recover(self, error: RejectedStep) -> None:
        """Move the learner past the batch or back in time, or raise the error."""
        learner = self._learner
        if self._policy == "stop":
            raise error
        # No rate helps against a bad record, or a fault that needed no update.
        if (
            self._policy == "rollback"
            and error.cause != "data"
            and learner.kept[0].progress.step < learner.progress.step
        ):
            self._roll_back(error)
        else:
            self._skip(error)

    def _skip(self, error: RejectedStep) -> None:
        learner, progress = self._learner, self._learner.progress
        self._skips = self._skips + 1 if progress.step == self._skipped_at else 1
        self._skipped_at = progress.step
        if self._skips > SKIPS_IN_A_ROW:
            raise self._given_up(error, f"skipping {SKIPS_IN_A_ROW} batches in a row")
        position, skipped = progress.position + learner.images_per_step, progress.skipped + 1
        learner.progress = replace(progress, position=position, skipped=skipped)
        cause = error.findings[0]
        message = f"{cause.message}. The batch is skipped ({skipped} so far)"
        emit(replace(cause, severity="warning", message=message))

    def _roll_back(self, error: RejectedStep) -> None:
        learner, progress = self._learner, self._learner.progress
        if progress.rollbacks >= ROLLBACKS:
            raise self._given_up(error, f"rolling back {ROLLBACKS} times")
        good, factor = learner.kept[0], progress.rate_factor * RATE_FACTOR
        learner.go_back(good)
        learner.kept = [good]
        learner.progress = replace(
            good.progress, rate_factor=factor, rollbacks=progress.rollbacks + 1
        )
        cause, solver = error.findings[0], learner.solver
        emit(replace(cause, severity="warning"))
        message = (
            f"rollback from step {progress.step} to step {good.progress.step}: the run goes on "
            f"at {factor:.3g} times its rate, as if solver.lr were {solver.lr * factor:.3g}"
        )
        emit(finding("rolled-back", message, solver.at("lr"), severity="warning"))

    def _given_up(self, error: RejectedStep, remedy: str) -> RejectedStep:
        at = self._learner.solver.at("on_fault")
        error.findings.append(finding("not-recovered", f"{remedy} has not helped", at))
        return error
