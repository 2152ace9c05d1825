"""A job opened for use: read, changed by settings, its files found and its nets built."""

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from netwright.findings import (
    Faults,
    Finding,
    InputError,
    Location,
    input_error,
    listening,
    suggestion,
)
from netwright.formats import dialects, typos
from netwright.formats.native import reader as native
from netwright.formats.native.folder import RunFolder
from netwright.formats.stored import Layout
from netwright.io.files import exists
from netwright.io.paths import with_found_paths
from netwright.spec.alignment import with_aligned_crops
from netwright.spec.document import as_document, overlooking_unknown_fields, validate
from netwright.spec.graph import Graph, as_matrix
from netwright.spec.job import Job
from netwright.spec.settings import apply_settings, with_preprocess
from netwright.spec.types import PHASES, Arrays, Phase, shape_text

PathLike = str | os.PathLike[str]
Source = PathLike | Mapping[str, Any] | Job
"""A net or job file of any dialect, a run folder, or a native job as a dict."""
Weights = PathLike | Sequence[PathLike] | None
Shapes = Mapping[str, Sequence[int]]

_IN_PYTHON = Location("<job>")


class Model:
    """The nets of a job's phases, and the parameters that they share.

    The net of `phase` has to be sound. Any other that is, and agrees with it, lends its parameters,
    so that their names do not depend on the phase that a job is opened for.
    """

    def __init__(self, job: Job, phase: Phase) -> None:
        job = with_aligned_crops(job, phase)
        self.job, self.layout = job, Layout(layers=job.layers)
        self.parameters = self.layout.parameters
        self._graphs: dict[Phase, Graph] = {}
        trained: Graph | None = self.graph(phase)
        if job.data_sources(phase) or any(
            len(set(layer.phases)) < len(PHASES) for layer in job.layers
        ):
            for other in PHASES:
                with contextlib.suppress(InputError):
                    self.graph(other)
            trained = self._graphs.get("train")
        self.layout.training.extend(trained.parameters if trained else ())

    def graph(self, phase: Phase) -> Graph:
        if phase not in self._graphs:
            graph = Graph(self.job, phase)
            for name, own in graph.parameters.items():
                if as_matrix(shape := self.parameters.get(name, own).shape) != as_matrix(own.shape):
                    raise own.layer.misfit(
                        f"its {own.role} is {shape_text(shape)} in the {next(iter(self._graphs))} "
                        f"net, but would be {shape_text(own.shape)} in the {phase} net"
                    )
            for name, own in graph.parameters.items():
                self.parameters.setdefault(name, own)
            for node in filter(lambda node: node.params, graph.nodes):
                self.layout.nodes.setdefault(node.layer.name, node)
            self._graphs[phase] = graph
        return self._graphs[phase]


def open_model(
    source: Source,
    phase: Phase | None,
    *,
    weights: Weights = None,
    settings: Mapping[str, Any] | None = None,
    shapes: Shapes | None = None,
    preprocess: Mapping[str, Any] | None = None,
    fed: Shapes | None = None,
) -> Model:
    """For a run folder, the weights are its newest unless others are given."""
    if phase and phase not in PHASES:
        raise input_error("bad-value", f"'{phase}' is no phase", fix=suggestion(str(phase), PHASES))
    job = open_job(source, phase, settings, shapes, preprocess, fed=fed)
    if (folder := run_folder(source)) and not weights and (newest := folder.newest_weights()):
        job = job.but(weights=(str(newest),), fine_tune=False)
    return Model(with_weights(job, weights), phase or job.main_phase)


def open_job(
    source: Source,
    phase: Phase | None,
    settings: Mapping[str, Any] | None = None,
    shapes: Shapes | None = None,
    preprocess: Mapping[str, Any] | None = None,
    *,
    fed: Shapes | None = None,
) -> Job:
    """`preprocess` has changes to the pre-processing, which `with_preprocess` describes.

    `fed` has shapes that yield to `shapes`; those of values within the net are left out.
    """
    settings, folder = settings or {}, Path.cwd()
    if isinstance(source, Job):
        job, folder = source, Path(source.at().file or "job").parent
    else:
        if not isinstance(source, Mapping):
            source = run.job if (run := run_folder(source)) else Path(source)
            folder = source.parent
        read = partial(_read_job, source, as_path_map(settings))
        try:
            job = read([])
        except InputError as error:
            opened = partial(open_job, phase=phase, settings=settings, shapes=shapes, fed=fed)
            _refuse_with_hidden_faults(error.findings, read, opened, phase)
            raise
    if isinstance(settings.get("data"), str | os.PathLike):
        job = dialects.with_data_file(job, Path(settings["data"]), as_path_map(settings))
        settings = {key: value for key, value in settings.items() if key != "data"}
    job = with_found_paths(apply_settings(job, settings).with_fed_inputs(), folder)
    if has_data := bool(job.data_sources("test")):
        from netwright.data import completion  # OpenCV is slow to import

        job = completion.with_facts_of_data(job)
    within = {name for layer in job.layers for name in layer.output_names} - {
        *job.inputs,
        *(
            name
            for data_source in job.data_sources(phase or job.main_phase)
            for name in data_source.names
        ),
    }
    given = {name: shape for name, shape in (fed or {}).items() if name not in within}
    sizes = {name: tuple(map(int, shape)) for name, shape in {**given, **(shapes or {})}.items()}
    job = job.with_shapes(sizes, phase or job.main_phase)
    job = with_preprocess(job, preprocess) if preprocess else job
    return completion.with_every_shape(job) if has_data else job


def _read_job(
    source: Path | Mapping[str, Any], path_map: Mapping[str, str], mended: list[Finding]
) -> Job:
    """With the words that these findings suggest."""
    if isinstance(source, Path):
        return dialects.read_job(source, path_map, typos.corrected(mended))
    document = as_document(typos.corrected_types(source, mended) if mended else source, _IN_PYTHON)
    return validate(Job, native.spell_out(document, Path.cwd()))


def _refuse_with_hidden_faults(
    found: list[Finding],
    read: Callable[[list[Finding]], Job],
    opened: Callable[[Job], Job],
    phase: Phase | None,
) -> None:
    """Typos stop a job from being read, so read it as it was meant, and build its net.

    That takes a second try if it has fields for which nothing can be suggested.
    """
    if not (slips := list(filter(typos.is_mendable, found))):
        return
    told, others, was_read = found, set(found).difference(slips), False
    for manner in (contextlib.nullcontext, overlooking_unknown_fields):
        faults = Faults()
        with listening(lambda _: None), faults.gathering(), manner():
            meant = read(slips)
            # Its other faults have gone with the slips.
            told, was_read = [f for f in told if f not in others], True
            job = opened(meant)
            Graph(job, phase or job.main_phase)
        # A suggestion may be wrong, so nothing more is said of its own line and layer.
        lines, layers = {(f.file, f.line) for f in told if f.line}, {f.layer for f in told}
        hidden = (f for f in faults.found if f.layer and f.layer not in layers)
        told = [*told, *(f for f in hidden if (f.file, f.line) not in lines)]
        if was_read:
            break
    faults.found = told
    faults.raise_any()


def as_path_map(settings: Mapping[str, Any]) -> dict[str, str]:
    """That of the settings, which is needed to read the job that they will be checked against."""
    given = settings.get("path_map")
    return {str(old): str(new) for old, new in given.items()} if isinstance(given, Mapping) else {}


def run_folder(source: Source) -> RunFolder | None:
    if isinstance(source, Mapping | Job) or not (exists(path := Path(source)) and path.is_dir()):
        return None
    if not exists((folder := RunFolder(path)).job):
        message = f"it is a folder, but no run folder: it has no {folder.job.name}"
        fix = "for a folder of images, `netwright init FOLDER` writes a job"
        raise input_error("unknown-format", message, Location(path), fix=fix)
    return folder


def with_weights(job: Job, weights: Weights) -> Job:
    """The job with other files to start from. A run folder stands for its newest weights."""
    files = []
    for given in [weights] if isinstance(weights, str | os.PathLike) else weights or ():
        file = folder.newest_weights() if (folder := run_folder(given)) else Path(given)
        if file is None or not exists(file):
            problem = "the run has saved no weights" if folder else "no such file"
            raise input_error("missing-file", problem, Location(Path(given)))
        files.append(str(file.absolute()))
    return dialects.with_stored_inputs(job.but(weights=tuple(files) or job.weights))


def unshaped_weights(source: Source, weights: Weights) -> Arrays | None:
    """Those of files that can be read without knowing the net's shapes."""
    if not weights or isinstance(source, Mapping | Job) or run_folder(source):
        return None
    job = with_weights(dialects.read_job(Path(source)), weights)
    each = [dialects.read_unshaped(Path(file), job) for file in job.weights]
    return None if None in each else {name: x for own in each for name, x in (own or {}).items()}
