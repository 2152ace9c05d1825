"""The probes of a net: the samples that they get, and their order."""

import math
from collections.abc import Callable, Collection, Iterator

import numpy as np
import torch

from netwright.diagnose.checks import derivatives, neighbours, ranges, reach, signal
from netwright.diagnose.checks.fast_paths import check_fast_paths
from netwright.diagnose.checks.normalization import check_statistics
from netwright.diagnose.checks.overfitting import check_overfitting
from netwright.diagnose.checks.trace import Trace
from netwright.engine.devices import choose_device
from netwright.engine.engine import Engine, as_array
from netwright.findings import Finding, FindingsError, InputError
from netwright.infer.batch_provider import BatchProvider, Fed
from netwright.model.memory import require_memory_for_all
from netwright.model.opening import Model
from netwright.model.weights import InitialWeights
from netwright.spec.graph import Graph
from netwright.spec.layers.normalization import BatchNorm
from netwright.spec.layers.plugin import Plugin
from netwright.spec.params import Init
from netwright.spec.types import PHASES, Array, Arrays
from netwright.tasks.classes import index_limits

SAMPLES = 8
_MOST_VALUES = 100_000_000
_QUICK_MULTIPLY_ADDS = 2_000_000_000


class Probing:
    """All probes of one net. Without a `start`, its weights were refused."""

    def __init__(
        self,
        model: Model,
        start: InitialWeights | None,
        graph: Graph,
        engine: str,
        device: str | torch.device,
    ) -> None:
        self._model, self._graph, self._loaded = model, graph, set(start.loaded if start else ())
        self._own_weights = start is not None and (graph.phase == "train" or bool(start.loaded))
        arrays = (start or InitialWeights(model)).arrays()
        arrays = arrays if self._own_weights else _stand_ins(model, arrays)
        self._engine = Engine(
            model.parameters, arrays, engine, choose_device(device, model.job.cluster)
        )
        self.unread: FindingsError | None = None
        """Why the job's data gave no samples."""
        self.description = "the net"

    def findings(self, *, explained: bool, deep: bool) -> Iterator[Finding]:
        graph, engine, loaded = self._graph, self._engine, self._loaded
        found = list(check_statistics(graph, reader(engine), loaded) if self._own_weights else ())
        yield from found  # now, since a plugin may raise in the trace
        trace = self._trace(graph)
        origin = "real" if trace.real else "made-up"
        self.description = f"the {graph.phase} net on {trace.samples} {origin} samples"
        self.description += "" if self._own_weights or not graph.parameters else " and weights"
        explained = explained or any(each.severity == "error" for each in found)
        found += probe(
            trace, engine, loaded=loaded, own_weights=self._own_weights, explained=explained
        )
        yield from found
        yield from self._of_other_plugins()
        is_sound = all(each.severity != "error" for each in found) and not explained
        if deep and is_sound and self._own_weights and trace.real and trace.gradients:
            self.description += ", which it was to learn by heart"
            yield from check_overfitting(trace, engine)

    def _of_other_plugins(self) -> Iterator[Finding]:
        """Those of another phase's net alone, as its own pre-processing is."""
        job = self._model.job
        seen = {layer.name for layer in job.layers if self._graph.phase in layer.phases}
        for phase in filter(job.data.of, PHASES):
            plugins = (each for each in job.layers if isinstance(each, Plugin))
            if names := {each.name for each in plugins if phase in each.phases} - seen:
                trace, seen = self._trace(self._model.graph(phase)), seen | names
                found = probe(trace, self._engine, loaded=(), own_weights=False)
                yield from (each for each in found if each.layer in names)

    def _trace(self, graph: Graph) -> Trace:
        count, fed = sample_count(graph), None
        require_memory_for_all(graph.nodes, count / _batch(graph))
        if graph.sources and _has_data(graph):
            try:
                fed = real_samples(graph, BatchProvider(graph, self._engine), count)
            except FindingsError as error:
                self.unread = error
        return Trace(graph, self._engine.tensors, fed or made_up_samples(graph, count), bool(fed))


def _stand_ins(model: Model, arrays: Arrays) -> Arrays:
    """Weights under which every layer has something to do, for a file that states none."""
    random, changed = np.random.default_rng(0), dict(arrays)
    for name, own in model.parameters.items():
        if own.role == "weight" and len(own.shape) > 1:
            changed[name] = Init(type="normal", fan="columns").draw(own.shape, random)
        elif isinstance(own.layer, BatchNorm) and own.role in ("variance", "count"):
            changed[name] = np.ones(own.shape, np.float32)
    return changed


def live_trace(
    graph: Graph, engine: Engine, provider: BatchProvider, position: int
) -> Trace | None:
    """On the samples that a run reads next. None if it has none, or a value is not finite."""
    if engine.device.type == "meta" or not _has_data(graph):
        return None
    fed = real_samples(graph, provider, sample_count(graph, quick=True), position)
    trace = Trace(graph, engine.tensors, fed, bool(fed))
    return trace if trace.is_finite() else None


def _has_data(graph: Graph) -> bool:
    return all(data_source and data_source.source for data_source in graph.sources.values())


def twin_of(engine: Engine) -> Engine:
    """A copy in float32, with plans of its own."""
    kind = "tuned" if engine.tuned else "reference"
    return Engine(engine.parameters, engine.arrays(), kind, engine.device)


def reader(engine: Engine) -> Callable[[str], Array]:
    return lambda name: as_array(engine.tensors[name])


def sample_count(graph: Graph, *, quick: bool = False) -> int:
    """Fewer for a net whose values would take much memory, or in the quick part much time."""
    batch = _batch(graph)
    values = sum(math.prod(value.shape) for node in graph.nodes for value in node.outputs)
    count = min(SAMPLES, _MOST_VALUES * batch // max(values, 1))
    if quick:
        work = sum(n.layer.multiply_adds([value.shape for value in n.inputs]) for n in graph.nodes)
        count = min(count, _QUICK_MULTIPLY_ADDS * batch // max(work, 1))
    count = max(count, 2)
    return count if _takes(graph, count) else batch


def _batch(graph: Graph) -> int:
    return next((value.shape[0] for value in graph.sources if value.shape), 1)


def _takes(graph: Graph, count: int) -> bool:
    """A net that slices or reshapes its batch may need it whole."""
    if len({value.shape[:1] for value in graph.sources}) != 1:
        return False
    try:
        graph.check_shapes(graph.nodes, {v: (count, *v.shape[1:]) for v in graph.sources})
    except InputError:
        return False
    return all(value.shape for value in graph.sources)


def real_samples(graph: Graph, provider: BatchProvider, count: int, position: int = 0) -> Fed:
    """Those from a position on, out of several batches if the job's are smaller."""
    end = position + count
    parts = [provider.take(graph.sources, at, end) for at in range(position, end, provider.batch)]
    if any(part[v].shape[1:] != x.shape[1:] for part in parts for v, x in parts[0].items()):
        return parts[0]
    return {value: torch.cat([part[value] for part in parts]) for value in graph.sources}


def made_up_samples(graph: Graph, count: int) -> Fed:
    """Noise; for labels, classes or else zeros."""
    takes = _takes(graph, count)
    shapes = {v: (count, *v.shape[1:]) if takes else v.shape for v in graph.sources}
    random, limits = np.random.default_rng(0), index_limits(graph.nodes, shapes)
    read = {v for n in graph.nodes for v in (n.inputs[:1] if n.is_score else n.inputs)}
    arrays = {
        value: random.integers(limits[value].entries, size=shape)
        if value in limits
        else random.standard_normal(shape) * (value in read)
        for value, shape in shapes.items()
    }
    return {value: torch.tensor(array, dtype=torch.float32) for value, array in arrays.items()}


@torch.no_grad()
def probe(
    trace: Trace,
    engine: Engine | None,
    *,
    loaded: Collection[str],
    own_weights: bool = True,
    explained: bool = False,
) -> list[Finding]:
    """Without an engine, the quick probes alone.

    `own_weights` is false where they stand in for absent ones, and `explained` says that a
    fault is known which would also cut the signal off.
    """
    found = [] if trace.is_finite() else list(ranges.check_finite(trace))
    if trace.spoilt():
        return found
    found += neighbours.check_neighbours(trace)
    if own_weights:
        explained = explained or any(each.code == "samples-lost" for each in found)
        found += _of_weights(trace, loaded, explained)
    found += derivatives.check_derivatives(trace, built_in=engine is not None)
    return found + list(check_fast_paths(trace, engine) if engine else ())


def _of_weights(trace: Trace, loaded: Collection[str], explained: bool) -> Iterator[Finding]:
    """What follows from a lost signal is left unsaid."""
    lost = [] if explained else list(signal.check_signal(trace))
    dead = list(signal.check_units(trace)) if trace.real and trace.training else []
    yield from lost
    yield from (each for each in dead if each.layer in {own.layer for own in lost} or not lost)
    is_cut = explained or bool(lost or dead)
    if trace.has_gradients:
        yield from reach.check_losses(trace)
        yield from reach.check_reach(trace, zeros=trace.real and not is_cut)
    if trace.real:
        yield from signal.check_inputs(trace)
        yield from signal.check_first_loss(trace, loaded) if trace.training else ()
        yield from ranges.check_half(trace) if not is_cut else ()
