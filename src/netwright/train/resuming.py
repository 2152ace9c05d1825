"""The conditions for resuming a run: the same job, the same classes, and no weights at risk."""

from contextlib import suppress
from itertools import zip_longest
from pathlib import Path

from netwright.findings import InputError, Location, input_error, listing, note
from netwright.formats.native import tensors
from netwright.formats.native.folder import RunFolder, runs_named
from netwright.io.files import exists
from netwright.model.opening import Source, Weights, run_folder
from netwright.spec.job import Job
from netwright.spelling import option, setting, spelled
from netwright.train.identity import JobIdentity


def last_run(parent: Path, job: JobIdentity) -> Path | None:
    """Return the job's newest run in a folder. Other jobs' runs may have names like its own."""
    runs = (run for run in map(RunFolder, runs_named(parent, job.name)) if exists(run.job))
    return next((run.path for run in runs if not job.difference(run)), None)


def require_same_job(run: RunFolder, job: JobIdentity) -> None:
    """Refuse to resume the run of another job."""
    if difference := job.difference(run):
        resuming = spelled(
            flag=f"netwright train {run.path} --resume", python=f"Trainer({str(run.path)!r})"
        )
        fix = (
            f"resume it with its own job, as in `{resuming}`; "
            f"or start a new run from it with {option('weights')}"
        )
        raise input_error("resume-mismatch", difference, Location(run.path), fix=fix)


def require_replaceable(job: Source, out: Path | None, *, weights: Weights, resumes: bool) -> None:
    """Refuse to overwrite `out` if the run is to go on from what is in it."""
    overwrite = option("overwrite", True)
    if resumes:
        message = f"{option('resume', True)} and {overwrite} exclude each other"
        raise input_error("bad-option", message)
    run = None if weights else run_folder(job)
    if run and out and run.path.resolve() == out.resolve():
        raise input_error("bad-option", f"{overwrite} would delete the run that is the job")


def with_classes_of(run: RunFolder, job: Job, *, renames: bool) -> Job:
    """Refuse a job that numbers its classes otherwise than the run, or has other classes.

    With `renames` the user has stated new names, and only the old ones must keep their numbers.
    """
    old = tuple(map(str, run.read_job_field("classes", [])))
    new = job.classes
    if not old or not new or old == new:
        return job.with_changes(classes=new or old)
    numbers = {name: number for number, name in enumerate(old)}
    if renames and all(numbers.get(name, number) == number for number, name in enumerate(new)):
        return job
    changes = (
        f"{number} was {_quoted(was)} and is now {_quoted(now)}"
        for number, (was, now) in enumerate(zip_longest(old, new))
        if was != now
    )
    message = f"the classes are not those that the run was trained on: {listing(changes, 3)}"
    classes = spelled(flag="--set classes=[...]", python='settings={"classes": [...]}')
    fine_tune = spelled(flag="--fine-tune", python=setting("fine_tune", True))
    fix = (
        f"restore them; if only names have changed, give all in the run's order with {classes}; "
        f"or start a new run from this one with {option('weights')} and {fine_tune}"
    )
    raise input_error("resume-mismatch", message, Location(run.path), fix=fix)


def checkpoint_of(run: RunFolder) -> Path | None:
    """Return the checkpoint to go on from, or None for a run that has not saved anything yet."""
    if checkpoint := run.newest_checkpoint():
        return checkpoint
    # A run that ends before its first checkpoint may have best weights, which it will find again.
    trained = [run.weights] if exists(run.checkpoint(0).parent) else [run.weights, run.best]
    if weights := next(filter(exists, trained), None):
        message = "it has trained weights, but no checkpoint to go on from"
        fix = f"restore its checkpoints, or start a new run with {option('weights', str(weights))}"
        raise input_error("no-checkpoint", message, Location(run.path), fix=fix)
    note("no-checkpoint", "it has no checkpoint, so the run starts anew", Location(run.path))
    return None


def require_no_earlier_weights(run: RunFolder, step: int, last_step: int) -> None:
    """Refuse to replace the final weights with earlier ones, as after checkpoints were deleted."""
    if max(step, last_step) < (trained := _steps_of_weights(run)):
        message = (
            f"its weights are of step {trained}, but its newest checkpoint is of step {step}, "
            f"and the run would replace them at step {max(step, last_step)}"
        )
        weights = option("weights", str(run.weights))
        fix = f"train to step {trained} at least, or start a new run with {weights}"
        raise input_error("no-checkpoint", message, Location(run.path), fix=fix)


def _steps_of_weights(run: RunFolder) -> int:
    with suppress(InputError):
        if isinstance(steps := tensors.read_facts(run.weights).get("trained_steps"), int):
            return steps
    return 0


def _quoted(name: str | None) -> str:
    return "absent" if name is None else f"'{name}'"
