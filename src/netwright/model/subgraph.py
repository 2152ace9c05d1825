"""The part of a net that lies between some of its values."""

from collections.abc import Sequence
from typing import NamedTuple

from netwright.findings import input_error, listing
from netwright.model.opening import Model
from netwright.spec.data_source import Data
from netwright.spec.graph import Graph, Node, Value
from netwright.spec.layers import Layer
from netwright.spec.params import Param
from netwright.spec.types import PHASES, Arrays
from netwright.tasks.boxes import boxes_value


class Subgraph(NamedTuple):
    """The layers of a net that lie between some values."""

    graph: Graph
    fed: list[Value]
    sources: list[Value]
    """The net's own inputs that it needs, if nothing is fed."""
    nodes: list[Node]
    asked: list[Value]

    @classmethod
    def of(
        cls, graph: Graph, inputs: Sequence[str] | None, outputs: Sequence[str] | None
    ) -> "Subgraph":
        fed = list(map(graph.fed, _distinct(inputs)))
        asked = list(map(graph.asked, _distinct(outputs))) or graph.ends(scores=False)
        nodes, sources = graph.between(fed, asked)
        if not nodes:
            raise input_error("bad-value", "no layer lies between these inputs and outputs")
        if fed and sources:
            message = f"the outputs also need {listing(value.name for value in sources)}"
            raise input_error("missing-data", message, fix="add that to the inputs")
        return cls(graph, fed, sources, nodes, asked)

    @classmethod
    def exported(
        cls, graph: Graph, inputs: Sequence[str] | None, outputs: Sequence[str] | None
    ) -> "Subgraph":
        """The part that an ONNX file holds.

        A detector that names its raw maps as its outputs is exported with its boxes. Where nothing
        names the outputs the last comes first, since OpenCV's `forward()` gives a file's first.
        """
        boxes = boxes_value(graph) if graph.job.outputs and not inputs else None
        subgraph = cls.of(graph, inputs, outputs or ([boxes.name] if boxes else None))
        if outputs or graph.job.outputs:
            return subgraph
        return subgraph._replace(asked=[subgraph.asked[-1], *subgraph.asked[:-1]])

    @property
    def inputs(self) -> list[Value]:
        read = {value for node in self.nodes for value in node.inputs}.union(self.asked)
        return [value for value in (*self.fed, *self.sources) if value in read]


def _distinct(names: Sequence[str] | None) -> list[str]:
    return list(dict.fromkeys([names] if isinstance(names, str) else names or ()))


def cut(subgraph: Subgraph, arrays: Arrays | None) -> tuple[Model, Arrays | None]:
    """A part as a model of its own, with the arrays under its names."""
    graph, fed, sources, nodes, _ = subgraph
    kept = {node.layer.name for node in nodes}
    owners = {name: name for name, p in graph.parameters.items() if p.layer.name in kept}
    layers = tuple(_standing_alone(node, graph, owners) for node in nodes)
    data_sources = tuple(dict.fromkeys(filter(None, (graph.sources[value] for value in sources))))
    given = [*fed, *(value for value in sources if not graph.sources[value])]
    shapes = {value.name: value.shape for value in given}
    data = Data().but(**{graph.phase: data_sources})
    model = Model(graph.job.but(layers=layers, inputs=shapes, outputs=(), data=data), graph.phase)
    return model, arrays and {
        new: arrays[old].reshape(model.parameters[new].shape) for old, new in owners.items()
    }


def _standing_alone(node: Node, graph: Graph, owners: dict[str, str]) -> Layer:
    """A tensor whose owner is cut away passes to the first layer that shares it."""
    params = node.layer.settings_for(list(node.slots))
    for role, name in node.params.items():
        if name not in owners:
            owners[name] = f"{node.layer.name}.{role}"
            params[role] = graph.parameters[name].settings
        elif params[role].share:
            params[role] = params[role].but(share=owners[name])
    stated = {role: param for role, param in params.items() if param != Param()}
    return node.layer.but(phases=PHASES, params=stated)
