"""`darknet detector train` and `darknet classifier train`."""

import math
import time
from pathlib import Path
from typing import Any

from netwright.cli.assembly import open_training
from netwright.cli.commands.train import RUNS, run_training
from netwright.cli.options import Common
from netwright.cli.originals.darknet import (
    line,
    print_accuracy,
    print_precision,
    require_family,
    top_k,
    with_flags,
)
from netwright.cli.originals.darknet_commands import ClassifierFlags, DetectorFlags
from netwright.cli.output import Output
from netwright.cli.progress import Display
from netwright.data.datasets.sources import open_dataset
from netwright.findings import Location, note
from netwright.formats.darknet import data_file, weights
from netwright.formats.darknet.backup import Backup
from netwright.formats.native.folder import next_run
from netwright.infer.evaluation import Measurement
from netwright.io.files import writing
from netwright.model.opening import open_job
from netwright.spec.job import Job
from netwright.spec.types import Phase
from netwright.train.step import Learner

_LEAST_STEPS_BETWEEN_TESTS = 100


def train(
    output: Output,
    data: Path,
    cfg: Path,
    start: Path | None,
    steps: int | None,
    flags: DetectorFlags | ClassifierFlags,
    common: Common,
) -> None:
    output.results.update(steps=None, workers=1, loss=None, accuracy=None)
    common, is_detector = with_flags(common, data, flags), isinstance(flags, DetectorFlags)
    stated = data_file.read(data, common.path_map)
    job = open_job(cfg, "train", common.settings, common.shapes)
    if (devices := len(job.cluster.gpus) if flags.gpus else 1) > 1:
        job = job.on_devices(devices)
        message = (
            f"a step takes a batch on each of {devices} devices. Darknet would also count it as "
            f"{devices} iterations, at {devices} times the rate; here both are as the cfg states"
        )
        note("workers-changed", message, Location("-gpus"))
    epochs = flags.epochs if isinstance(flags, DetectorFlags) else 2
    settings: dict[str, Any] = {"solver.test": _tests(job, epochs) if flags.measure else 0}
    settings |= {"fine_tune": True} if flags.clear else {}
    if flags.measure and not job.data_sources("test")[0].source:
        note("as-original", "it has no valid list, so the train list is measured", Location(data))
        settings["data.test.source"] = stated.train
    settings |= common.settings
    if devices > 1:
        batch = job.data_sources("train")[0].batch
        settings |= {"data.train.batch": batch, "cluster.device_batches": devices}
    out = next_run(RUNS, job.name)
    training, run_writer = open_training(output, cfg, out, common, settings, weights=start)
    learner = training.learner
    require_family(learner.model.graph("test"), flags)
    backup = Backup.of(stated, cfg, learner.scheduler.length or 0, is_detector=is_detector)
    log = _Log(output, learner, backup, is_detector=is_detector, keeps_best=flags.measure)
    run_training(output, training, run_writer, log, steps)


def _tests(job: Job, epochs: int) -> dict[str, Any]:
    """The cadence of `-map` and `-topk`. The first test waits for the end of the burn-in."""
    data_source, warmup = job.data_sources("train")[0], job.solver.warmup
    images = len(open_dataset(data_source.but(labelled=False), job.classes, job.path_map))
    every = max(
        epochs * images // (data_source.batch * job.solver.accumulate), _LEAST_STEPS_BETWEEN_TESTS
    )
    return {"every": every, "after": max(every, warmup if isinstance(warmup, int) else 0)}


class _Log(Display):
    """Darknet's lines and its backups."""

    def __init__(
        self,
        output: Output,
        learner: Learner,
        backup: Backup,
        *,
        is_detector: bool,
        keeps_best: bool,
    ) -> None:
        super().__init__(output, learner.images_per_step)
        self._learner, self._backup = learner, backup
        self._is_detector, self._keeps_best = is_detector, keeps_best
        self._average: float | None = None
        self._best, self._start = -math.inf, (0, time.monotonic())
        self._written: set[str] = set()
        """The tags that the present weights have been saved under."""

    def started(self, step: int, stop: int) -> None:
        with writing(self._backup.file("last")):  # so that a wrong folder shows before any work
            self._start = step, time.monotonic()
        super().started(step, stop)

    def reads_weights(self, step: int) -> bool:
        return bool(self._backup.due(step))

    def stepped(self, step: int, loss: float) -> None:
        now, learner, (first, began) = time.monotonic(), self._learner, self._start
        self._average = loss if self._average is None else 0.9 * self._average + 0.1 * loss
        seen, hours = step * self._images, (now - began) / (step - first) / 3600
        if self._is_detector:
            start = f" {step}: {loss:f}, {self._average:f} avg loss"
        else:
            start = (
                f"{step}, {seen / learner.provider.records():.3f}: {loss:f}, {self._average:f} avg"
            )
        line(
            f"{start}, {learner.rate(step - 1):f} rate, {now - self._last:f} seconds, "
            f"{seen} images, {(self._stop - step) * hours:f} hours left"
        )
        super().stepped(step, loss)
        self._written.clear()
        for tag in self._backup.due(step):
            self._save(tag)

    def logged(self, step: int, loss: float, rate: float) -> None:
        """Each step has had its line."""

    def measured(self, step: int, phase: Phase, result: Measurement) -> None:
        job = self._learner.model.job
        if precision := result.precision:
            print_precision(precision, job)
            line(
                f"\n mean_average_precision (mAP@{job.solver.map.overlap:.2f}) = {precision.map:f} "
            )
            if self._keeps_best and precision.map >= self._best:
                self._best = precision.map
                line("New best mAP!")
                self._save("best")
        elif "accuracy" in result.scores:
            print_accuracy(result)
            line(" accuracy top{} = {:f} ".format(*top_k(result)))
        self.restart_clock()

    def saved(self, step: int) -> None:
        """A checkpoint follows the last step, and a signal."""
        self._save("last")
        if step == self._learner.scheduler.length:
            self._save("final")
        super().saved(step)

    def _save(self, tag: str) -> None:
        if tag not in self._written:
            path, learner = self._backup.file(tag), self._learner
            line(f"Saving weights to {path}")
            weights.write(path, learner.engine.arrays(), learner.model.layout)
            self._written.add(tag)
            self.restart_clock()
