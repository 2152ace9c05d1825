"""`singa`: SINGA's own command line, with checkpoints in the job's workspace."""

from pathlib import Path

from netwright.cli.assembly import open_training
from netwright.cli.commands.test import test as run_test
from netwright.cli.commands.train import run_training
from netwright.cli.options import Common
from netwright.cli.output import Output
from netwright.cli.progress import Display
from netwright.findings import Location, note
from netwright.formats import dialects
from netwright.formats.native import tensors
from netwright.formats.native.folder import RunFolder, next_run
from netwright.formats.singa import checkpoint
from netwright.formats.singa.workspace import Workspace
from netwright.io.paths import Finder
from netwright.train.resuming import JobIdentity, last_run
from netwright.train.step import Learner


def singa(
    output: Output, conf: Path, resume: bool, test: bool, steps: int | None, common: Common
) -> None:
    job = dialects.read_job(conf)
    workspace = Workspace.of(conf, Finder(common.path_map, conf.parent))
    if test:
        newest = workspace.newest() if resume or not job.weights else None
        run_test(output, conf, [newest[1]] if newest else None, common)
        return

    output.results.update(steps=None, workers=1, loss=None, accuracy=None)
    runs = workspace.folder / "runs"
    resumed = None
    if resume or workspace.resumes:
        resumed = _resumed(workspace, last_run(runs, JobIdentity.of(conf, job.name)))
    out = resumed if resumed and resumed.is_dir() else next_run(runs, job.name)
    training, run_writer = open_training(output, conf, out, common, common.settings, resume=resumed)
    run_training(output, training, run_writer, _Saver(output, training.learner, workspace), steps)


def _resumed(workspace: Workspace, run: Path | None) -> Path | None:
    """The run folder, which has the momentum too, unless SINGA's own files have got further."""
    theirs, ours = workspace.newest(), RunFolder(run).newest_checkpoint() if run else None
    if ours and not (theirs and theirs[0] > tensors.read_facts(ours)["step"]):
        return run
    if not theirs:
        note(
            "no-checkpoint",
            "it has no checkpoint, so training starts anew",
            Location(workspace.folder),
        )
    return theirs[1] if theirs else None


class _Saver(Display):
    def __init__(self, output: Output, learner: Learner, workspace: Workspace) -> None:
        super().__init__(output, learner.images_per_step)
        self._learner, self._workspace = learner, workspace

    def saved(self, step: int) -> None:
        arrays, parameters = self._learner.engine.arrays(), self._learner.graph.parameters
        checkpoint.write(self._workspace.checkpoint(step), arrays, parameters, step)
        super().saved(step)
