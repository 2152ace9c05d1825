"""`show`."""

import math
from pathlib import Path
from typing import Any

from netwright.cli.opening import graph_of, model_of
from netwright.cli.options import Common
from netwright.cli.output import Output
from netwright.run.memory import BYTES_PER_VALUE, size_text
from netwright.spec.graph import Graph, Node
from netwright.spec.types import Phase, shape_text


def show(output: Output, path: Path, phase: Phase | None, common: Common) -> None:
    graph = graph_of(model_of(path, common, phase=phase), phase)
    layers = [_facts(node, graph) for node in graph.nodes]
    parameters = sum(math.prod(parameter.shape) for parameter in graph.parameters.values())
    multiply_adds = sum(layer["multiply_adds"] for layer in layers)
    values = [*graph.sources, *(value for node in graph.nodes for value in node.outputs)]
    memory = {
        "weights": parameters * BYTES_PER_VALUE,
        "outputs": sum(math.prod(value.shape) for value in values) * BYTES_PER_VALUE,
    }
    output.results.update(
        phase=graph.phase,
        inputs={value.name: value.shape for value in graph.sources},
        layers=layers,
        parameters=parameters,
        multiply_adds=multiply_adds,
        bytes=memory,
    )

    output.say(f"{graph.job.name}, the {graph.phase} net\n", "bold")
    rows = [[value.name, "input", "", shape_text(value.shape), "", ""] for value in graph.sources]
    before = [value.name for value in graph.sources][:1]
    for layer in layers:
        inputs = "" if layer["from"] == before else ", ".join(layer["from"])
        shapes = ", ".join(map(shape_text, layer["outputs"].values()))
        counts = (
            f"{layer[key]:,}" if layer[key] else "" for key in ("parameters", "multiply_adds")
        )
        rows.append([layer["name"], layer["type"], inputs, shapes, *counts])
        before = list(layer["outputs"])
    output.table(["layer", "type", "from", "output", ">parameters", ">multiply-adds"], rows)
    output.say(f"\n{parameters:,} parameters, {size_text(memory['weights'])}")
    output.say(
        f"One batch: {multiply_adds:,} multiply-adds, {size_text(memory['outputs'])} of outputs"
    )


def _facts(node: Node, graph: Graph) -> dict[str, Any]:
    layer = node.layer
    owned = (graph.parameters[name] for name in dict.fromkeys(node.params.values()))
    return {
        "name": layer.name,
        "type": layer.kind,
        "line": layer.at().line,
        "from": [value.name for value in node.inputs],
        "outputs": {value.name: value.shape for value in node.outputs},
        "parameters": sum(math.prod(each.shape) for each in owned if each.layer is layer),
        "multiply_adds": layer.multiply_adds([value.shape for value in node.inputs]),
    }
