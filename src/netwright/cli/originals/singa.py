"""The `singa` command: SINGA's own command line, with checkpoints in the job's workspace."""

from pathlib import Path

from netwright.cli.commands.test import EvaluationResult
from netwright.cli.commands.test import test as run_test
from netwright.cli.commands.train import TrainResult, run_trainer
from netwright.cli.launching import trainer_or_workers
from netwright.cli.options import CommonOptions
from netwright.cli.output import Output
from netwright.cli.progress import Display
from netwright.findings import Location, note
from netwright.formats import dialects
from netwright.formats.native import tensors
from netwright.formats.native.folder import RunFolder, next_run
from netwright.formats.singa import checkpoint
from netwright.formats.singa.workspace import Workspace
from netwright.io.paths import Finder
from netwright.train.callbacks import Callback
from netwright.train.identity import JobIdentity
from netwright.train.resuming import last_run
from netwright.train.trainer import Trainer


def singa(
    output: Output, conf: Path, resume: bool, test: bool, steps: int | None, common: CommonOptions
) -> TrainResult | EvaluationResult:
    """Train a job, or with `test` evaluate it."""
    job = dialects.read_job(conf)
    workspace = Workspace.of(conf, Finder(common.path_map, conf.parent))
    if test:
        newest = workspace.newest() if resume or not job.weights else None
        return run_test(output, conf, [newest[1]] if newest else None, common)

    output.result = TrainResult()
    runs = workspace.folder / "runs"
    start = None
    if resume or workspace.resumes:
        identity = JobIdentity.of(conf, job.name, common.settings, common.shapes)
        start = _resume_point(workspace, last_run(runs, identity))
    out = start if start and start.is_dir() else next_run(runs, job.name)
    callbacks = [Display(output), CheckpointWriter(workspace)]
    trainer = trainer_or_workers(
        output, conf, out, common, common.settings, callbacks, resume=start
    )
    return run_trainer(output, trainer, steps)


def _resume_point(workspace: Workspace, run: Path | None) -> Path | None:
    """Return the run folder, which has the momentum too, unless SINGA's files have got further."""
    theirs = workspace.newest()
    ours = RunFolder(run).newest_checkpoint() if run else None
    if ours and not (theirs and theirs[0] > tensors.read_facts(ours)["step"]):
        return run
    if not theirs:
        message = "it has no checkpoint, so training starts anew"
        note("no-checkpoint", message, Location(workspace.folder))
    return theirs[1] if theirs else None


class CheckpointWriter(Callback):
    """Writes one of SINGA's checkpoints into the workspace with each of the run's."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace

    def on_save(self, trainer: Trainer, step: int) -> None:
        train_step = trainer.train_step

        def write() -> None:
            path = self._workspace.checkpoint(step)
            checkpoint.write(path, train_step.engine.arrays(), train_step.graph.parameters, step)

        train_step.process_group.on_rank_zero(write)
