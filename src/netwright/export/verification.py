"""Proving a conversion, by running the original and the copy on the same inputs."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch

from netwright.engine.call import Pass
from netwright.engine.engine import Engine, as_array
from netwright.findings import InputError, TrainingFault, finding
from netwright.model.random_inputs import random_inputs
from netwright.model.subgraph import Subgraph
from netwright.spec.graph import Graph, Node, Value
from netwright.spec.types import Array, Arrays

TOLERANCE = 1e-4
Values = dict[Value, Array]
Runner = Callable[[Mapping[Value, Array], Sequence[Value]], Values]


def reference(graph: Graph, arrays: Arrays) -> Runner:
    """Runs any part of a net on the reference engine."""
    engine = Engine(graph.parameters, arrays, "reference", torch.device("cpu"))

    @torch.no_grad()
    def run(inputs: Mapping[Value, Array], asked: Sequence[Value]) -> Values:
        fed = {value: engine.tensor(array) for value, array in inputs.items()}
        outputs = engine.forward(graph, fed, asked, Pass())
        return dict(zip(asked, map(as_array, outputs), strict=True))

    return run


def trial_inputs(subgraph: Subgraph, samples: int = 2) -> Values:
    """Random ones, with no more than a few samples if the net allows that."""
    if any(node.layer.mixes_samples([x.shape for x in node.inputs]) for node in subgraph.nodes):
        return random_inputs(subgraph.graph, subgraph.inputs)
    few = random_inputs(subgraph.graph, subgraph.inputs, samples)
    try:
        subgraph.graph.check_shapes(
            subgraph.nodes, {value: array.shape for value, array in few.items()}
        )
    except InputError:
        return random_inputs(subgraph.graph, subgraph.inputs)
    return few


def relative_error(got: Array, want: Array) -> float:
    """Where the original is not finite the copy must be the same, and that cannot be all over."""
    finite = np.isfinite(want)
    if got.shape != want.shape or not np.array_equal(got[~finite], want[~finite], equal_nan=True):
        return np.inf
    exact = want[finite].astype(np.float64)
    error = np.linalg.norm(got[finite] - exact) / (np.linalg.norm(exact) or 1)
    return float(error) if np.isfinite(error) and (finite.any() or not want.size) else np.inf


def mismatch(node: Node, error: float, outcome: str) -> TrainingFault:
    """The fault of the first layer that differs. `outcome` says what became of the file."""
    how = (
        f"by {error:.2g}, where {TOLERANCE:g} is allowed"
        if np.isfinite(error)
        else "in its shape, or is not finite"
    )
    message = f"{outcome}: this layer's output is the first to differ, {how}"
    return TrainingFault(
        finding("conversion-differs", message, node.layer.at(), layer=node.layer.name)
    )


def twins_of(graph: Graph, other: Graph) -> dict[Value, Value]:
    """The same values in a copy of a net, or in another phase's."""
    nodes, names = {node.layer.name: node for node in other.nodes}, other.shapes
    twins = {value: other.fed(value.name) for value in graph.sources if value.name in names}
    for node in (node for node in graph.nodes if node.layer.name in nodes):
        twins.update(zip(node.outputs, nodes[node.layer.name].outputs, strict=True))
    return twins


def verify_copy(
    subgraph: Subgraph, arrays: Arrays, copy: Graph, copied: Arrays, path: Path
) -> float:
    """The largest relative error of the outputs, for a copy that netwright itself can run."""
    inputs, twins = trial_inputs(subgraph), twins_of(subgraph.graph, copy)
    made = [value for node in subgraph.nodes for value in node.outputs]
    original, again = reference(subgraph.graph, arrays), reference(copy, copied)

    def errors(values: Sequence[Value]) -> dict[Value, float]:
        want = original(inputs, values)
        got = again({copy.fed(v.name): x for v, x in inputs.items()}, [twins[v] for v in values])
        return {value: relative_error(got[twins[value]], want[value]) for value in values}

    worst = max(errors([value for value in subgraph.asked if value in made]).values(), default=0)
    if worst > TOLERANCE:
        value, error = next(pair for pair in errors(made).items() if pair[1] > TOLERANCE)
        raise mismatch(subgraph.graph.producers[value], error, f"{path} is written but not proved")
    return worst
