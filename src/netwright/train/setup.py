"""Setting a job up for training: afresh, from weights, or where a run left off."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from netwright.diagnose.monitor import Statistic
from netwright.distributed.rendezvous import Crew, join, require_alike
from netwright.engine.devices import choose_device
from netwright.findings import Finding, Location, input_error, note, overhearing
from netwright.formats import dialects
from netwright.formats.native.folder import RunFolder
from netwright.formats.stored import Stored
from netwright.infer.backends.choice import start_engine
from netwright.infer.sinks import Sinks
from netwright.io.files import require
from netwright.model.footprint import Footprint
from netwright.model.memory import require_memory
from netwright.model.opening import (
    Model,
    PathLike,
    Shapes,
    Source,
    Weights,
    as_path_map,
    open_job,
    run_folder,
    with_weights,
)
from netwright.model.weights import InitialWeights
from netwright.spec.job import Cluster, Job
from netwright.train import checkpoints, resuming
from netwright.train.distributed_step import SharedLearner
from netwright.train.loop import Loop
from netwright.train.run_writer import RunWriter
from netwright.train.step import Learner, Progress


class Training:
    """A learner, with what it takes to write its run folder.

    `resume` is a run folder or a checkpoint. A run folder as the job resumes too, unless
    `weights` are given. `writes` says whether `write` layers may. With `overwrite` they
    replace files that are no earlier output. `statistic` is for the monitor. `assemble` gives the
    workers, once the job is read.
    """

    def __init__(
        self,
        source: Source,
        *,
        weights: Weights = None,
        resume: PathLike | None = None,
        settings: Mapping[str, Any] | None = None,
        shapes: Shapes | None = None,
        engine: str = "auto",
        device: str | torch.device = "auto",
        writes: bool = True,
        overwrite: bool = False,
        statistic: Statistic | None = None,
        assemble: Callable[[Cluster, str | torch.device], Crew] = join,
    ) -> None:
        self.said: list[Finding] = []
        """The notes and warnings of setting up."""
        with overhearing(self.said.append):
            job, checkpoint = self._open(source, weights, resume, settings or {}, shapes)
            self.crew = crew = assemble(job.cluster, device)
            with crew.world.together():
                model, chosen = (
                    Model(job, "train"),
                    choose_device(crew.device or device, job.cluster),
                )
                # The batch is judged at the first step, since the caller may feed another.
                require_memory(
                    Footprint.of_training(model.graph("train"), crew.group.size), chosen, 1
                )
                start, stored = self._start(model, checkpoint)
                moved = as_path_map(settings or {})
                sinks = Sinks(
                    enabled=writes, writes=crew.world.is_rank_zero, moved=moved, overwrite=overwrite
                )
                sinks.prepare_run(job)
                given = model, start_engine(start, engine, chosen), sinks
                self.learner = (
                    SharedLearner(*given, statistic, crew)
                    if crew.world.size > 1
                    else Learner(*given, statistic)
                )
                if checkpoint and stored:
                    checkpoints.restore(self.learner, stored, checkpoint)
                else:
                    self.learner.progress = _first_progress(start, self.learner.images_per_step)
            _align(self.learner)
        self._first_step, self._loaded = self.learner.progress.step, set(start.loaded)

    def _open(
        self,
        source: Source,
        weights: Weights,
        resume: PathLike | None,
        settings: Mapping[str, Any],
        shapes: Shapes | None,
    ) -> tuple[Job, Path | None]:
        settings, own = dict(settings), run_folder(source)
        self.folder, checkpoint = _resumed(resume, None if weights else own)
        self.resumed = checkpoint is not None
        earlier = self.folder.read_settings() if self.folder else {}
        self.settings = {key: earlier[key] for key in earlier if key not in settings} | settings
        # A run folder's own job has its settings in it already.
        job = open_job(source, "train", settings if own else self.settings, shapes)
        self._identity = resuming.JobIdentity.of(source, job.name)
        if self.folder and not (own and own.path.samefile(self.folder.path)):
            resuming.require_same_job(self.folder, self._identity)
        if checkpoint and (run := self.folder or _run_around(checkpoint)):
            job = resuming.with_classes_of(run, job, renames="classes" in settings)
        if self.folder and not checkpoint and not weights and self.folder.holds_run():
            job = job.but(weights=dialects.read_job(self.folder.job).weights)
        return with_weights(job, weights), checkpoint

    def _start(self, model: Model, checkpoint: Path | None) -> tuple[InitialWeights, Stored | None]:
        stored = dialects.read_checkpoint(checkpoint, model.layout) if checkpoint else None
        start = InitialWeights(model) if checkpoint else InitialWeights.of(model)
        if checkpoint and stored:
            start.add(stored, checkpoint)
        _check_fresh(start, resumed=self.resumed)
        return start, stored

    def run_writer(self, out: Path, *, begun: bool = False) -> RunWriter:
        """`begun` says that the folder holds an earlier attempt at this very training."""
        is_same = self.folder is not None and self.folder.path.resolve() == out.resolve()
        # A folder that merely has a job.yaml is the user's own, and so is that file.
        resumes = is_same and (self.resumed or RunFolder(out).holds_run())
        origin = self._identity.file
        return RunWriter(
            out, self.learner, self.settings, continues=begun or resumes, origin=origin
        )

    def run(self, loop: Loop, steps: int | None = None) -> None:
        stop, first, job = loop.stop_for(steps), self._first_step, self.learner.model.job
        if first >= stop and self.resumed:
            note(
                "run-finished", f"the run is at step {first}, and stops at {stop}: no step is left"
            )
        elif first >= stop and first > 0:
            message = f"it would start at step {first} and stop at {stop}, with nothing trained"
            if job.solver.first_step is not None:
                raise input_error("nothing-to-train", message, job.solver.at("first_step"))
            fix = "ignore the step counter in the weights with --fine-tune"
            raise input_error("nothing-to-train", message, Location(job.weights[-1]), fix=fix)
        loop.run(stop, self._loaded, self.said)


def _first_progress(start: InitialWeights, images_per_step: int) -> Progress:
    stated = start.model.job.solver.first_step
    step = (start.step or 0) if stated is None else stated
    # Where a file counts samples, the stream of records goes on from there too.
    return Progress(step=step, position=step * images_per_step if start.model.layout.seen else 0)


def monitor_settings(text: str) -> dict[str, Any]:
    """Those for `EVERY[:REGEX]`."""
    every, _, pattern = text.partition(":")
    if not (every.isascii() and every.isdigit() and len(every) < 19):
        message = f"expected EVERY or EVERY:REGEX, as in 100:conv, not '{text}'"
        raise input_error("bad-option", message, Location("--monitor"))
    return {"solver.monitor.every": int(every), "solver.monitor.pattern": pattern}


def _resumed(
    resume: PathLike | None, own: RunFolder | None
) -> tuple[RunFolder | None, Path | None]:
    """The folder that is resumed, and the checkpoint to go on from."""
    if resume is not None and not require(Path(resume)).is_dir():
        return None, Path(resume)
    folder = own if resume is None else run_folder(resume)
    return folder, resuming.checkpoint_of(folder) if folder else None


def _run_around(checkpoint: Path) -> RunFolder | None:
    """Return the run that a checkpoint file belongs to, if it still lies in one."""
    run = RunFolder(checkpoint.resolve().parent.parent)
    return run if run.holds_run() and checkpoint.resolve() in run.checkpoints() else None


def _check_fresh(start: InitialWeights, *, resumed: bool) -> None:
    fresh = start.fresh(start.model.graph("train").nodes)
    start.require(parameter for parameter in fresh if resumed or parameter.settings.pretrained)
    start.tell_untrained()


def _align(learner: Learner) -> None:
    """Have all workers start from the chief's weights, and refuse those with another job."""
    if (process_group := learner.process_group).size == 1:
        return
    cluster = learner.model.job.cluster
    own = {
        "net": [(name, parameter.shape) for name, parameter in learner.graph.parameters.items()],
        "batch": learner.images_per_step,
        "solver": learner.solver.model_dump(),
        "cluster": (cluster.servers, cluster.sync_every, cluster.batch_norm),
        "engine": learner.engine.name,
        "checkpoint": (learner.progress.step, learner.progress.position),
    }
    require_alike(process_group, own)
    for tensor in learner.engine.tensors.values():
        process_group.spread(tensor)
