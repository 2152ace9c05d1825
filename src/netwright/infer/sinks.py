"""The files of a net's `write` layers."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from netwright.data.datasets.writers import Sink
from netwright.infer.inputs import as_floats
from netwright.model.destinations import destination
from netwright.model.overwriting import real_path
from netwright.spec.graph import Graph, Node, Value
from netwright.spec.job import Job
from netwright.spec.layers.routing import Write
from netwright.spec.types import PHASES


class Sinks:
    """The open files of a job's `write` layers. Layers of any phases that name one file share it.

    All workers need the values, but only one is the writer. `path_map` is the caller's own, and
    `overwrite` lets a layer replace a file that is no earlier output.
    """

    def __init__(
        self,
        *,
        enabled: bool,
        is_writer: bool = True,
        path_map: Mapping[str, str] = {},
        overwrite: bool = False,
    ) -> None:
        self._enabled, self._is_writer = enabled, is_writer
        self._path_map, self._overwrite = path_map, overwrite
        self._files: dict[Path, Sink] = {}
        self._named: dict[str, Sink] = {}
        """The same sinks, by each path that a layer states."""
        self._of_graphs: dict[Graph, dict[Node, Sink]] = {}

    def prepare_run(self, job: Job) -> None:
        """Check the file of each layer that a run of the job will reach. Nothing is written."""
        reached = {"train", *(phase for phase in PHASES if job.data.of(phase))}
        for layer in job.layers if self._enabled else ():
            if isinstance(layer, Write) and (
                reached & {*layer.phases} or not job.data_sources("test")
            ):
                self._sink(layer, job)

    def values(self, graph: Graph) -> list[Value]:
        """Return the values that `add` needs."""
        return [value for node in self._sinks(graph) for value in node.inputs]

    def add(self, graph: Graph, values: Mapping[Value, Any]) -> None:
        """Write a batch, of arrays or of tensors."""
        for node, sink in self._sinks(graph).items() if self._is_writer else ():
            sink.add(*(as_floats(value.name, values[value]) for value in node.inputs))

    def counts(self) -> dict[str, int]:
        """Return how many samples the run has written to each path."""
        return {path: sink.count for path, sink in self._named.items()}

    def counts_in_files(self) -> dict[str, int]:
        """Return how many samples each file holds now."""
        return {path: sink.stored() for path, sink in self._named.items() if self._is_writer}

    def rewind(self, counts: Mapping[str, int]) -> None:
        """Go on from an earlier `counts`. The samples after those give way to the next batch."""
        for path, sink in self._named.items() if self._is_writer else ():
            sink.rewind(counts.get(path, 0))

    def _sinks(self, graph: Graph) -> dict[Node, Sink]:
        if graph not in self._of_graphs:
            self._of_graphs[graph] = {
                node: self._sink(node.layer, graph.job)
                for node in graph.nodes
                if self._enabled and isinstance(node.layer, Write)
            }
        return self._of_graphs[graph]

    def _sink(self, layer: Write, job: Job) -> Sink:
        if layer.path not in self._named:
            may_replace = self._overwrite or not self._is_writer
            path = destination(layer, job, self._path_map, overwrite=may_replace)
            self._named[layer.path] = self._files.setdefault(real_path(path), Sink(layer, path))
        return self._named[layer.path]
