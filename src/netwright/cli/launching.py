"""Making the `Trainer` of a command, on as many workers as the job asks for."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import typer

from netwright.cli.options import CommonOptions
from netwright.cli.output import Output
from netwright.cli.supervisor import supervise
from netwright.distributed.process_group import ProcessGroup
from netwright.distributed.rendezvous import init_distributed
from netwright.findings import Location, note
from netwright.formats.native.folder import RunFolder
from netwright.io.environment import WorkerEnv, launcher_id
from netwright.io.files import exists, read_text
from netwright.model.opening import Source, Weights
from netwright.train.callbacks import Callback
from netwright.train.setup import plan_run
from netwright.train.trainer import Trainer


def trainer_or_workers(
    output: Output,
    source: Source,
    out: Path,
    common: CommonOptions,
    settings: Mapping[str, Any],
    callbacks: Sequence[Callback],
    *,
    weights: Weights = None,
    resume: Path | None = None,
    overwrite: bool = False,
) -> Trainer:
    """Return the trainer of this process, unless the job's workers have yet to be started.

    In that case they each run the command, and `typer.Exit` ends it here with their status.
    Workers that have been restarted go on with the run that they were writing, in place of `out`.
    """
    worker_env = WorkerEnv.of_this_process()
    if worker_env and worker_env.rank:
        output.mute()
    planned = partial(plan_run, source, weights=weights, settings=settings, shapes=common.shapes)
    plan = planned(resume=resume)
    cluster = plan.job.cluster
    if worker_env is None and (cluster.workers * cluster.groups > 1 or cluster.restarts):
        raise typer.Exit(supervise(output, cluster))

    launchers: set[str] = set()
    if worker_env:
        world = init_distributed(cluster, common.device).world
        launchers = set(world.all_gather_object(launcher_id()))
        if run := _restarted_run(world, worker_env, out, launchers):
            out = run
            if world.on_rank_zero(RunFolder(run).newest_checkpoint):
                plan = planned(resume=run)
            else:
                message = "it has no checkpoint, so the run begins where it did"
                note("no-checkpoint", message, Location(run))
                plan = replace(plan, continues=run)

    trainer = Trainer(
        replace(plan, findings=output.findings),
        callbacks=callbacks,
        engine=common.engine,
        device=common.device,
        out=out,
        overwrite=overwrite,
    )
    assert trainer.writer
    trainer.writer.launchers = sorted(launchers)
    return trainer


def _restarted_run(
    world: ProcessGroup, worker_env: WorkerEnv, out: Path, launchers: set[str]
) -> Path | None:
    """Return the run that these launchers' workers were writing before a restart, if any.

    It may lie beside `out`, which by default is the first name that is free.
    """

    def find() -> Path | None:
        marks = (RunFolder(path).launchers for path in (out, *out.parent.glob("*")))
        ours = [m for m in filter(exists, marks) if launchers & {*read_text(m).splitlines()}]
        return max(ours, key=lambda mark: mark.stat().st_mtime).parent if ours else None

    return world.on_rank_zero(find) if world.all_reduce_max(worker_env.restarts) else None
