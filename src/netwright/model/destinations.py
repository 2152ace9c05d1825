"""Where a `write` layer may write: its path comes from a file that may be a stranger's."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from netwright.findings import InputError
from netwright.io.paths import Finder
from netwright.model import input_files, output_kinds
from netwright.model.output_kinds import WrittenSample
from netwright.model.overwriting import Destination, first_among, real_path, reason_to_keep
from netwright.spec.graph import Graph
from netwright.spec.job import Job
from netwright.spec.layers.routing import Write
from netwright.spec.types import PHASES
from netwright.spelling import setting


def destination(
    layer: Write, job: Job, moved: Mapping[str, str], *, overwrite: bool = False
) -> Path:
    """Return the path of a `write` layer's file, or refuse it.

    It has to lie below the working folder, the job's, or one that the caller has `moved` a prefix
    to. The job may not read it, and without `overwrite` it has to be new or an earlier output.
    """
    path = Path(Finder(job.path_map).mapped(layer.path))
    fix = f"choose its file yourself, with {setting(f'layers.{layer.name}.path', 'FILE')}"
    is_chosen = layer.at("path").is_setting
    problem = None if is_chosen else _problem(path, job, moved)
    if not problem and first_among([path], input_files.all_files(job)):
        problem = "which the job reads"
    if problem:
        message = f"it would write {str(path)!r}, {problem}"
        raise layer.fault("unsafe-path", message, "path", fix=fix)
    kind = output_kinds.written_file(layer.format, lambda: _written_samples(path, job))
    if not overwrite and (reason := reason_to_keep(Destination(path, kind))):
        message = f"it would replace {str(path)!r}, but {reason}"
        raise layer.fault("file-exists", message, "path", fix=f"move that file away, or {fix}")
    return path


def _written_samples(path: Path, job: Job) -> set[WrittenSample]:
    """Return what the job's layers write to a file in any phase, or nothing if that is unknown."""
    if any(source.augment and source.augment.sizes != 1 for source in job.data_sources("train")):
        return set()  # the size of the input is random
    finder = Finder(job.path_map)
    samples = set()
    for phase in PHASES:
        with suppress(InputError):  # a net that cannot be built writes nothing
            for node in Graph(job, phase).nodes:
                layer = node.layer
                if isinstance(layer, Write) and first_among(
                    [path], [Path(finder.mapped(layer.path))]
                ):
                    samples.add(WrittenSample(node.inputs[0].shape[1:], len(node.inputs) > 1))
    return samples


def _problem(path: Path, job: Job, moved: Mapping[str, str]) -> str | None:
    """Return what is wrong with a path that a job file states, as the end of a sentence."""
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
