"""The training loop: steps, with their logs, tests and checkpoints."""

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import NotRequired, TypedDict

from netwright.diagnose import checker
from netwright.diagnose.monitor import Row
from netwright.distributed.rendezvous import require_alike
from netwright.findings import (
    Finding,
    FindingsError,
    InputError,
    Location,
    TrainingFault,
    emit,
    input_error,
    overhearing,
    warn,
)
from netwright.infer.evaluation import Evaluator, Scores, makes_own_data
from netwright.spec.types import PHASES, Phase
from netwright.train import signals
from netwright.train.callbacks import Observer
from netwright.train.guard import RejectedStep
from netwright.train.recovery import Recovery
from netwright.train.run_writer import RunWriter
from netwright.train.step import Learner

_FLAT_STEPS = 25
"""At the loss of guessing, before the net is first probed; then twice as many, and so on."""


class Summary(TypedDict):
    steps: int
    workers: int
    loss: float | None
    """Of the last step."""
    accuracy: float | None
    """Top-1, of the test after the last step."""
    map: NotRequired[float]
    """A detector's, of the same test."""


class Listener(Observer):
    """An observer that hears the monitor too."""

    def monitored(self, rows: Sequence[Row]) -> None:
        """Those of one step."""

    def reads_weights(self, step: int) -> bool:
        """Whether `stepped` will. Every worker is asked, and only the chief hears the events."""
        return False


class Loop:
    """At each step: the checkpoint, the measurements, the update, the log.

    So a checkpoint holds nothing of its step's measurements, and a resumed run repeats them.
    Every worker runs the loop, and the chief alone writes and shows it.
    """

    def __init__(self, learner: Learner, run_writer: RunWriter | None, observer: Listener) -> None:
        self._learner, self._process_group = learner, learner.process_group
        self._run_writer = run_writer if self._process_group.is_rank_zero else None
        self._observer = observer if self._process_group.is_rank_zero else Listener()
        self._reads_weights = observer.reads_weights
        self._solver, self._scheduler = learner.solver, learner.scheduler
        self._evaluators: dict[Phase, Evaluator] = {}
        self._final: Scores = {}
        self._recovery = Recovery(learner)
        self._suspects: set[tuple[str, str | None]] = set()
        self._saved_step, self._saved_time = self._step, time.monotonic()

    @property
    def _step(self) -> int:
        return self._learner.progress.step

    def summary(self) -> Summary:
        loss, accuracy = self._learner.progress.loss, self._final.get("accuracy")
        summary = Summary(
            steps=self._step, workers=self._process_group.size, loss=loss, accuracy=accuracy
        )
        if "map" in self._final:
            summary["map"] = self._final["map"]
        return summary

    def stop_for(self, steps: int | None) -> int:
        """The step to stop at: `steps`, which leaves the schedule as it is, or the job's last."""
        solver, length = self._solver, self._scheduler.length
        stop = length if steps is None else steps
        if stop is None:
            fix = "set solver.epochs or solver.steps, or give --steps"
            raise input_error("missing-field", "the job has no length", solver.at(), fix=fix)
        if length is not None and stop > length and solver.schedule.needs_length:
            message = f"the {solver.schedule.kind} schedule ends at step {length}"
            fix = f"stretch it with --set solver.steps={stop}"
            warn("schedule-ended", message, Location("--steps"), fix=fix)
        return stop

    def run(self, stop: int, loaded: Collection[str] = (), said: Sequence[Finding] = ()) -> None:
        """Raises signals.Stopped, after a checkpoint, if a signal has asked it to end.

        The `loaded` tensors came from files, and what was `said` in setting up is the run's too.
        """
        said, run_writer, process_group = list(said), self._run_writer, self._process_group
        with overhearing(said.append):
            with process_group.together():
                self._learner.open_data()
                self._scheduler.rate(stop)
                self._open_evaluators()
                if run_writer:
                    run_writer.require_free()
                    run_writer.require_progress(stop)
            self._require_same_course(stop)
            if self._solver.check and self._step < stop:
                process_group.on_rank_zero(partial(self._check, loaded))
        deferring = signals.deferred(process_group.most, self._save_on_request)
        with deferring as check, self._ending_together(), ExitStack() as stack:
            with process_group.together():
                if run_writer:
                    stack.enter_context(run_writer.running(said))
                    run_writer.keep_metrics(self._is_past)
                self._observer.started(self._step, stop)
            try:
                while self._step < stop:
                    self._measure_due(check)
                    if self._advance():
                        self._log_due()
                        self._probe_due()
                        self._save_due(stop)
                    check()
            except (signals.Stopped, InputError, TrainingFault) as error:
                if self._ends_all(error):
                    self._learner.prepare_snapshot()  # a withheld step's is written too
                    if not _blames_weights(error) and self._step != self._saved_step:
                        self._save(interim=True)
                raise
            self._finish(check)

    def _require_same_course(self, stop: int) -> None:
        """Each machine has its own copy of the data."""
        sizes = {phase: evaluator.sizes for phase, evaluator in self._evaluators.items()}
        sizes["train"] = self._learner.sizes
        own = {f"number of {phase} records": sizes.get(phase) for phase in PHASES}
        require_alike(self._process_group, {**own, "last step": stop})

    def _ends_all(self, error: signals.Stopped | FindingsError) -> bool:
        return isinstance(error, signals.Stopped) or self._process_group.all_have(error)

    @contextmanager
    def _ending_together(self) -> Iterator[None]:
        """A launcher would stop the chief in its last writes, if another worker ended first."""
        try:
            yield
        except (signals.Stopped, FindingsError) as error:
            if self._ends_all(error):
                self._process_group.most(0)
            raise

    def _with_snapshot(self, work: Callable[[], None]) -> None:
        self._learner.prepare_snapshot()
        self._process_group.on_rank_zero(work)

    def _check(self, loaded: Collection[str]) -> None:
        learner, position = self._learner, self._learner.progress.position
        loaded = learner.model.parameters if learner.progress.updates else loaded
        found = checker.quick_check(
            learner.model, learner.engine, learner.provider, loaded=loaded, position=position
        )
        for remark in (each for each in found if each.severity != "error"):
            self._suspects.add((remark.code, remark.layer))
            emit(remark)
        if errors := [each for each in found if each.severity == "error"]:
            way_on = "to train all the same, add --set solver.check=false"
            fix = "; ".join(filter(None, [errors[-1].fix, way_on]))
            raise TrainingFault(*errors[:-1], replace(errors[-1], fix=fix))

    def _advance(self) -> bool:
        """Make the next update, or else go back to an earlier step."""
        step = self._step
        self._recovery.prepare()
        while self._step == step:
            try:
                loss = self._learner.step()
            except RejectedStep as error:
                self._recover(error)
                continue
            if self._reads_weights(self._step):
                self._learner.settle()
            self._observer.stepped(self._step, loss)
            self._log_monitored()
        return self._step > step

    def _recover(self, error: RejectedStep) -> None:
        step = self._step
        try:
            self._recovery.recover(error)
        except RejectedStep:
            self._log_monitored()
            raise
        if self._step < step:
            self._with_snapshot(self._write_rollback)
            self._saved_step = self._step

    def _write_rollback(self) -> None:
        if self._run_writer:
            self._run_writer.roll_back()
            self._run_writer.keep_metrics(self._is_past)

    def _log_monitored(self) -> None:
        if rows := self._learner.monitored:
            if self._run_writer:
                self._run_writer.log_monitored(rows)
            self._observer.monitored(rows)

    def _probe_due(self) -> None:
        turn, rest = divmod(flat := self._learner.progress.guard.memory.flat_steps, _FLAT_STEPS)
        if not rest and turn.bit_count() == 1 and self._solver.check:
            self._learner.gather()
            self._process_group.on_rank_zero(partial(self._probe, flat))

    def _probe(self, flat: int) -> None:
        learner, progress = self._learner, self._learner.progress
        model, engine, provider = learner.model, learner.engine, learner.provider
        for found in checker.probe_live(model, engine, provider, position=progress.position):
            if (found.code, found.layer) not in self._suspects:
                self._suspects.add((found.code, found.layer))
                sign = f"at step {self._step} the loss has been that of guessing for {flat} steps"
                emit(replace(found, message=f"{sign}: {found.message}"))

    def _open_evaluators(self) -> None:
        model, learner = self._learner.model, self._learner
        for phase in ("val", "test"):
            cadence = self._solver.test if phase == "test" else self._solver.validation
            # A net may make its own inputs, as Caffe's DummyData does.
            if not model.job.data.of(phase) and not (cadence.every and makes_own_data(model.job)):
                if cadence.every:
                    message = f"the job has no {phase} data, so nothing is measured at this cadence"
                    warn("missing-data", message, cadence.at())
                continue
            try:
                evaluator = Evaluator(
                    model.graph(phase), learner.engine, learner.sinks, self._process_group
                )
                evaluator.open()
                self._evaluators[phase] = evaluator
            except InputError as error:
                cause = error.findings[0]
                if cadence.every and cause.code != "no-loss":
                    raise
                message = f"{cause.message}, so the run has no {phase} score"
                warn(cause.code, message, Location(cause.file, cause.line), layer=cause.layer)

    def _is_past(self, step: int, phase: str) -> bool:
        was_logged = phase == "train" and self._scheduler.due(self._solver.log, step)
        return step < self._step or (step == self._step and was_logged)

    def _measure_due(self, check: Callable[[], None]) -> None:
        for phase, evaluator in self._evaluators.items():
            if (turn := self._scheduler.turn(evaluator.cadence, self._step)) is not None:
                self._measure(phase, check, turn, writing=True)

    def _measure(
        self, phase: Phase, check: Callable[[], None], turn: int, *, writing: bool
    ) -> Scores:
        self._learner.settle()
        observer = _Interruptible(self._observer, check)
        result = self._evaluators[phase].measure(observer.measuring, turn, writing=writing)
        scores = result.scores
        if self._run_writer:
            self._run_writer.log(phase, scores)
            if self._solver.keep_best and phase == next(iter(self._evaluators)):
                self._run_writer.keep_if_best(scores)
        self._observer.measured(self._step, phase, result)
        return scores

    def _log_due(self) -> None:
        if self._scheduler.due(self._solver.log, self._step):
            self._log()
            self._learner.mark_logged()

    def _log(self) -> None:
        progress, rate = self._learner.progress, self._learner.rate(self._step - 1)
        loss = progress.unlogged_loss / progress.unlogged_steps
        if self._run_writer:
            self._run_writer.log("train", {"loss": loss, "lr": rate})
        self._observer.logged(self._step, loss, rate)

    def _save_due(self, stop: int) -> None:
        cadence = self._solver.checkpoint
        if self._step == stop or self._scheduler.due(cadence, self._step):
            self._save(interim=False)
        elif cadence.minutes and self._learner.is_settled:
            is_late = time.monotonic() - self._saved_time > 60 * cadence.minutes
            if self._process_group.most(is_late):
                self._save(interim=True)

    def _save_on_request(self) -> None:
        if self._step != self._saved_step:
            self._save(interim=True)

    def _save(self, *, interim: bool) -> None:
        def write() -> None:
            if self._run_writer:
                self._run_writer.checkpoint(interim=interim)
                self._observer.saved(self._step)

        self._with_snapshot(write)
        self._saved_step, self._saved_time = self._step, time.monotonic()

    def _finish(self, check: Callable[[], None]) -> None:
        if self._learner.progress.unlogged_steps:
            self._log()
        if self._run_writer:
            self._run_writer.save_weights()
        for phase, evaluator in self._evaluators.items():
            turn = self._scheduler.turn(evaluator.cadence, self._step) or 0
            self._final = self._measure(phase, check, turn, writing=False)


class _Interruptible(Observer):
    """Lets a signal end a measurement between two batches."""

    def __init__(self, observer: Observer, check: Callable[[], None]) -> None:
        self._observer, self._check = observer, check

    def measuring(self, phase: Phase, done: int, records: int) -> None:
        self._observer.measuring(phase, done, records)
        self._check()


def _blames_weights(error: BaseException) -> bool:
    """Weights that have diverged are no state to resume from."""
    if isinstance(error, RejectedStep):
        return error.cause not in ("data", "fast path")
    return isinstance(error, TrainingFault) and error.findings[0].code == "non-finite"
