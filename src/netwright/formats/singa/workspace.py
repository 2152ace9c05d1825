"""A job's workspace: the folder in which SINGA keeps its checkpoints."""

from dataclasses import dataclass
from pathlib import Path

from netwright.formats.singa import reader
from netwright.formats.singa.checkpoint import FILE_NAME
from netwright.io.files import exists, read_job_text
from netwright.io.paths import Finder


@dataclass(frozen=True)
class Workspace:
    folder: Path
    resumes: bool
    """Whether the job itself says `resume: true`."""

    @classmethod
    def of(cls, job: Path, finder: Finder) -> "Workspace":
        conf = reader.parse(read_job_text(job), job)
        stated = conf["cluster"]["workspace"] or "."
        folder = job.parent.resolve()
        # Above the job, a name such as `tmp` or `var` would find a folder that was never meant.
        is_own = exists(found := finder.find(stated)) and found.resolve().is_relative_to(folder)
        plain = Path(finder.mapped(stated)).expanduser()
        return cls(found if is_own else plain, conf["resume"])

    def checkpoint(self, step: int) -> Path:
        return self.folder / "checkpoint" / f"step{step}-worker0"

    def newest(self) -> tuple[int, Path] | None:
        """The highest step that has a checkpoint, and its first worker's file."""
        files = self.checkpoint(0).parent.glob("step*")
        found = [
            (int(m[1]), -int(m[2]), file) for file in files if (m := FILE_NAME.fullmatch(file.name))
        ]
        return (max(found)[0], max(found)[2]) if found else None
