"""Opening a job for training, on as many workers as it asks for."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
import typer

from netwright.cli.options import Common
from netwright.cli.output import Output
from netwright.cli.supervisor import supervise
from netwright.distributed.rendezvous import Crew, join
from netwright.findings import Location, note
from netwright.formats.native.folder import RunFolder
from netwright.io.environment import Launch, launcher
from netwright.io.files import exists, read_text
from netwright.model.opening import Source, Weights
from netwright.spec.job import Cluster
from netwright.train.run_writer import RunWriter
from netwright.train.setup import Training


def open_training(
    output: Output,
    source: Source,
    out: Path,
    common: Common,
    settings: Mapping[str, Any],
    *,
    weights: Weights = None,
    resume: Path | None = None,
    overwrite: bool = False,
) -> tuple[Training, RunWriter]:
    """If workers have to be started, they run the command, and this ends it with their status.

    Workers that have been restarted go on with the run that they were writing, in place of `out`.
    """
    opened = partial(
        Training,
        source,
        weights=weights,
        settings=settings,
        shapes=common.shapes,
        engine=common.engine,
        device=common.device,
        overwrite=overwrite,
    )
    training = opened(resume=resume, assemble=partial(_assemble, output))
    if (launch := Launch.of_this_process()) is None:
        return training, training.run_writer(out)

    crew = training.crew
    launchers, restarts = zip(
        *crew.world.all_gather_object((launcher(), launch.restarts)), strict=True
    )
    run = crew.world.on_rank_zero(partial(_interrupted, out, launchers)) if any(restarts) else None
    if run and crew.world.on_rank_zero(RunFolder(run).newest_checkpoint):
        del training
        training = opened(resume=run, assemble=lambda *_: crew)
    elif run:
        note("no-checkpoint", "it has no checkpoint, so the run begins where it did", Location(run))
    run_writer = training.run_writer(run or out, begun=run is not None)
    run_writer.launchers = sorted(set(launchers))
    return training, run_writer


def _assemble(output: Output, cluster: Cluster, device: str | torch.device) -> Crew:
    launch = Launch.of_this_process()
    if launch is None and (cluster.workers * cluster.groups > 1 or cluster.restarts):
        raise typer.Exit(supervise(output, cluster))
    if launch and launch.rank:
        output.mute()
    return join(cluster, device)


def _interrupted(out: Path, launchers: tuple[str, ...]) -> Path | None:
    """It may lie beside `out`, which by default is the first name that is free."""
    marks = filter(exists, (RunFolder(path).launchers for path in (out, *out.parent.glob("*"))))
    own = [mark for mark in marks if set(read_text(mark).splitlines()) & set(launchers)]
    return max(own, key=lambda mark: mark.stat().st_mtime).parent if own else None
