"""`netwright.Trainer`."""

import functools
import signal
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from netwright.diagnose.monitor import Row, Statistic
from netwright.findings import InputError, input_error, suggestion
from netwright.formats.native.folder import RunFolder
from netwright.infer.evaluation import Evaluator, test_phase
from netwright.infer.runner import Runner
from netwright.model.opening import (
    PathLike,
    Shapes,
    Source,
    Weights,
    run_folder,
    unshaped_weights,
)
from netwright.net import Net, lacks_shape
from netwright.train.loop import Listener, Loop, Summary
from netwright.train.run_writer import RunWriter
from netwright.train.setup import Training, monitor_settings
from netwright.train.signals import Stopped

Monitor = int | str | Statistic | Mapping[str, Any] | None
_MONITOR_KEYS = "every", "pattern", "statistic"
_ROWS = 100_000


class Trainer:
    """Trains a job. Under torchrun, the workers share it, and all have to make the same calls.

    Args:
        job: A job file of any dialect, a native job as a dict, or a run folder to go on from.
        weights: A file to start from, or several of which later ones win.
        resume: A run folder or a checkpoint to go on from. True means the run in `out`.
        settings: Changes to the job, by the keys of `--set`: `{"solver.lr": 0.1}`.
        monitor: Takes statistics of the layers, which `monitored` gives: every so many steps,
            as `"EVERY:REGEX"`, with a function from a `torch.Tensor` to a number at every step,
            or as a mapping of `every`, `pattern` and `statistic`.
        engine: `auto`, `tuned` or `reference`.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.
        out: The folder that `run` writes. Without one, nothing is written.
    """

    def __init__(
        self,
        job: Source,
        *,
        weights: Weights = None,
        resume: PathLike | bool | None = None,
        settings: Mapping[str, Any] | None = None,
        monitor: Monitor = None,
        engine: str = "auto",
        device: str | torch.device = "auto",
        out: PathLike | None = None,
    ) -> None:
        monitoring, statistic = _monitoring(monitor)
        self._rows = _Rows()
        self._open = functools.partial(
            Training,
            job,
            weights=weights,
            resume=_run_in(out, job) if resume is True else resume or None,
            settings={**(settings or {}), **monitoring},
            engine=engine,
            device=device,
            writes=out is not None,
            statistic=statistic,
        )
        self._unshaped = functools.partial(unshaped_weights, job, weights)
        self._opened: Training | None = None
        self._journals: dict[Path, RunWriter] = {}
        self._out = out
        try:
            self._training()
        except InputError as error:  # then the first batch that is fed gives the shapes
            if not lacks_shape(error):
                raise

    @property
    def net(self) -> Net:
        """The test net, on the very weights that are being trained."""

        def runner(shapes: Shapes) -> Runner:
            learner = self._training(shapes).learner
            return Runner(learner.model, learner.engine, "test")

        return Net(runner({})) if self._opened else Net(runner, self._unshaped)

    @property
    def monitored(self) -> list[Row]:
        """The monitor's rows, as in `monitor.jsonl`: the last 100,000, oldest first."""
        return list(self._rows.rows)

    def step(self, batch: Mapping[str, ArrayLike] | None = None) -> float:
        """Make one update, from the job's data or from `batch`, and return the loss before it.

        Raises TrainingFault, and changes nothing, if the step is not finite or explodes.
        """
        shapes = {} if self._opened else {name: np.shape(x) for name, x in (batch or {}).items()}
        learner = self._training(shapes).learner
        try:
            loss = learner.step(batch)
            learner.gather()
            return loss
        finally:
            self._rows.monitored(learner.monitored)

    def run(self) -> Summary:
        """Train to the job's end. Returns `steps`, `workers`, `loss` and `accuracy`.

        Ctrl-C, SIGTERM and SIGHUP take effect once a checkpoint is saved.
        """
        training, run_writer = (
            self._training(),
            None if self._out is None else self._run_writer(self._out),
        )
        loop = Loop(training.learner, run_writer, self._rows)
        try:
            training.run(loop)
        except Stopped as stopped:
            signal.raise_signal(stopped.number)
        return loop.summary()

    def test(self) -> dict[str, float]:
        """`loss` and top-1 `accuracy` on the test data, and `top5` or the like if the net asks."""
        learner = self._training().learner
        graph = learner.model.graph(test_phase(learner.model.job))
        evaluator = Evaluator(graph, learner.engine, learner.sinks, learner.process_group)
        learner.settle()
        return evaluator.measure(writing=False).scores

    def save(self, folder: PathLike) -> None:
        """Write a run folder, from which `Trainer(folder)` goes on."""
        run_writer, learner = self._run_writer(folder), self._training().learner

        def write() -> None:
            run_writer.require_progress(learner.progress.step)
            with run_writer.opened():
                run_writer.checkpoint()
                run_writer.save_weights()

        learner.prepare_snapshot()
        learner.process_group.on_rank_zero(write)

    def _training(self, shapes: Shapes | None = None) -> Training:
        if self._opened is None:
            self._opened = self._open(shapes=shapes)
            if self._out is not None:
                self._run_writer(self._out)
        return self._opened

    def _run_writer(self, folder: PathLike) -> RunWriter:
        path = Path(folder)
        run_writer = self._journals.setdefault(path.resolve(), self._training().run_writer(path))
        self._training().learner.process_group.on_rank_zero(run_writer.require_free)
        return run_writer


class _Rows(Listener):
    def __init__(self) -> None:
        self.rows: deque[Row] = deque(maxlen=_ROWS)

    def monitored(self, rows: Sequence[Row]) -> None:
        self.rows.extend(rows)


def _monitoring(monitor: Monitor) -> tuple[dict[str, Any], Statistic | None]:
    """The settings that `monitor` stands for, and its statistic."""
    if monitor is None:
        return {}, None
    if isinstance(monitor, str):
        return monitor_settings(monitor), None
    if not isinstance(monitor, Mapping):
        monitor = {"statistic" if callable(monitor) else "every": monitor}
    given = {"every": 1, **monitor}
    for key in given.keys() - _MONITOR_KEYS:
        message = f"the monitor has no option '{key}'"
        raise input_error("unknown-field", message, fix=suggestion(str(key), _MONITOR_KEYS))
    statistic: Any = given.pop("statistic", None)
    if statistic is not None and not callable(statistic):
        raise input_error("bad-value", f"the monitor's statistic is no function: {statistic!r:.60}")
    return {f"solver.monitor.{key}": value for key, value in given.items()}, statistic


def _run_in(out: PathLike | None, job: Source) -> PathLike | None:
    if out is None and not run_folder(job):
        raise input_error("bad-value", "resume=True needs the run's folder as out=")
    return None if out is None or RunFolder(Path(out)).is_free() else out
