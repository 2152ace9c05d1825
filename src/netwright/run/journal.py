"""Writing a run folder."""

import json
import math
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from netwright.formats.files import exists, read_text, write_text, writing
from netwright.formats.native import tensors, writer
from netwright.formats.native.folder import RunFolder
from netwright.run import checkpoints
from netwright.run.learner import Learner
from netwright.spec.document import as_document
from netwright.spec.findings import NOWHERE, Place, refusal
from netwright.spec.types import Phase

INTERIM_CHECKPOINTS = 2


class Journal:
    """`continues` says that the folder holds the very run that the learner goes on with."""

    def __init__(
        self, path: Path, learner: Learner, settings: Mapping[str, Any], *, continues: bool
    ) -> None:
        self.folder, self._learner, self._settings = RunFolder(path.absolute()), learner, settings
        self.path, self._is_ours, self._replaces = path, continues, False

    def allow_replacing(self) -> None:
        """Let it delete the files of a run that is in its folder."""
        self._replaces = self.folder.holds_run()

    def require_free(self) -> None:
        if self._is_ours or self._replaces or self.folder.is_free():
            return
        if self.folder.holds_run():
            message = "it holds a run already"
            fix = "go on with --resume, replace it with --overwrite, or choose another folder"
        else:
            message, fix = "it exists, and is no empty folder", "choose another folder"
        raise refusal("run-exists", message, Place(self.path), fix=fix)

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Hold the folder against other processes, with the job written in it."""
        self.require_free()
        with writing(self.folder.job), _locked(self.folder.path, self.path):
            self.require_free()
            old = self.folder.files() if self._replaces and not self._is_ours else []
            for file in [*self.folder.partial_files(), *old]:
                file.unlink()
            self._is_ours = True
            writer.write(self.folder.job, self._learner.model.job)
            settings = as_document(self._settings, NOWHERE)
            write_text(self.folder.settings, json.dumps(settings, indent=2, default=float) + "\n")
            self.folder.metrics.touch()
            yield

    def keep_metrics(self, keeps: Callable[[int, str], bool]) -> None:
        """Drop the lines that a resumed run is about to write again, and one that a kill tore."""
        kept = []
        for line in read_text(self.folder.metrics).splitlines():
            try:
                entry = json.loads(line)
                if keeps(entry["step"], entry["phase"]):
                    kept.append(f"{line}\n")
            except (KeyError, TypeError, ValueError):
                continue
        write_text(self.folder.metrics, "".join(kept))

    def log(self, phase: Phase, scores: Mapping[str, float]) -> None:
        numbers = {name: x if math.isfinite(x) else None for name, x in scores.items()}
        entry = {"step": self._learner.progress.step, "phase": phase} | numbers
        with writing(self.folder.metrics), self.folder.metrics.open("a") as file:
            file.write(json.dumps(entry) + "\n")

    def checkpoint(self, *, interim: bool = False) -> None:
        step = self._learner.progress.step
        checkpoints.save(self._learner, self.folder.checkpoint(step, interim=interim))
        for file in self.folder.checkpoints(interim_only=True)[INTERIM_CHECKPOINTS:]:
            file.unlink()

    def save_weights(self) -> None:
        tensors.write(self.folder.weights, self._learner.engine.arrays())

    def keep_if_best(self, scores: Mapping[str, float]) -> None:
        """By accuracy or mAP, and then by loss."""
        if not scores or not all(map(math.isfinite, scores.values())):
            return
        facts = tensors.read_facts(self.folder.best) if exists(self.folder.best) else {}
        if "scores" not in facts or _merit(scores) > _merit(facts["scores"]):
            facts = {"scores": scores, "measured_at": self._learner.progress.step}
            tensors.write(self.folder.best, self._learner.engine.arrays(), facts)


def _merit(scores: Mapping[str, float]) -> tuple[float, float]:
    return scores.get("accuracy", scores.get("map", 0)), -scores.get("loss", 0)


@contextmanager
def _locked(folder: Path, shown: Path) -> Iterator[None]:
    """The lock ends with the process, however that ends. Not every file system has locks."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise refusal("run-exists", "another process is writing it", Place(shown)) from None
        except OSError:
            pass
        yield
    finally:
        os.close(descriptor)
