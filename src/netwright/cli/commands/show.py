"""The `show` command, which lists a net's layers."""

import math
from dataclasses import dataclass
from pathlib import Path

from netwright.cli.opening import graph_of, model_of
from netwright.cli.options import CommonOptions
from netwright.cli.output import Output
from netwright.cli.results import Result, inline
from netwright.io.memory_limit import size_text
from netwright.model.footprint import BYTES_PER_VALUE
from netwright.report.outline import Outline, Row, outline, rows
from netwright.spec.types import Phase

_COLUMNS = ["layer", "type", "from", "output", ">parameters", ">multiply-adds"]


@dataclass(frozen=True)
class Memory:
    """The bytes that a net's weights take, and those of one batch's inputs and layer outputs."""

    weights: int
    outputs: int


@dataclass(kw_only=True)
class ShowResult(Result):
    """A net's layers and totals, and the memory that it takes."""

    net: Outline = inline()
    bytes: Memory


def show(output: Output, path: Path, phase: Phase | None, common: CommonOptions) -> ShowResult:
    """Print a row for each input and layer of a net, and then the totals."""
    graph = graph_of(model_of(path, common, phase=phase), phase)
    net = outline(graph)
    values = [*graph.sources, *(value for node in graph.nodes for value in node.outputs)]
    memory = Memory(
        weights=net["parameters"] * BYTES_PER_VALUE,
        outputs=sum(math.prod(value.shape) for value in values) * BYTES_PER_VALUE,
    )

    output.say(f"{graph.job.name}, the {graph.phase} net\n", "bold")
    output.table(_COLUMNS, map(_cells, rows(net)))
    output.say(f"\n{net['parameters']:,} parameters, {size_text(memory.weights)}")
    output.say(
        f"One batch: {net['multiply_adds']:,} multiply-adds, {size_text(memory.outputs)} of outputs"
    )
    return ShowResult(net=net, bytes=memory)


def _cells(row: Row) -> list[str]:
    counts = (f"{count:,}" if count else "" for count in (row.parameters, row.multiply_adds))
    return [row.name, row.kind, row.sources, row.shapes, *counts]
