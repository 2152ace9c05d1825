"""The conditions for resuming a run: the same job, the same classes, and no weights at risk."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

from netwright.findings import InputError, Location, input_error, listing, note
from netwright.formats.native import tensors
from netwright.formats.native.folder import RunFolder, runs_named
from netwright.io.files import exists
from netwright.model.opening import Source
from netwright.model.overwriting import first_among
from netwright.spec.job import Job


@dataclass(frozen=True)
class JobIdentity:
    """What tells one job from another however it is edited: its file, or else its name."""

    name: str
    file: Path | None
    """The file that the user wrote. A job that was given as a dict has none."""

    @classmethod
    def of(cls, source: Source, name: str) -> "JobIdentity":
        """A run folder, or the job in one, stands for the job that the run was started with."""
        if isinstance(source, Mapping):
            return cls(name, None)
        file = Path((source.at().file or "job") if isinstance(source, Job) else source)
        run = RunFolder(file if file.is_dir() else file.parent)
        if file in (run.path, run.job) and run.holds_run():
            return cls(name, run.read_origin())
        return cls(name, file.absolute() if exists(file) and file.is_file() else None)

    def difference(self, run: RunFolder) -> str | None:
        """Return how the job of a run differs from this one, or None if they are the same."""
        if self.file and (origin := run.read_origin()):
            is_same = first_among([origin], [self.file])
            return None if is_same else f"it is a run of {origin}, not of {self.file}"
        name = run.read_job_field("name", "job")
        return None if name == self.name else f"it is a run of the job '{name}', not '{self.name}'"


def last_run(parent: Path, job: JobIdentity) -> Path | None:
    """Return the job's newest run in a folder. Other jobs' runs may have names like its own."""
    runs = (run for run in map(RunFolder, runs_named(parent, job.name)) if exists(run.job))
    return next((run.path for run in runs if not job.difference(run)), None)


def require_same_job(run: RunFolder, job: JobIdentity) -> None:
    if difference := job.difference(run):
        fix = (
            f"resume it with its own job, as in `netwright train {run.path} --resume`; "
            "or start a new run from it with --weights"
        )
        raise input_error("resume-mismatch", difference, Location(run.path), fix=fix)


def with_classes_of(run: RunFolder, job: Job, *, renames: bool) -> Job:
    """Refuse a job that numbers its classes otherwise than the run, or has other classes.

    With `renames` the user has stated new names, and only the old ones must keep their numbers.
    """
    old, new = tuple(map(str, run.read_job_field("classes", []))), job.classes
    if not old or not new or old == new:
        return job.but(classes=new or old)
    numbers = {name: number for number, name in enumerate(old)}
    if renames and all(numbers.get(name, number) == number for number, name in enumerate(new)):
        return job
    changes = (
        f"{number} was {_quoted(was)} and is now {_quoted(now)}"
        for number, (was, now) in enumerate(zip_longest(old, new))
        if was != now
    )
    message = f"the classes are not those that the run was trained on: {listing(changes, 3)}"
    fix = (
        "restore them; if only names have changed, give all in the run's order with "
        "--set classes=[...]; or start a new run from this one with --weights and --fine-tune"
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
        fix = f"restore its checkpoints, or start a new run with --weights {weights}"
        raise input_error("no-checkpoint", message, Location(run.path), fix=fix)
    note("no-checkpoint", "it has no checkpoint, so the run starts anew", Location(run.path))
    return None


def require_no_setback(run: RunFolder, step: int, stop: int) -> None:
    """Refuse to replace the final weights with earlier ones, as after checkpoints were deleted."""
    if max(step, stop) < (trained := _steps_of_weights(run)):
        message = (
            f"its weights are of step {trained}, but its newest checkpoint is of step {step}, "
            f"and the run would replace them at step {max(step, stop)}"
        )
        fix = f"train to step {trained} at least, or start a new run with --weights {run.weights}"
        raise input_error("no-checkpoint", message, Location(run.path), fix=fix)


def _steps_of_weights(run: RunFolder) -> int:
    with suppress(InputError):
        if isinstance(steps := tensors.read_facts(run.weights).get("trained_steps"), int):
            return steps
    return 0


def _quoted(name: str | None) -> str:
    return "absent" if name is None else f"'{name}'"
