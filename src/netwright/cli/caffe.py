"""`caffe`: Caffe's own command line, with its snapshots and the log lines that scripts read."""

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from netwright.cli.assembly import open_training
from netwright.cli.bench import bench
from netwright.cli.options import CaffeFlags, Common
from netwright.cli.output import Output
from netwright.cli.progress import Display
from netwright.cli.test import measured
from netwright.cli.train import RUNS, run_training
from netwright.formats.caffe import reader
from netwright.formats.caffe.snapshots import Snapshots
from netwright.formats.files import read_job_text
from netwright.formats.native.folder import next_run
from netwright.run.learner import Learner
from netwright.run.observer import Measurement
from netwright.spec.document import as_document, validate
from netwright.spec.findings import Place, refusal
from netwright.spec.job import Job
from netwright.spec.types import Phase


def train(
    output: Output,
    solver: Path,
    snapshot: Path | None,
    steps: int | None,
    flags: CaffeFlags,
    common: Common,
) -> None:
    output.results.update(steps=None, workers=1, loss=None, accuracy=None)
    if snapshot and flags.weights:
        raise refusal("bad-option", "give --snapshot to resume or --weights to fine-tune, not both")
    snapshots, job = Snapshots.of(solver, common.path_map), _job(solver, flags, common)
    job = job.on_devices(job.cluster.workers) if flags.gpu else job
    settings = {"solver.checkpoint.minutes": None} | common.settings
    out = next_run(RUNS, job.name)
    training, journal = open_training(
        output, job, out, common, settings, weights=_weights(flags), resume=snapshot
    )
    run_training(output, training, journal, _Log(output, training.learner, snapshots), steps)


def test(output: Output, model: Path, iterations: int, flags: CaffeFlags, common: Common) -> None:
    common = replace(common, changes=[f"solver.test.batches={iterations}", *(common.changes or ())])
    result = measured(output, _job(model, flags, common), _weights(flags), common)
    output.results.update(result.scores, outputs=result.outputs)
    for name, value in result.outputs.items():
        _line(output, f"{name} = {value:g}")


def time_layers(
    output: Output, model: Path, iterations: int, phase: str, flags: CaffeFlags, common: Common
) -> None:
    job = _job(model, flags, common)
    bench(output, job, _weights(flags), "test" if phase == "TEST" else "train", iterations, common)


def _job(path: Path, flags: CaffeFlags, common: Common) -> Job:
    stages = filter(None, flags.stage.split(","))
    document = reader.read(read_job_text(path), path, common.path_map, flags.level, stages)
    if flags.gpu:
        every = list(range(max(torch.cuda.device_count(), 1)))
        gpus = every if flags.gpu == "all" else flags.gpu.split(",")
        document["cluster"] = as_document({"gpus": gpus, "workers": len(gpus)}, Place("--gpu"))
    return validate(Job, document)


def _weights(flags: CaffeFlags) -> Sequence[Path]:
    return [Path(file) for file in flags.weights.split(",") if file]


def _line(output: Output, text: str) -> None:
    """With the start that glog gives a line, from which Caffe's log parsers take the time."""
    output.say(f"{time.strftime('I%m%d %H:%M:%S')}.000000 0 netwright] {text}")


class _Log(Display):
    def __init__(self, output: Output, learner: Learner, snapshots: Snapshots) -> None:
        super().__init__(output, learner.pictures_per_step)
        self._learner, self._snapshots = learner, snapshots

    def started(self, step: int, stop: int) -> None:
        _line(self._output, f"Solving {self._learner.model.job.name}")
        super().started(step, stop)

    def logged(self, step: int, loss: float, rate: float) -> None:
        _line(self._output, f"Iteration {step}, loss = {loss:g}")
        _line(self._output, f"    Train net output #0: loss = {loss:g}")
        _line(self._output, f"Iteration {step}, lr = {self._learner.rate(step):g}")

    def measured(self, step: int, phase: Phase, result: Measurement) -> None:
        number = int(phase == "test" and bool(self._learner.model.job.data.val))
        _line(self._output, f"Iteration {step}, Testing net (#{number})")
        for index, (name, value) in enumerate(sorted(result.outputs.items())):
            _line(self._output, f"    Test net output #{index}: {name} = {value:g}")
        self.restart_clock()

    def saved(self, step: int) -> None:
        learner = self._learner
        is_due = learner.course.due(learner.solver.checkpoint, step)
        if is_due or self._snapshots.at_end or step != learner.course.length:
            state, names = learner.updater.arrays(), learner.graph.parameters
            history = [
                {name: state[key] for name in names if (key := f"{slot}/{name}") in state}
                for slot in learner.updater.slots
            ]
            for path in self._snapshots.write(
                step, learner.engine.arrays(), history, learner.model.layout.of_training()
            ):
                _line(self._output, f"Snapshotting to {path}")
        super().saved(step)
