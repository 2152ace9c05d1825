"""The files of a net's `write` layers."""

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from netwright.data.outputs import Sink
from netwright.engine.engine import as_array
from netwright.formats.paths import Finder
from netwright.spec.graph import Graph, Value
from netwright.spec.layers.routing import Write


class Sinks:
    """Layers that name one file share it, whichever phases they are part of.

    All workers need the values, but only one `writes`.
    """

    def __init__(self, *, enabled: bool, writes: bool = True) -> None:
        self._enabled, self._writes = enabled, writes
        self._files: dict[Path, Sink] = {}

    def values(self, graph: Graph) -> list[Value]:
        """Those that `add` needs."""
        nodes = [node for node in graph.nodes if self._enabled and isinstance(node.layer, Write)]
        return [value for node in nodes for value in node.inputs]

    def add(self, graph: Graph, values: Mapping[Value, Tensor]) -> None:
        for node in graph.nodes:
            if self._enabled and self._writes and isinstance(node.layer, Write):
                path = Path(Finder(graph.job.path_map).mapped(node.layer.path))
                sink = self._files.setdefault(path, Sink(node.layer, path))
                sink.add(*(as_array(values[value]) for value in node.inputs))
