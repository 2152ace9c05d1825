"""A job's workspace: the folder in which SINGA keeps its checkpoints."""

from dataclasses import dataclass
from pathlib import Path

from netwright.formats.singa import reader
from netwright.formats.singa.checkpoint import FILE_NAME
from netwright.io.files import exists, read_job_text
from netwright.io.paths import Finder


@dataclass(frozen=True)
class Workspace:
    """The folder that a job's `cluster` names for its checkpoints."""

    folder: Path
    resumes: bool
    """Whether the job itself says `resume: true`."""

    @classmethod
    def of(cls, job: Path, finder: Finder) -> "Workspace":
        """Return the workspace that a job.conf names."""
        conf = reader.parse(read_job_text(job), job)
        stated = conf["cluster"]["workspace"] or "."
        folder = job.parent.resolve()
        # Above the job, a name such as `tmp` or `var` would find a folder that was never meant.
        found = finder.find(stated)
        is_beside_job = exists(found) and found.resolve().is_relative_to(folder)
        plain = Path(finder.mapped(stated)).expanduser()
        return cls(found if is_beside_job else plain, conf["resume"])

    def checkpoint(self, step: int) -> Path:
        """Return the path of the first worker's checkpoint for a step."""
        return self.folder / "checkpoint" / f"step{step}-worker0"

    def newest(self) -> tuple[int, Path] | None:
        """Return the highest step that has a checkpoint, and its first worker's file."""
        files = self.checkpoint(0).parent.glob("step*")
        checkpoints = [
            (int(m[1]), -int(m[2]), file) for file in files if (m := FILE_NAME.fullmatch(file.name))
        ]
        if not checkpoints:
            return None
        step, _, file = max(checkpoints)
        return step, file
