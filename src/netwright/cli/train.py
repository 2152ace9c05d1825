"""`train` and `demo`."""

import time
from pathlib import Path
from typing import Any

from netwright.cli.options import Common, Run
from netwright.cli.output import Output
from netwright.cli.progress import Display
from netwright.formats import dialects
from netwright.formats.native.folder import RunFolder, last_run, next_run
from netwright.run.journal import Journal
from netwright.run.loop import Loop
from netwright.run.model import as_path_map, run_folder
from netwright.run.signals import Stopped
from netwright.run.training import Training
from netwright.spec.findings import Place, note, refusal

RUNS = Path("runs")


def train(output: Output, job: Path, run: Run, common: Common) -> None:
    output.results.update(steps=None, workers=1, loss=None, accuracy=None)
    if run.resume and run.overwrite:
        raise refusal("bad-option", "--resume and --overwrite exclude each other")
    settings: dict[str, Any] = common.settings
    settings |= {"fine_tune": True} if run.fine_tune else {}
    settings |= {} if run.seed is None else {"solver.seed": run.seed}

    out = run.out or _default_out(job, settings, resume=run.resume)
    resumes = run.resume and not RunFolder(out).is_free()
    if run.resume and not resumes and not run_folder(job):
        note("no-checkpoint", "it holds no run yet, so one is started", Place(out))
    training = Training(
        job,
        weights=run.weights,
        resume=out if resumes else None,
        settings=settings,
        shapes=common.shapes,
        engine=common.engine,
        device=common.device,
    )
    journal = training.journal(out)
    if run.overwrite:
        if training.folder and training.folder.path.resolve() == out.resolve():
            raise refusal("bad-option", "--overwrite would delete the run that is the job")
        journal.allow_replacing()
    display = Display(output, training.learner.pictures_per_step)
    run_training(output, training, journal, display, run.steps)


def run_training(
    output: Output, training: Training, journal: Journal, display: Display, steps: int | None
) -> None:
    learner, out, started = training.learner, journal.path, time.monotonic()
    job, first = learner.model.job, learner.progress.step
    journal.require_free()
    verb = f"Resuming {job.name} at step {first:,}" if training.resumed else f"Training {job.name}"
    output.say(f"{verb} on {learner.engine.device}, into {out}", "bold")
    loop = Loop(learner, journal, display)
    try:
        with display:
            training.run(loop, steps)
    except Stopped:
        output.say(f"Stopped at step {learner.progress.step:,}; nothing is lost.", "bold")
        output.suggest((["train", out, "--resume"], "go on from there"))
        raise
    finally:
        output.results.update(loop.summary(), run=out)

    summary, seconds = loop.summary(), time.monotonic() - started
    accuracy = "" if summary["accuracy"] is None else f": accuracy {summary['accuracy']:.2%}"
    accuracy = f": mAP {summary['map']:.2%}" if "map" in summary else accuracy
    output.say(f"\nTrained {summary['steps'] - first:,} steps in {seconds:.0f} s{accuracy}", "bold")
    output.say(f"The weights are in {RunFolder(out).weights}")
    output.suggest(
        (["predict", out, "PICTURE..."], "run it on your own pictures"),
        (["show", out], "list the layers"),
        (["test", out], "measure it on the test data"),
    )


def _default_out(job: Path, settings: dict[str, Any], *, resume: bool) -> Path:
    folder = run_folder(job)
    if folder and resume:
        return job
    path_map = as_path_map(settings)
    name = str(
        settings.get("name") or dialects.read_job(folder.job if folder else job, path_map).name
    )
    return (last_run(RUNS, name) if resume else None) or next_run(RUNS, name)
