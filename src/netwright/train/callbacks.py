"""`netwright.Callback`: hooks into `Trainer.run`."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from netwright.findings import input_error, suggestion, warn

if TYPE_CHECKING:
    import netwright
    from netwright.diagnose.monitor import MonitorRow
    from netwright.spec.types import Phase
    from netwright.tasks.base import Measurement


class Callback:
    """The hooks that `Trainer.run` calls. Override some, or pass any object that has some.

    `step` is the number of updates made so far. A hook may use the trainer, and
    `trainer.stop()` ends the run early. With several workers, each calls its own callbacks.
    """

    def on_train_begin(self, trainer: netwright.Trainer, step: int, last_step: int) -> None:
        """Called before the first step of a run that is to go on until `last_step`."""

    def on_step_begin(self, trainer: netwright.Trainer, step: int) -> None:
        """Called before each update, and again if its batch is skipped after a fault."""

    def on_step_end(self, trainer: netwright.Trainer, step: int, loss: float) -> None:
        """Called after each update, with the loss before it."""

    def on_log(self, trainer: netwright.Trainer, step: int, loss: float, lr: float) -> None:
        """Called at the cadence of `solver.log`, with the mean loss since the last time."""

    def on_monitor(self, trainer: netwright.Trainer, rows: Sequence[MonitorRow]) -> None:
        """Called with the monitor's rows of one step."""

    def on_evaluate_batch(
        self, trainer: netwright.Trainer, phase: Phase, done: int, total: int
    ) -> None:
        """Called during an evaluation, with the number of samples done so far."""

    def on_evaluate(
        self, trainer: netwright.Trainer, step: int, phase: Phase, result: Measurement
    ) -> None:
        """Called after an evaluation of `val` or `test`. `result.scores` maps names to scores."""

    def on_save(self, trainer: netwright.Trainer, step: int) -> None:
        """Called after a checkpoint has been written to the run folder."""

    def on_train_end(self, trainer: netwright.Trainer, step: int) -> None:
        """Called after the last evaluation, unless a fault or a signal has ended the run."""


HOOKS = tuple(name for name in vars(Callback) if name.startswith("on_"))


class CallbackList:
    """The callbacks of one trainer. Each hook reaches those that have it, in their order."""

    def __init__(self, trainer: netwright.Trainer, callbacks: Iterable[object]) -> None:
        self._trainer = trainer
        self._callbacks = list(callbacks)
        self.error: Exception | None = None
        """The last exception that a hook has raised."""
        for callback in self._callbacks:
            _check(callback)

    def call(self, hook: str, *arguments: object) -> None:
        """Call the method of this name, with the trainer as its first argument."""
        for callback in self._callbacks:
            if method := getattr(callback, hook, None):
                try:
                    method(self._trainer, *arguments)
                except Exception as error:
                    self.error = error
                    raise


def _check(callback: object) -> None:
    """Refuse what is no callback, and warn of methods that look like hooks but are none."""
    if isinstance(callback, type):
        message = f"the callback {callback.__name__} is a class"
        raise input_error("bad-value", message, fix=f"pass an instance: {callback.__name__}()")
    if not any(hasattr(callback, hook) for hook in HOOKS):
        message = f"the callback {callback!r:.60} has no hook"
        raise input_error("bad-value", message, fix=f"give it one of {', '.join(HOOKS)}")
    for hook in HOOKS:
        _check_signature(callback, hook)
    for name in dir(callback):
        if name.startswith("on_") and name not in HOOKS and callable(getattr(callback, name)):
            message = f"{type(callback).__name__}.{name} is no hook, and is never called"
            warn("no-effect", message, fix=suggestion(name, HOOKS))


def _check_signature(callback: object, hook: str) -> None:
    """Refuse a hook that cannot take its arguments, which might show only at the run's end."""
    _, *names = inspect.signature(getattr(Callback, hook)).parameters
    if not inspect.ismethod(method := getattr(callback, hook, None)):
        return
    try:
        inspect.signature(method).bind(*names)
    except TypeError:
        message = f"{type(callback).__name__}.{hook} cannot take the hook's arguments"
        fix = f"define it as {hook}(self, {', '.join(names)})"
        raise input_error("bad-value", message, fix=fix) from None
