"""Writing a run folder."""

import json
import math
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from netwright.diagnose.monitor import Row
from netwright.findings import (
    NOWHERE,
    Finding,
    FindingsError,
    Location,
    input_error,
    overhearing,
    warn,
)
from netwright.formats.native import tensors, writer
from netwright.formats.native.folder import RunFolder
from netwright.io.files import all_or_none, exists, replacing, write_text, writing
from netwright.model import input_files
from netwright.model.overwriting import first_among
from netwright.report import run_report
from netwright.report.events import Events
from netwright.report.logs import parse_line, tensor_label
from netwright.spec.document import as_document
from netwright.spec.types import Phase
from netwright.train import checkpoints, resuming
from netwright.train.guard import RejectedStep
from netwright.train.reproducer import Reproducer
from netwright.train.step import Learner

Entry = Mapping[str, Any]
INTERIM_CHECKPOINTS = 2


class RunWriter:
    """`continues` says that the folder holds the very run that the learner goes on with.

    `origin` is the file of the job, if it has one.
    """

    def __init__(
        self,
        path: Path,
        learner: Learner,
        settings: Mapping[str, Any],
        *,
        continues: bool,
        origin: Path | None = None,
    ) -> None:
        self._origin = origin
        self.folder, self._learner, self._settings = RunFolder(path.absolute()), learner, settings
        self.path, self._is_ours, self._replaces = path, continues, False
        self.report: Path | None = None
        """Once the run has ended, and it is written."""
        self.reproducer: Reproducer | None = None
        """Once a step has stopped the run."""
        self.launchers: Sequence[str] = ()
        """Those that may restart the workers."""
        self._events: Events | None = None
        self._told: set[Finding] = set()

    def allow_replacing(self) -> None:
        """Let it delete the files of a run that is in its folder, unless the job reads one."""
        self._replaces = self.folder.holds_run()
        read = input_files.named_files(self._learner.model.job)
        if self._replaces and (file := first_among(self._old_files(), read)):
            message = "this command reads it, and --overwrite would delete it"
            fix = "choose another folder with --out"
            raise input_error("file-exists", message, Location(file), fix=fix)

    def _old_files(self) -> list[Path]:
        return [*Reproducer(self.folder).files(), *self.folder.files()]

    def require_progress(self, stop: int) -> None:
        """Refuse to go on with the run in the folder, if that would set its weights back."""
        if self._is_ours:
            resuming.require_no_setback(self.folder, self._learner.progress.step, stop)

    def require_free(self) -> None:
        if self._is_ours or self._replaces or self.folder.is_free():
            return
        if self.folder.holds_run():
            message = "it holds a run already"
            fix = "go on with --resume, replace it with --overwrite, or choose another folder"
        else:
            message, fix = "it exists, and is no empty folder", "choose another folder"
        raise input_error("run-exists", message, Location(self.path), fix=fix)

    @contextmanager
    def opened(self, *, events: bool = False) -> Iterator[None]:
        """Hold the folder against other processes, with the job written in it."""
        self.require_free()
        with writing(self.folder.job), _locked(self.folder.lock, self.path):
            self.require_free()
            board = self.folder.path / "tensorboard"
            old = self._old_files() if self._replaces and not self._is_ours else []
            # Before anything is deleted, since the package may be missing.
            with closing(Events(board)) if events else nullcontext() as opened:
                self._events = opened
                for file in [*self.folder.partial_files(), *old]:
                    file.unlink()
                self._is_ours = True
                self._write_job()
                self.folder.checkpoint(0).parent.mkdir(exist_ok=True)
                self.folder.metrics.touch()
                yield

    def _write_job(self) -> None:
        settings = json.dumps(as_document(self._settings, NOWHERE), indent=2, default=float)
        with all_or_none():
            writer.write(self.folder.job, self._learner.model.job)
            write_text(self.folder.settings, settings + "\n")
            if self._origin:
                self.folder.write_origin(self._origin)

    @contextmanager
    def running(self, said: Iterable[Finding]) -> Iterator[None]:
        """Opened for a run: it notes what was `said` and what will be, and ends with the report."""
        with self.opened(events=self._learner.solver.tensorboard):
            self.report = self.reproducer = None
            if self.launchers:
                write_text(self.folder.launchers, "\n".join(self.launchers))
            self._forget_findings()
            run_report.describe(self.folder, self._learner.graph, self._learner.provider.datasets)
            for found in said:
                self._note(found)
            try:
                with overhearing(self._note):
                    yield
            except FindingsError as error:
                with _harmless("the fault's record"):
                    for found in error.findings:
                        self._note(found)
                    if isinstance(error, RejectedStep):
                        (reproducer := Reproducer(self.folder)).write(self._learner, error.batches)
                        self.reproducer = reproducer
                        error.add_note(f"To reproduce it: sh {shlex.quote(str(reproducer.script))}")
                raise
            finally:
                with _harmless("the report"):
                    self.report = run_report.write_report(self.folder)
            self.folder.launchers.unlink(missing_ok=True)

    def keep_metrics(self, keeps: Callable[[int, str], bool]) -> None:
        """Drop the lines that a run is about to write again, and one that a kill tore."""
        step = self._learner.progress.step
        _keep(self.folder.metrics, lambda entry: keeps(entry["step"], entry["phase"]))
        _keep(self.folder.monitor, lambda entry: entry["step"] < step)

    def log(self, phase: Phase, scores: Mapping[str, float]) -> None:
        step = self._learner.progress.step
        numbers = {name: x if math.isfinite(x) else None for name, x in scores.items()}
        _append(self.folder.metrics, [{"step": step, "phase": phase} | numbers])
        if self._events:
            self._events.add(step, phase, scores)

    def log_monitored(self, rows: Sequence[Row]) -> None:
        _append(self.folder.monitor, rows)
        for row in rows if self._events else ():
            numbers = {name: x for name, x in row.items() if isinstance(x, float)}
            prefix = f"{row['kind']}/{tensor_label(row['layer'], row['name'])}"
            assert self._events
            self._events.add(row["step"], prefix, numbers)

    def _note(self, found: Finding) -> None:
        if found not in self._told:
            self._told.add(found)
            _append(self.folder.findings, [asdict(found) | {"step": self._learner.progress.step}])

    def _forget_findings(self) -> None:
        """Those of steps that are to come again, and the fault that ended the run before."""
        step, self._told = self._learner.progress.step, set()

        def keeps(entry: Entry) -> bool:
            found = Finding(**{name: x for name, x in entry.items() if name != "step"})
            if is_past := entry["step"] < step + (found.severity != "error"):
                self._told.add(found)
            return bool(is_past)

        _keep(self.folder.findings, keeps)

    def roll_back(self) -> None:
        """Make the learner's state the newest checkpoint: later ones led to the fault."""
        path = self.folder.checkpoint(step := self._learner.progress.step)
        path = self.folder.checkpoint(step, interim=not exists(path))
        checkpoints.save(self._learner, path)
        files = self.folder.checkpoints()
        for file in files[: files.index(path)]:
            file.unlink()

    def checkpoint(self, *, interim: bool = False) -> None:
        step = self._learner.progress.step
        checkpoints.save(self._learner, self.folder.checkpoint(step, interim=interim))
        if interim:  # the others pile up, and are not to be listed at each new one
            for file in self.folder.checkpoints(interim_only=True)[INTERIM_CHECKPOINTS:]:
                file.unlink()

    def save_weights(self) -> None:
        facts = {"trained_steps": self._learner.progress.step}
        tensors.write(self.folder.weights, self._learner.engine.arrays(), facts)

    def keep_if_best(self, scores: Mapping[str, float]) -> None:
        """By accuracy or mAP, and then by loss."""
        if not scores or not all(map(math.isfinite, scores.values())):
            return
        facts = tensors.read_facts(self.folder.best) if exists(self.folder.best) else {}
        if "scores" not in facts or _merit(scores) > _merit(facts["scores"]):
            facts = {"scores": scores, "measured_at": self._learner.progress.step}
            tensors.write(self.folder.best, self._learner.engine.arrays(), facts)


def _append(path: Path, entries: Iterable[Entry]) -> None:
    with writing(path), path.open("a") as file:
        file.writelines(json.dumps(entry) + "\n" for entry in entries)


def _keep(path: Path, keeps: Callable[[Entry], bool]) -> None:
    """A line at a time, since a monitor's log can be larger than the memory."""
    if not exists(path):
        return
    with replacing(path) as partial, partial.open("wb") as kept, path.open("rb") as lines:
        for line in lines:
            with suppress(AttributeError, KeyError, RecursionError, TypeError, ValueError):
                if keeps(parse_line(line)):
                    kept.write(line.rstrip() + b"\n")


@contextmanager
def _harmless(what: str) -> Iterator[None]:
    """For what is written after a run, and must not take the place of its result or its error."""
    try:
        yield
    except Exception as error:
        cause = error.findings[0].message if isinstance(error, FindingsError) else repr(error)
        warn("unwritable-file", f"{what} could not be written: {cause}")


def _merit(scores: Mapping[str, float]) -> tuple[float, float]:
    return scores.get("accuracy", scores.get("map", 0)), -scores.get("loss", 0)


@contextmanager
def _locked(file: Path, shown: Path) -> Iterator[None]:
    """The lock ends with the process, however that ends. Not every file system has locks."""
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(file, timeout=0))
        except Timeout:
            raise input_error(
                "run-exists", "another process is writing it", Location(shown)
            ) from None
        except (NotImplementedError, OSError):
            pass
        yield
