"""`show`."""

import math
from pathlib import Path

from netwright.cli.opening import graph_of, model_of
from netwright.cli.options import Common
from netwright.cli.output import Output
from netwright.io.memory_limit import size_text
from netwright.model.footprint import BYTES_PER_VALUE
from netwright.report.outline import Row, outline, rows
from netwright.spec.types import Phase


def show(output: Output, path: Path, phase: Phase | None, common: Common) -> None:
    graph = graph_of(model_of(path, common, phase=phase), phase)
    net = outline(graph)
    parameters, multiply_adds = net["parameters"], net["multiply_adds"]
    values = [*graph.sources, *(value for node in graph.nodes for value in node.outputs)]
    memory = {
        "weights": parameters * BYTES_PER_VALUE,
        "outputs": sum(math.prod(value.shape) for value in values) * BYTES_PER_VALUE,
    }
    output.results.update(net, bytes=memory)

    output.say(f"{graph.job.name}, the {graph.phase} net\n", "bold")
    output.table(
        ["layer", "type", "from", "output", ">parameters", ">multiply-adds"],
        map(_cells, rows(net)),
    )
    output.say(f"\n{parameters:,} parameters, {size_text(memory['weights'])}")
    output.say(
        f"One batch: {multiply_adds:,} multiply-adds, {size_text(memory['outputs'])} of outputs"
    )


def _cells(row: Row) -> list[str]:
    counts = (f"{count:,}" if count else "" for count in (row.parameters, row.multiply_adds))
    return [row.name, row.kind, row.sources, row.shapes, *counts]
