"""Where a `write` layer may write: its path comes from a file that may be a stranger's."""

from collections.abc import Mapping
from pathlib import Path

from netwright.io.paths import Finder
from netwright.model import input_files, output_kinds
from netwright.model.overwriting import Destination, first_among, real_path, reason_to_keep
from netwright.spec.job import Job
from netwright.spec.layers.routing import Write


def destination(
    layer: Write, job: Job, moved: Mapping[str, str], *, overwrite: bool = False
) -> Path:
    """Below the working folder, the job's, or one that the caller has `moved` a prefix to.

    The job may not read the file, and without `overwrite` it has to be new or an earlier output.
    """
    path = Path(Finder(job.path_map).mapped(layer.path))
    fix = f"choose its file yourself, with --set layers.{layer.name}.path=FILE"
    is_chosen = str(layer.at("path").file).startswith("--set ")
    problem = None if is_chosen else _problem(path, job, moved)
    if not problem and first_among([path], input_files.all_files(job)):
        problem = "which the job reads"
    if problem:
        message = f"it would write {str(path)!r}, {problem}"
        raise layer.fault("unsafe-path", message, "path", fix=fix)
    kind = output_kinds.WRITTEN[layer.format]
    if not overwrite and (reason := reason_to_keep(Destination(path, kind))):
        message = f"it would replace {str(path)!r}, but {reason}"
        raise layer.fault("file-exists", message, "path", fix=f"move that file away, or {fix}")
    return path


def _problem(path: Path, job: Job, moved: Mapping[str, str]) -> str | None:
    if "\0" in str(path):
        return "which no file can be named"
    folders = Path(), Path(job.at().file or "job").parent, *map(Path, moved.values())
    real = real_path(path)
    inner = [real.relative_to(top) for top in map(real_path, folders) if real.is_relative_to(top)]
    if not inner:
        return "which is outside the working folder and the job's"
    if all(any(part.startswith(".") for part in each.parts) for each in inner):
        return "which is hidden"
    return None
