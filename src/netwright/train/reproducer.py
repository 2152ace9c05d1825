"""What a withheld step leaves behind: the state before it, its batch, and a command."""

import shlex
import sys
import zipfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from netwright.diagnose.faults.nan_replay import Batches
from netwright.engine.engine import as_array
from netwright.engine.plugins import plugin_files
from netwright.formats.native import writer
from netwright.formats.native.folder import RunFolder
from netwright.io.files import exists, replacing, write_text
from netwright.train import checkpoints
from netwright.train.step import Learner


@dataclass(frozen=True)
class Reproducer:
    """A run folder within the run's, which stands one step before the fault."""

    run: RunFolder

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.run.path / "fault")

    @property
    def batch(self) -> Path:
        return self.folder.path / "batch.npz"

    @property
    def script(self) -> Path:
        return self.folder.path / "reproduce.sh"

    def files(self) -> list[Path]:
        return [*self.folder.files(), *filter(exists, (self.batch, self.script))]

    def write(self, learner: Learner, batches: Batches) -> None:
        for file in self.files():
            file.unlink()
        job, step = learner.model.job, learner.progress.step
        solver = job.solver.but(on_fault="stop", check=False, tensorboard=False)
        solver = solver.but(accumulate=solver.accumulate * learner.groups)
        alone = job.cluster.but(workers=1, groups=1, restarts=0)
        writer.write(
            self.folder.job, job.but(name=f"{job.name}-fault", solver=solver, cluster=alone)
        )
        checkpoints.write(learner.snapshot(), self.folder.checkpoint(step))
        self._write_batch(batches)
        write_text(self.script, f"#!/bin/sh\n{self._command(learner)}\n")

    def _write_batch(self, batches: Batches) -> None:
        parts = defaultdict(list)
        for fed in batches:
            for value, x in fed.items():
                parts[value.name].append(np.atleast_1d(as_array(x)))
        # Not savez, which takes some names for options of its own.
        with replacing(self.batch) as partial, zipfile.ZipFile(partial, "w") as archive:
            for name, arrays in parts.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                    np.save(file, np.concatenate(arrays))

    def _command(self, learner: Learner) -> str:
        engine = learner.engine
        arguments = [sys.executable, "-m", "netwright", "train", self.folder.path]
        arguments += ["--steps", str(learner.progress.step + 1), "--device", str(engine.device)]
        arguments += ["--engine", "tuned" if engine.tuned else "reference"]
        for file in plugin_files(learner.model.job.layers):
            arguments += ["--plugin", file]
        return f'cd {shlex.quote(str(Path.cwd()))} && {shlex.join(map(str, arguments))} "$@"'
