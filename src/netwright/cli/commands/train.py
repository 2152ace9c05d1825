"""`train` and `demo`."""

import shlex
import time
from pathlib import Path
from typing import Any

from netwright.cli.assembly import open_training
from netwright.cli.options import Common, Run
from netwright.cli.output import Output
from netwright.cli.progress import Display
from netwright.findings import FindingsError, Location, input_error, note
from netwright.formats import dialects
from netwright.formats.native.folder import RunFolder, next_run
from netwright.model.opening import as_path_map, run_folder
from netwright.train.loop import Loop
from netwright.train.resuming import JobIdentity, last_run
from netwright.train.run_writer import RunWriter
from netwright.train.setup import Training, monitor_settings
from netwright.train.signals import Stopped
from netwright.train.step import Learner

RUNS = Path("runs")


def train(output: Output, job: Path, run: Run, common: Common) -> None:
    output.results.update(steps=None, workers=1, loss=None, accuracy=None)
    if run.resume and run.overwrite:
        raise input_error("bad-option", "--resume and --overwrite exclude each other")
    settings = ({"cluster.groups": 1} if run.workers else {}) | common.settings | settings_of(run)
    out = run.out or _default_out(job, settings, resume=run.resume)
    resumes = run.resume and not RunFolder(out).is_free()
    if run.resume and not resumes and not run_folder(job):
        note("no-checkpoint", "it holds no run yet, so one is started", Location(out))
    if run.overwrite and run_folder(job) and job.resolve() == out.resolve() and not run.weights:
        raise input_error("bad-option", "--overwrite would delete the run that is the job")
    training, run_writer = open_training(
        output,
        job,
        out,
        common,
        settings,
        weights=run.weights,
        resume=out if resumes else None,
        overwrite=run.overwrite,
    )
    if run.overwrite:
        training.learner.process_group.on_rank_zero(run_writer.allow_replacing)
    display = Display(output, training.learner.images_per_step)
    run_training(output, training, run_writer, display, run.steps)


def settings_of(run: Run) -> dict[str, Any]:
    """Those that the options are short for."""
    settings = {
        "fine_tune": run.fine_tune or None,
        "solver.seed": run.seed,
        "cluster.workers": run.workers,
        "cluster.restarts": run.restarts,
        "solver.precision": run.precision,
        "solver.on_fault": run.on_fault,
        "solver.tensorboard": run.tensorboard or None,
    }
    given = {key: value for key, value in settings.items() if value is not None}
    return given | ({} if run.monitor is None else monitor_settings(run.monitor))


def run_training(
    output: Output, training: Training, run_writer: RunWriter, display: Display, steps: int | None
) -> None:
    learner, out, started = training.learner, run_writer.path, time.monotonic()
    job, first = learner.model.job, learner.progress.step
    learner.process_group.on_rank_zero(run_writer.require_free)
    verb = f"Resuming {job.name} at step {first:,}" if training.resumed else f"Training {job.name}"
    half = "" if job.solver.precision == "fp32" else f" in {job.solver.precision}"
    output.say(f"{verb} on {_location(learner)}{half}, into {out}", "bold")
    training.said[:0] = output.findings
    loop = Loop(learner, run_writer, display)
    try:
        with display:
            training.run(loop, steps)
    except Stopped:
        output.say(f"Stopped at step {learner.progress.step:,}; nothing is lost.", "bold")
        _say_report(output, run_writer)
        output.suggest((["train", out, "--resume"], "go on from there"))
        raise
    except FindingsError as error:
        for found in error.findings:
            output.report(found)
        if reproducer := run_writer.reproducer:
            script = out / reproducer.script.relative_to(run_writer.folder.path)
            script = reproducer.script if str(script)[0] in "-+" else script  # sh's options
            output.results["reproduce"] = command = shlex.join(["sh", str(script)])
            output.say(f"The update was not made. The batch and the state are in {script.parent}")
            output.say(f"To see it again: {command}")
        _say_report(output, run_writer)
        raise
    finally:
        output.results.update(loop.summary(), run=out)

    summary, seconds = loop.summary(), time.monotonic() - started
    accuracy = "" if summary["accuracy"] is None else f": accuracy {summary['accuracy']:.2%}"
    accuracy = f": mAP {summary['map']:.2%}" if "map" in summary else accuracy
    output.say(f"\nTrained {summary['steps'] - first:,} steps in {seconds:.0f} s{accuracy}", "bold")
    output.say(f"The weights are in {RunFolder(out).weights}")
    _say_report(output, run_writer)
    output.suggest(
        (["predict", out, "IMAGE..."], "run it on your own images"),
        (["show", out], "list the layers"),
        (["test", out], "measure it on the test data"),
    )


def _location(learner: Learner) -> str:
    workers, device = learner.process_group.size, learner.engine.device
    groups = f" in {learner.groups} groups" if learner.groups > 1 else ""
    return f"{workers} {device.type} workers{groups}" if workers > 1 else str(device)


def _say_report(output: Output, run_writer: RunWriter) -> None:
    if run_writer.report:
        output.results["report"] = report = RunFolder(run_writer.path).report
        output.say(f"The report is in {report}")


def _default_out(job: Path, settings: dict[str, Any], *, resume: bool) -> Path:
    folder = run_folder(job)
    if folder and resume:
        return job
    path_map = as_path_map(settings)
    name = str(
        settings.get("name") or dialects.read_job(folder.job if folder else job, path_map).name
    )
    last = last_run(RUNS, JobIdentity.of(job, name)) if resume else None
    return last or next_run(RUNS, name)
