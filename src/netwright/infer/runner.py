"""Forward passes of one net on the caller's arrays, from any number of threads."""

import functools
import itertools
import os
import threading
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from netwright.engine.call import Pass
from netwright.engine.engine import Engine
from netwright.findings import Finding
from netwright.infer.batch_provider import BatchProvider, Fed, require_indices
from netwright.infer.chunks import chunk_size
from netwright.model.footprint import Footprint
from netwright.model.memory import require_memory, samples_that_fit
from netwright.model.opening import Model
from netwright.model.weights import refuse_missing
from netwright.spec.graph import Graph, Node, Value
from netwright.spec.types import Array, Phase
from netwright.tasks.classes import IndexLimit, index_limits

_MAX_IMAGES_PER_BATCH = 64


class Runner:
    """A model with the engine that runs one of its nets.

    `missing` holds, by name, the error for each parameter that ought to have been loaded.
    """

    def __init__(
        self, model: Model, engine: Engine, phase: Phase, missing: Mapping[str, Finding] = {}
    ) -> None:
        self.model, self.engine, self.graph = model, engine, model.graph(phase)
        self.missing = dict(missing)
        self._stream = _Stream(self.graph, engine)
        self._passes = itertools.count()
        self._last_call: _CheckedCall | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_passes": next(self._passes), "_last_call": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _passes=itertools.count(state["_passes"]))

    def require_weights(self, nodes: Iterable[Node]) -> None:
        """Refuse these layers if a weights file was to supply one of them, and did not."""
        if missing := self.missing:
            names = (name for node in nodes for name in node.params.values())
            refuse_missing(missing[name] for name in names if name in missing)

    def checked(self, inputs: Mapping[str, ArrayLike]) -> dict[Value, Array]:
        """Return the caller's arrays as float32, by the values that they stand for."""
        return self._stream.provider.given(inputs)

    def last_values(self, inputs: Collection[Value]) -> list[Value]:
        """Return the net's results and its scores, less those that these inputs do not settle."""
        ends = self._ends
        return [value for value in ends if not self.graph.between(inputs, [value])[1]] or ends

    @functools.cached_property
    def _ends(self) -> list[Value]:
        graph = self.graph
        scores = (value for value in graph.ends(scores=True) if graph.producers[value].is_score)
        return list(dict.fromkeys([*graph.ends(scores=False), *scores]))

    @functools.cached_property
    def images_per_batch(self) -> int:
        """How many images to run at a time, within the memory limit."""
        graph = self.graph
        footprint = Footprint(graph, graph.between((), graph.ends(scores=False))[0])
        require_memory(footprint, self.engine.device, 1)
        return max(min(samples_that_fit(footprint, self.engine.device), _MAX_IMAGES_PER_BATCH), 1)

    def run(self, inputs: Mapping[Value, Array], outputs: Sequence[Value]) -> list[Array]:
        """Compute the outputs. Any other input that they need comes from the job's data."""
        graph = self.graph
        nodes, sources = graph.between(inputs, outputs)
        self.require_weights(nodes)
        call = self._check(inputs, outputs)
        require_indices(inputs, call.limits)
        from_data = self._stream.next_batch(sources) if sources else {}
        context = Pass(graph.phase == "train", graph.job.solver.seed, next(self._passes))

        def run(chunk: Mapping[Value, Array]) -> list[Array]:
            tensors = {value: self.engine.tensor(array) for value, array in chunk.items()}
            return self.engine.results(graph, tensors | from_data, outputs, context)

        size, batch = call.chunk_size, max((len(x) for x in inputs.values() if x.ndim), default=0)
        if size is None or size >= batch:
            return run(inputs)
        chunks = ({v: x[i : i + size] for v, x in inputs.items()} for i in range(0, batch, size))
        return list(map(np.concatenate, zip(*map(run, chunks), strict=True)))

    def _check(self, inputs: Mapping[Value, Array], outputs: Sequence[Value]) -> "_CheckedCall":
        """Check the shapes and the memory, unless the last call had the same."""
        shapes = {value: array.shape for value, array in inputs.items()}
        key, last = (*shapes.items(), *outputs), self._last_call
        if last and last.key == key:
            return last
        nodes, sources = self.graph.between(inputs, outputs)
        found = self.graph.check_shapes(nodes, shapes)
        may_chunk = self.engine.own_kernels and self.graph.phase != "train" and not sources
        size = chunk_size(nodes, found) if may_chunk else None
        footprint = Footprint(self.graph, nodes, found)
        require_memory(footprint, self.engine.device, size and min(size, footprint.batch))
        self._last_call = call = _CheckedCall(key, index_limits(nodes, shapes), size)
        return call


class _CheckedCall(NamedTuple):
    """What follows from the shapes of a call's inputs and from its outputs."""

    key: object
    limits: dict[Value, IndexLimit]
    chunk_size: int | None


class _Stream:
    """The job's own data, batch after batch. A copy or a forked child opens it again."""

    def __init__(self, graph: Graph, engine: Engine, position: int = 0) -> None:
        self._graph, self._engine, self._position = graph, engine, position
        self._open()

    def __reduce__(self) -> tuple[object, ...]:
        return _Stream, (self._graph, self._engine, self._position)

    def next_batch(self, sources: Sequence[Value]) -> Fed:
        if self._process != os.getpid():  # the loader's threads stayed in the parent
            self._open()
        with self._lock:
            batch = self.provider.take(sources, self._position)
            self._position += self.provider.batch
        return batch

    def _open(self) -> None:
        self.provider = BatchProvider(self._graph, self._engine)
        self._lock = threading.Lock()
        self._process = os.getpid()
