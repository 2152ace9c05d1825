"""A job opened for use: read, changed by settings, its files found and its nets built."""

import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from netwright.data.sources import completed
from netwright.formats import dialects
from netwright.formats.files import exists
from netwright.formats.native import reader as native
from netwright.formats.native.folder import RunFolder
from netwright.formats.paths import Finder, with_found_paths
from netwright.spec.document import as_document, validate
from netwright.spec.findings import InputError, Place, refusal, suggestion
from netwright.spec.graph import Graph, Parameter, as_matrix
from netwright.spec.job import Job
from netwright.spec.settings import apply_settings
from netwright.spec.types import PHASES, Phase, shape_text

PathLike = str | os.PathLike[str]
Source = PathLike | Mapping[str, Any]
"""A net or job file of any dialect, a run folder, or a native job as a dict."""
Weights = PathLike | Sequence[PathLike] | None
Shapes = Mapping[str, Sequence[int]]


class Model:
    """The nets of a job's phases, and the parameters that they share.

    The nets of the `needed` phases have to be sound. Any other that is lends its parameters, so
    that their names do not depend on the phase that a job is opened for.
    """

    def __init__(self, job: Job, needed: Collection[Phase]) -> None:
        self.job = job
        self.parameters: dict[str, Parameter] = {}
        self._graphs: dict[Phase, Graph] = {}
        for phase in PHASES:
            try:
                graph = self.graph(phase)
            except InputError:
                if phase in needed:
                    raise
            else:
                self._add_parameters(graph)

    def graph(self, phase: Phase) -> Graph:
        if phase not in self._graphs:
            self._graphs[phase] = Graph(self.job, phase)
        return self._graphs[phase]

    def _add_parameters(self, graph: Graph) -> None:
        for name, own in graph.parameters.items():
            first = self.parameters.setdefault(name, own)
            if as_matrix(first.shape) != as_matrix(own.shape):
                raise own.layer.misfit(
                    f"its {own.role} is {shape_text(first.shape)} in training, "
                    f"but would be {shape_text(own.shape)} in the {graph.phase} net"
                )


def open_model(
    source: Source,
    phase: Phase | None,
    *,
    weights: Weights = None,
    settings: Mapping[str, Any] | None = None,
    shapes: Shapes | None = None,
) -> Model:
    """For a run folder, the weights are its newest unless others are given."""
    if phase and phase not in PHASES:
        raise refusal("bad-value", f"'{phase}' is no phase", fix=suggestion(str(phase), PHASES))
    job = open_job(source, phase, settings, shapes)
    if (folder := run_folder(source)) and not weights and (newest := folder.newest_weights()):
        job = job.but(weights=(str(newest),), fine_tune=False)
    return Model(with_weights(job, weights), [phase or job.main_phase])


def open_job(
    source: Source,
    phase: Phase | None,
    settings: Mapping[str, Any] | None = None,
    shapes: Shapes | None = None,
) -> Job:
    if isinstance(source, Mapping):
        folder = Path.cwd()
        job = validate(Job, native.spell_out(as_document(source, Place("<job>")), folder))
    else:
        path = run.job if (run := run_folder(source)) else Path(source)
        folder, job = path.parent, dialects.read_job(path)
    job = apply_settings(job, settings or {})
    job = with_found_paths(job, Finder(folder, job.path_map))
    sizes = {name: tuple(map(int, shape)) for name, shape in (shapes or {}).items()}
    return completed(job.with_shapes(sizes, phase or job.main_phase))


def run_folder(source: Source) -> RunFolder | None:
    if isinstance(source, Mapping) or not (exists(path := Path(source)) and path.is_dir()):
        return None
    if not exists((folder := RunFolder(path)).job):
        message = f"it is a folder, but no run folder: it has no {folder.job.name}"
        raise refusal("unknown-format", message, Place(path))
    return folder


def with_weights(job: Job, weights: Weights) -> Job:
    """The job with other files to start from. A run folder stands for its newest weights."""
    if not weights:
        return job
    files = []
    for given in [weights] if isinstance(weights, str | os.PathLike) else weights:
        file = folder.newest_weights() if (folder := run_folder(given)) else Path(given)
        if file is None or not exists(file):
            problem = "the run has saved no weights" if folder else "no such file"
            raise refusal("missing-file", problem, Place(Path(given)))
        files.append(str(file.absolute()))
    return job.but(weights=tuple(files))
