"""`netwright.check`, and the parts of it that a run uses. PyTorch loads only for the probes."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from netwright.diagnose.checks.normalization import check_batches, check_statistics
from netwright.diagnose.checks.samples import check_order, check_samples
from netwright.findings import (
    Finding,
    FindingsError,
    InputError,
    Location,
    emit,
    input_error,
    listening,
    note,
)
from netwright.io.files import impostor, require
from netwright.model.destinations import destination
from netwright.model.footprint import Footprint
from netwright.model.memory import require_memory, require_memory_for_weights
from netwright.model.opening import (
    Model,
    Shapes,
    Source,
    Weights,
    as_path_map,
    open_job,
    run_folder,
    with_weights,
)
from netwright.model.weights import InitialWeights
from netwright.spec.graph import Graph
from netwright.spec.job import Job
from netwright.spec.layers.plugin import Plugin
from netwright.spec.layers.routing import Write
from netwright.spec.layers.scoring import Loss
from netwright.spec.types import PHASES, Phase

if TYPE_CHECKING:
    import torch

    from netwright.engine.engine import Engine
    from netwright.infer.batch_provider import BatchProvider

RECORDS = 1000
"""Read of each store, unless the check is deep."""
_REFUSALS = {"damaged-file", "missing-file", "shape-mismatch", "unreadable-file", "unknown-format"}
_UNCERTAIN = {"lost-signal", "samples-mixed", "wrong-gradient"}
"""Errors that may be meant, or be outgrown: they do not stop a run."""
_SEVERITIES = "error", "warning", "note"


def check(
    job: Source,
    weights: Weights = None,
    *,
    settings: Mapping[str, Any] | None = None,
    shapes: Shapes | None = None,
    deep: bool = False,
    engine: str = "auto",
    device: "str | torch.device" = "auto",
) -> list[Finding]:
    """Every fault that shows in a job's files, its data, and its net on a few samples.

    Errors come first. A file that would be refused is a finding like any other, and raises nothing.

    Args:
        job: A net or job file of any dialect, a run folder, or a native job as a dict.
        weights: A file, or several of which later ones win.
        settings: Changes to the job, by the keys of `--set`.
        shapes: Of inputs or a data layer's output, by name, in place of the file's.
        deep: Read all records, and try to learn one batch by heart.
        engine: The one that is compared with the plain formulas: `auto`, `tuned` or `reference`.
        device: The one that is compared with the CPU: `auto`, `cpu`, `cuda` or `cuda:N`.
    """
    return Examination(deep, engine, device).of(job, weights, settings, shapes).findings


class Examination:
    """Each stage goes as far as those before it allow."""

    def __init__(self, deep: bool, engine: str, device: "str | torch.device") -> None:
        self._deep, self._engine, self._device = deep, engine, device
        self._found: list[Finding] = []
        self._phase: Phase = "test"
        """That of the net which is probed."""
        self.refused = False
        """Whether a file or a setting was."""
        self.looked_at: list[str] = []

    @property
    def findings(self) -> list[Finding]:
        found = list(dict.fromkeys(self._found))
        if _has_error(each for each in found if each.code == "non-finite"):  # as loading warned
            found = [f for f in found if (f.code, f.severity) != ("non-finite", "warning")]
        return sorted(found, key=lambda f: _SEVERITIES.index(f.severity))

    def of(
        self,
        source: Source,
        weights: Weights,
        settings: Mapping[str, Any] | None,
        shapes: Shapes | None,
    ) -> "Examination":
        job, model, start = None, None, None
        with listening(self._found.append):
            self.looked_at.append("the config")
            with self._stage():
                job = open_job(source, None, settings, shapes)
                if (run := run_folder(source)) and not weights and (newest := run.newest_weights()):
                    job = job.but(weights=(str(newest),), fine_tune=False)
            if job:
                with self._stage():
                    job = with_weights(job, weights)
                    weights = None
                model = self._model(job, has_weights=bool(weights or job.weights))
            if model and not weights:
                start = self._start(model)
            else:
                self._glance_at(weights or (job.weights if job else ()))
            if job:
                self._read_data(job, model)
                for layer in (layer for layer in job.layers if isinstance(layer, Write)):
                    with self._stage():
                        destination(layer, job, as_path_map(settings or {}))
            if model:
                self._probe(model, start)
        return self

    @contextmanager
    def _stage(self) -> Iterator[None]:
        try:
            yield
        except FindingsError as error:
            self._found += error.findings
            self.refused |= isinstance(error, InputError)

    def _model(self, job: Job, *, has_weights: bool) -> Model | None:
        """Opened for the phase that is probed, with each net that has data of its own."""
        phases = _phases_with_data(job)
        # A net without a loss, and without steps to take, is there to extract features.
        trains = "train" in phases and bool(job.solver.steps or job.solver.epochs or _has_loss(job))
        if trains or (not phases and not has_weights and _has_loss(job)):
            self._phase = "train"
        elif "val" in phases and "test" not in phases:
            self._phase = "val"
        model = None
        for phase in dict.fromkeys([self._phase, *phases]):
            with self._stage():
                if phase == self._phase:
                    opened = Model(job, phase)
                    require_memory_for_weights(opened.parameters.values())
                    require_memory(Footprint(opened.graph(phase)), samples=1)
                    model = opened
                elif model:
                    require_memory(Footprint(model.graph(phase)), samples=1)
                else:
                    Graph(job, phase)
        if model and trains:
            with self._stage():
                model.graph("train").require_trainable()
        return model

    def _start(self, model: Model) -> InitialWeights | None:
        self.looked_at += ["the weights"] if model.job.weights else []
        with self._stage():
            start = InitialWeights.of(model)
            fresh = start.fresh(model.graph(self._phase).nodes)
            if self._phase == "train":
                start.require(parameter for parameter in fresh if parameter.settings.pretrained)
                _note_start(start)
            elif model.job.weights:
                start.require(fresh)
            return start
        return None

    def _glance_at(self, weights: Weights) -> None:
        """What can be told of weights without a net to fit them to."""
        for file in map(
            Path, [weights] if isinstance(weights, str | os.PathLike) else weights or ()
        ):
            with self._stage():
                if require(file).is_file() and (cause := impostor(file)):
                    message = f"cannot be read as weights: {cause}"
                    raise input_error("damaged-file", message, Location(file))

    def _read_data(self, job: Job, model: Model | None) -> None:
        phases = _phases_with_data(job)
        for phase in phases:
            with self._stage():
                try:
                    graph = model.graph(phase) if model else Graph(job, phase)
                except InputError:  # without the net, labels have no limit
                    graph = Graph(job.but(layers=(), inputs={}), phase)
                found = check_samples(graph, most=None if self._deep else RECORDS)
                self._found += found
                self.refused |= any(_refuses(each, job) for each in found)
        if phases:
            amount = "all records" if self._deep else f"up to {RECORDS:,} records"
            self.looked_at.append(f"{amount} of the {' and '.join(phases)} data")

    def _probe(self, model: Model, start: InitialWeights | None) -> None:
        graph = model.graph(self._phase)
        self._found += (faults := list(check_batches(graph)))
        if start is None and not any(isinstance(layer, Plugin) for layer in model.job.layers):
            return
        from netwright.diagnose.probing import Probing

        for phase in dict.fromkeys([self._phase, *_phases_with_data(model.job)]):
            with self._stage():
                _require_room(model.graph(phase), self._device)
        with self._stage():
            probing = Probing(model, start, graph, self._engine, self._device)
            is_known = _has_error(self._found)
            self._found += probing.findings(explained=bool(faults), deep=self._deep)
            self.looked_at.append(probing.description)
            if probing.unread and not is_known:  # else the data's own check has said it better
                raise probing.unread


def _phases_with_data(job: Job) -> list[Phase]:
    return [
        phase for phase in PHASES if any(data_source.source for data_source in job.data.of(phase))
    ]


def _refuses(found: Finding, job: Job) -> bool:
    """Whether a store or a mean file cannot be read, as against a label or a listed image."""
    is_unread = found.code in _REFUSALS or (found.code == "bad-record" and not found.fix)
    places = []
    for data_source in (data_source for phase in PHASES for data_source in job.data.of(phase)):
        for name in data_source.path_fields:
            places += [
                (str(data_source.at(name).file), data_source.at(name).line),
                (getattr(data_source, name), None),
            ]
    return is_unread and (found.file, found.line) in places


def _has_loss(job: Job) -> bool:
    """If its training net is faulty, whether a layer is of a kind that could be one."""
    try:
        return bool(Graph(job, "train").losses)
    except InputError:
        return any(isinstance(layer, Loss) for layer in job.layers)


def _require_room(graph: Graph, wanted: "str | torch.device") -> None:
    """The workers may be spread over machines, so each is given one like this."""
    from netwright.data.datasets.sources import open_dataset
    from netwright.engine.devices import choose_device

    job, data_sources = graph.job, graph.job.data.of(graph.phase)
    device = choose_device(wanted, job.cluster)
    has_data = bool(data_sources and data_sources[0].source)
    if graph.phase == "train":
        try:
            require_memory(Footprint.of_training(graph, job.cluster.workers), device)
        except InputError as error:
            if has_data:
                raise
            require_memory(Footprint(graph), device)
            emit(replace(error.findings[0], severity="note"))  # it may be here only to be run
        return
    try:
        require_memory(footprint := Footprint(graph), device)
    except InputError:
        if not has_data:
            raise
        records = len(
            open_dataset(data_sources[0], job.classes, job.path_map)
        )  # they may not fill a batch
        require_memory(footprint, device, min(records, footprint.batch))


def _note_start(start: InitialWeights) -> None:
    """What `train` would say. Weights that are fully trained are no fault until it is asked to."""
    job = start.model.job
    start.tell_untrained()
    last = job.solver.steps
    if job.solver.first_step is None and start.step and last is not None and start.step >= last:
        message = (
            f"its counter stands at step {start.step} and the job ends at {last}, so training "
            "from it takes --fine-tune"
        )
        note("nothing-to-train", message, Location(job.weights[-1]))


def quick_check(
    model: Model,
    engine: "Engine",
    provider: "BatchProvider",
    *,
    loaded: Collection[str],
    position: int = 0,
) -> list[Finding]:
    """What a run looks at first. Only what is certainly wrong is an error.

    Values that are not finite are left to the guard, and a record that cannot be read raises as
    it would in the first step.
    """
    from netwright.diagnose import probing

    if engine.device.type == "meta":
        return []
    graph = model.graph("train")
    found = [*check_batches(graph), *check_statistics(graph, probing.reader(engine), loaded)]
    if trace := probing.live_trace(graph, engine, provider, position):
        found += probing.probe(trace, None, loaded=loaded, explained=_has_error(found))
    for data_source in (data_source for data_source in provider.data_sources if data_source.source):
        found += check_order(graph, data_source, provider.dataset(data_source))
    return [
        replace(each, severity="warning") if each.code in _UNCERTAIN else each for each in found
    ]


def probe_live(
    model: Model, engine: "Engine", provider: "BatchProvider", *, position: int
) -> list[Finding]:
    """Why a net that is being trained might learn nothing: warnings, or nothing at all."""
    from netwright.diagnose import probing

    graph = model.graph("train")
    found = list(check_batches(graph))
    if trace := probing.live_trace(graph, engine, provider, position):
        twin = probing.twin_of(engine)
        found += probing.probe(trace, twin, loaded=model.parameters, explained=bool(found))
    return [replace(each, severity="warning") for each in found if each.severity != "note"]


def _has_error(findings: Iterable[Finding]) -> bool:
    return any(each.severity == "error" for each in findings)
