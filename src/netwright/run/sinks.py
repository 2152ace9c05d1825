"""The files of a net's `write` layers."""

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from netwright.data.outputs import Sink
from netwright.engine.engine import as_array
from netwright.run.destinations import destination
from netwright.spec.graph import Graph, Node, Value
from netwright.spec.layers.routing import Write


class Sinks:
    """Layers that name one file share it, whichever phases they are part of.

    All workers need the values, but only one `writes`. `moved` is the caller's own `--map`.
    """

    def __init__(
        self, *, enabled: bool, writes: bool = True, moved: Mapping[str, str] = {}
    ) -> None:
        self._enabled, self._writes, self._moved = enabled, writes, moved
        self._files: dict[Path, Sink] = {}
        self._of_graphs: dict[Graph, dict[Node, Sink]] = {}

    def values(self, graph: Graph) -> list[Value]:
        """Those that `add` needs."""
        return [value for node in self._sinks(graph) for value in node.inputs]

    def add(self, graph: Graph, values: Mapping[Value, Tensor]) -> None:
        for node, sink in self._sinks(graph).items() if self._writes else ():
            sink.add(*(as_array(values[value]) for value in node.inputs))

    def _sinks(self, graph: Graph) -> dict[Node, Sink]:
        if graph not in self._of_graphs:
            sinks = {}
            for node in graph.nodes:
                if self._enabled and isinstance(node.layer, Write):
                    path = destination(node.layer, graph.job, self._moved)
                    sinks[node] = self._files.setdefault(path, Sink(node.layer, path))
            self._of_graphs[graph] = sinks
        return self._of_graphs[graph]
