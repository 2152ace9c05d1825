"""A net as plain data: what `show` prints, and what a run folder keeps for its report."""

import math
from typing import NamedTuple, TypedDict

from netwright.spec.graph import Graph, Node
from netwright.spec.types import Shape, shape_text

# `from` is a keyword.
LayerFacts = TypedDict(
    "LayerFacts",
    {
        "name": str,
        "type": str,
        "line": int | None,
        "from": list[str],
        "outputs": dict[str, Shape],
        "parameters": int,
        "multiply_adds": int,
    },
)


class Outline(TypedDict):
    """The inputs, layers and totals of one phase's net, as net.json stores them."""

    name: str
    file: str | None
    """The file that the layers' line numbers refer to."""
    phase: str
    inputs: dict[str, Shape]
    layers: list[LayerFacts]
    parameters: int
    multiply_adds: int


class Row(NamedTuple):
    """An input or a layer, as a table shows it."""

    name: str
    kind: str
    sources: str = ""
    """The names of its inputs, or nothing if it reads just the row above."""
    shapes: str = ""
    parameters: int = 0
    multiply_adds: int = 0
    line: int | None = None


def outline(graph: Graph) -> Outline:
    """Describe a graph as plain data."""
    layers = [_facts(node, graph) for node in graph.nodes]
    file = next((node.layer.at().file for node in graph.nodes), None)
    return Outline(
        name=graph.job.name,
        file=None if file is None else str(file),
        phase=graph.phase,
        inputs={value.name: value.shape for value in graph.sources},
        layers=layers,
        parameters=sum(math.prod(parameter.shape) for parameter in graph.parameters.values()),
        multiply_adds=sum(layer["multiply_adds"] for layer in layers),
    )


def rows(net: Outline) -> list[Row]:
    """Return a table with a row for each input and each layer."""
    table = [Row(name, "input", shapes=shape_text(shape)) for name, shape in net["inputs"].items()]
    above = list(net["inputs"])[:1]
    for layer in net["layers"]:
        sources = "" if layer["from"] == above else ", ".join(layer["from"])
        shapes = ", ".join(map(shape_text, layer["outputs"].values()))
        counts = int(layer["parameters"]), int(layer["multiply_adds"])
        table.append(Row(layer["name"], layer["type"], sources, shapes, *counts, layer["line"]))
        above = list(layer["outputs"])
    return table


def _facts(node: Node, graph: Graph) -> LayerFacts:
    layer = node.layer
    owned = (graph.parameters[name] for name in dict.fromkeys(node.params.values()))
    return {
        "name": layer.name,
        "type": layer.kind,
        "line": layer.at().line,
        "from": [value.name for value in node.inputs],
        "outputs": {value.name: value.shape for value in node.outputs},
        "parameters": sum(math.prod(each.shape) for each in owned if each.layer is layer),
        "multiply_adds": node.multiply_adds,
    }
