"""The commands `darknet detector train` and `darknet classifier train`."""

import math
import time
from pathlib import Path
from typing import Any

from netwright.cli.commands.train import RUNS, TrainResult, run_trainer
from netwright.cli.launching import trainer_or_workers
from netwright.cli.options import CommonOptions
from netwright.cli.originals.darknet import (
    line,
    print_accuracy,
    print_precision,
    require_family,
    top_k,
    with_flags,
)
from netwright.cli.originals.darknet_flags import ClassifierFlags, DetectorFlags
from netwright.cli.output import Output
from netwright.cli.progress import Display
from netwright.data.datasets.sources import open_dataset
from netwright.findings import Location, note
from netwright.formats.darknet import data_file, weights
from netwright.formats.darknet.backup import Backup
from netwright.formats.darknet.data_file import DataFile
from netwright.formats.native.folder import next_run
from netwright.io.files import writing
from netwright.model.opening import open_job
from netwright.spec.job import Job
from netwright.spec.types import Phase
from netwright.tasks.base import Measurement
from netwright.train.callbacks import Callback
from netwright.train.step import TrainStep
from netwright.train.trainer import Trainer

_LEAST_STEPS_BETWEEN_TESTS = 100


def train(
    output: Output,
    data: Path,
    cfg: Path,
    start: Path | None,
    steps: int | None,
    flags: DetectorFlags | ClassifierFlags,
    common: CommonOptions,
) -> TrainResult:
    """Train, and leave weights in the backup folder under Darknet's names."""
    output.result = TrainResult()
    common = with_flags(common, data, flags)
    stated = data_file.read(data, common.path_map)
    job = open_job(cfg, "train", common.settings, common.shapes)
    if (devices := len(job.cluster.gpus) if flags.gpus else 1) > 1:
        job = job.on_devices(devices)
        message = (
            f"a step takes a batch on each of {devices} devices. Darknet would also count it as "
            f"{devices} iterations, at {devices} times the learning rate; here both are as the "
            "cfg states"
        )
        note("workers-changed", message, Location("-gpus"))
    epochs = flags.epochs if isinstance(flags, DetectorFlags) else 2
    settings: dict[str, Any] = {"solver.test": _test_cadence(job, epochs) if flags.measure else 0}
    settings |= {"fine_tune": True} if flags.clear else {}
    if flags.measure and not job.data_sources("test")[0].source:
        note("as-original", "it has no valid list, so the train list is measured", Location(data))
        settings["data.test.source"] = stated.train
    settings |= common.settings
    if devices > 1:
        batch = job.data_sources("train")[0].batch
        settings |= {"data.train.batch": batch, "cluster.device_batches": devices}
    log = DarknetLog(output, is_detector=isinstance(flags, DetectorFlags))
    callbacks = [log, BackupWriter(stated, cfg, flags)]
    out = next_run(RUNS, job.name)
    trainer = trainer_or_workers(output, cfg, out, common, settings, callbacks, weights=start)
    require_family(trainer.train_step.model.graph("test"), flags)
    return run_trainer(output, trainer, steps)


def _test_cadence(job: Job, epochs: int) -> dict[str, Any]:
    """Return the cadence of `-map` and `-topk`. The first test waits for the end of the burn-in."""
    source = job.data_sources("train")[0]
    images = len(open_dataset(source.with_changes(labelled=False), job.classes, job.path_map))
    steps = epochs * images // (source.batch * job.solver.accumulate)
    every = max(steps, _LEAST_STEPS_BETWEEN_TESTS)
    warmup = job.solver.warmup if isinstance(job.solver.warmup, int) else 0
    return {"every": every, "after": max(every, warmup)}


class DarknetLog(Display):
    """Shows a run in Darknet's lines. They bypass the console, and with it its muting."""

    def __init__(self, output: Output, *, is_detector: bool) -> None:
        super().__init__(output)
        self._is_detector = is_detector
        self._average_loss: float | None = None
        self._run_began = time.monotonic()

    def on_train_begin(self, trainer: Trainer, step: int, last_step: int) -> None:
        super().on_train_begin(trainer, step, last_step)
        self._run_began = time.monotonic()

    def on_step_end(self, trainer: Trainer, step: int, loss: float) -> None:
        if self._output.is_muted:
            return
        train_step = trainer.train_step
        now = time.monotonic()
        average = loss if self._average_loss is None else 0.9 * self._average_loss + 0.1 * loss
        self._average_loss = average
        seen = step * train_step.samples_per_step
        hours_per_step = (now - self._run_began) / (step - self._first_step) / 3600
        if self._is_detector:
            start = f" {step}: {loss:f}, {average:f} avg loss"
        else:
            epoch = seen / train_step.provider.sample_count()
            start = f"{step}, {epoch:.3f}: {loss:f}, {average:f} avg"
        line(
            f"{start}, {train_step.learning_rate(step - 1):f} rate, "
            f"{now - self._step_began:f} seconds, {seen} images, "
            f"{(self._last_step - step) * hours_per_step:f} hours left"
        )
        super().on_step_end(trainer, step, loss)

    def on_log(self, trainer: Trainer, step: int, loss: float, lr: float) -> None:
        """Print nothing, since each step has had its line."""

    def on_evaluate(self, trainer: Trainer, step: int, phase: Phase, result: Measurement) -> None:
        if self._output.is_muted:
            return
        job = trainer.train_step.model.job
        if precision := result.precision:
            print_precision(precision, job)
            iou = job.solver.map.overlap
            line(f"\n mean_average_precision (mAP@{iou:.2f}) = {precision.map:f} ")
        elif "accuracy" in result.scores:
            print_accuracy(result)
            line(" accuracy top{} = {:f} ".format(*top_k(result)))


class BackupWriter(Callback):
    """Writes weights into the backup folder, at the steps and under the names that Darknet does."""

    _backup: Backup
    """It is known once the run's length is."""

    def __init__(self, data: DataFile, cfg: Path, flags: DetectorFlags | ClassifierFlags) -> None:
        self._data = data
        self._cfg = cfg
        self._flags = flags
        self._best_map = -math.inf
        self._saved_tags: set[str] = set()
        """The tags under which the present weights have been saved."""

    def on_train_begin(self, trainer: Trainer, step: int, last_step: int) -> None:
        length = trainer.train_step.scheduler.length or 0
        is_detector = isinstance(self._flags, DetectorFlags)
        self._backup = Backup.of(self._data, self._cfg, length, is_detector=is_detector)
        trainer.train_step.process_group.on_rank_zero(self._make_folder)

    def on_step_end(self, trainer: Trainer, step: int, loss: float) -> None:
        self._saved_tags.clear()
        for tag in self._backup.due(step):
            self._save(trainer.train_step, tag)

    def on_evaluate(self, trainer: Trainer, step: int, phase: Phase, result: Measurement) -> None:
        if self._flags.measure and result.precision and result.precision.map >= self._best_map:
            self._best_map = result.precision.map
            if trainer.train_step.process_group.is_rank_zero:
                line("New best mAP!")
            self._save(trainer.train_step, "best")

    def on_save(self, trainer: Trainer, step: int) -> None:
        """Back up at each checkpoint too, since one follows the last step and a signal."""
        self._save(trainer.train_step, "last")
        if step == trainer.train_step.scheduler.length:
            self._save(trainer.train_step, "final")

    def _make_folder(self) -> None:
        """Make the folder now, so that a wrong one shows before any work is done."""
        with writing(self._backup.file("last")):
            pass

    def _save(self, train_step: TrainStep, tag: str) -> None:
        def write() -> None:
            path = self._backup.file(tag)
            line(f"Saving weights to {path}")
            weights.write(path, train_step.engine.arrays(), train_step.model.layout)

        if tag not in self._saved_tags:
            train_step.synchronize()
            train_step.process_group.on_rank_zero(write)
            self._saved_tags.add(tag)
