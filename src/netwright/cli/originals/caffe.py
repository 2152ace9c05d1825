"""`caffe`: Caffe's own command line, with its snapshots and the log lines that scripts read."""

import os
import signal
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import torch

from netwright.cli.assembly import open_training
from netwright.cli.commands.bench import bench
from netwright.cli.commands.test import measured
from netwright.cli.commands.train import RUNS, run_training
from netwright.cli.options import CaffeFlags, Common
from netwright.cli.output import Output
from netwright.cli.progress import Display
from netwright.findings import Location, input_error
from netwright.formats.caffe import reader
from netwright.formats.caffe.snapshots import Snapshots
from netwright.formats.native.folder import next_run
from netwright.infer.evaluation import Measurement
from netwright.io.files import read_job_text
from netwright.spec.document import as_document, validate
from netwright.spec.job import Job
from netwright.spec.types import Phase
from netwright.train import signals
from netwright.train.step import Learner


def train(
    output: Output,
    solver: Path,
    snapshot: Path | None,
    steps: int | None,
    flags: CaffeFlags,
    common: Common,
    sigint_effect: signals.Effect,
    sighup_effect: signals.Effect,
) -> None:
    output.log_prefix = _glog_prefix
    effects = dict.fromkeys(signals.HANGUPS, sighup_effect) | {signal.SIGINT: sigint_effect}
    with signals.choosing(effects):
        _train(output, solver, snapshot, steps, flags, common)
    output.say("Optimization Done.")


def _train(
    output: Output,
    solver: Path,
    snapshot: Path | None,
    steps: int | None,
    flags: CaffeFlags,
    common: Common,
) -> None:
    output.results.update(steps=None, workers=1, loss=None, accuracy=None)
    if snapshot and flags.weights:
        raise input_error(
            "bad-option", "give --snapshot to resume or --weights to fine-tune, not both"
        )
    snapshots, job = Snapshots.of(solver, common.path_map), _job(solver, flags, common)
    job = job.on_devices(job.cluster.workers) if flags.gpu else job
    settings = {"solver.checkpoint.minutes": None} | common.settings
    out = next_run(RUNS, job.name)
    training, run_writer = open_training(
        output, job, out, common, settings, weights=_weights(flags), resume=snapshot
    )
    snapshots.require_writable(training.learner.model.layout.of_training())
    try:
        run_training(output, training, run_writer, _Log(output, training.learner, snapshots), steps)
    except signals.Stopped:
        output.say("Optimization stopped early.")
        raise


def test(output: Output, model: Path, iterations: int, flags: CaffeFlags, common: Common) -> None:
    output.log_prefix = _glog_prefix
    common = replace(common, changes=[f"solver.test.batches={iterations}", *(common.changes or ())])
    result = measured(output, _job(model, flags, common), _weights(flags), common)
    output.results.update(result.scores, outputs=result.outputs)
    for name, value in result.outputs.items():
        output.say(f"{name} = {value:g}")


def time_layers(
    output: Output, model: Path, iterations: int, phase: str, flags: CaffeFlags, common: Common
) -> None:
    job = _job(model, flags, common)
    bench(output, job, _weights(flags), "test" if phase == "TEST" else "train", iterations, common)
    output.log_prefix = _glog_prefix
    forward, backward = output.results["forward"], output.results["backward"] or 0
    output.say(f"Average Forward pass: {forward:g} ms.")
    if phase != "TEST":
        output.say(f"Average Backward pass: {backward:g} ms.")
        output.say(f"Average Forward-Backward: {forward + backward:g} ms.")


def _job(path: Path, flags: CaffeFlags, common: Common) -> Job:
    stages = filter(None, flags.stage.split(","))
    document = reader.read(read_job_text(path), path, common.path_map, flags.level, stages)
    if flags.gpu:
        every = list(range(max(torch.cuda.device_count(), 1)))
        gpus = every if flags.gpu == "all" else flags.gpu.split(",")
        document["cluster"] = as_document({"gpus": gpus, "workers": len(gpus)}, Location("--gpu"))
    return validate(Job, document)


def _weights(flags: CaffeFlags) -> Sequence[Path]:
    return [Path(file) for file in flags.weights.split(",") if file]


def _glog_prefix() -> str:
    """The start that glog gives a line, from which Caffe's log parsers take the time."""
    return f"{datetime.now():I%m%d %H:%M:%S.%f} {os.getpid():5} netwright] "


class _Log(Display):
    def __init__(self, output: Output, learner: Learner, snapshots: Snapshots) -> None:
        super().__init__(output, learner.images_per_step)
        self._learner, self._snapshots = learner, snapshots

    def started(self, step: int, stop: int) -> None:
        self._output.say(f"Solving {self._learner.model.job.name}")
        super().started(step, stop)

    def logged(self, step: int, loss: float, rate: float) -> None:
        self._output.say(f"Iteration {step}, loss = {loss:g}")
        self._output.say(f"    Train net output #0: loss = {loss:g}")
        self._output.say(f"Iteration {step}, lr = {self._learner.rate(step):g}")

    def measured(self, step: int, phase: Phase, result: Measurement) -> None:
        number = int(phase == "test" and bool(self._learner.model.job.data.val))
        self._output.say(f"Iteration {step}, Testing net (#{number})")
        for index, (name, value) in enumerate(sorted(result.outputs.items())):
            self._output.say(f"    Test net output #{index}: {name} = {value:g}")
        self.restart_clock()

    def saved(self, step: int) -> None:
        learner = self._learner
        is_due = learner.scheduler.due(learner.solver.checkpoint, step)
        if is_due or self._snapshots.at_end or step != learner.scheduler.length:
            state, names = learner.optimizer.arrays(), learner.graph.parameters
            history = [
                {name: state[key] for name in names if (key := f"{slot}/{name}") in state}
                for slot in learner.optimizer.slots
            ]
            weights, solver_state = self._snapshots.write(
                step, learner.engine.arrays(), history, learner.model.layout.of_training()
            )
            form = "HDF5" if self._snapshots.is_hdf5 else "binary proto"
            self._output.say(f"Snapshotting to {form} file {weights}")
            self._output.say(f"Snapshotting solver state to {form} file {solver_state}")
        super().saved(step)
