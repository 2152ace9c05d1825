"""Where a `write` layer may write: its path comes from a file that may be a stranger's."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from netwright.formats.files import exists
from netwright.formats.paths import Finder
from netwright.spec.job import Job
from netwright.spec.layers.routing import Write
from netwright.spec.types import PHASES


def destination(layer: Write, job: Job, moved: Mapping[str, str]) -> Path:
    """Below the working folder, the job's, or one that the caller has `moved` a prefix to."""
    path = Path(Finder(job.path_map).mapped(layer.path))
    if str(layer.at("path").file).startswith("--set "):
        return path
    if problem := _problem(path, job, moved):
        fix = f"choose its file yourself, with --set layers.{layer.name}.path=FILE"
        raise layer.fault(
            "unsafe-path", f"it would write {str(path)!r}, {problem}", "path", fix=fix
        )
    return path


def _problem(path: Path, job: Job, moved: Mapping[str, str]) -> str | None:
    if "\0" in str(path):
        return "which no file can be named"
    folders = Path(), Path(job.at().file or "job").parent, *map(Path, moved.values())
    real = _real(path)
    inner = [real.relative_to(top) for top in map(_real, folders) if real.is_relative_to(top)]
    if not inner:
        return "which is outside the working folder and the job's"
    if all(any(part.startswith(".") for part in each.parts) for each in inner):
        return "which is hidden"
    if exists(real) and any(real.is_relative_to(_real(file)) for file in _read_files(job)):
        return "which the job reads"
    return None


def _real(path: Path) -> Path:
    """Unlike `Path.resolve`, it bears a loop of links."""
    return Path(os.path.realpath(path))


def _read_files(job: Job) -> Iterator[Path]:
    specs = job.preprocess, *(feed for phase in PHASES for feed in job.data.of(phase))
    named = (getattr(spec, name) for spec in specs for name in spec.path_fields if name != "root")
    files = job.at().file, *(layer.at().file for layer in job.layers), *job.weights, *named
    return filter(exists, (Path(file) for file in files if file and isinstance(file, str | Path)))
