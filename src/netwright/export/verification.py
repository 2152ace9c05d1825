"""Verifying a conversion, by running the original and the copy on the same inputs."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from netwright.findings import InputError, TrainingFault, finding
from netwright.infer.backends import pytorch
from netwright.model.random_inputs import random_inputs
from netwright.model.subgraph import Subgraph
from netwright.spec.graph import Graph, Node, Value
from netwright.spec.types import Array, Arrays

TOLERANCE = 1e-4
"""The largest relative error that a conversion may have."""
Values = dict[Value, Array]


class Reference:
    """A net on the reference engine, which computes any of its values from any others."""

    def __init__(self, graph: Graph, weights: Arrays) -> None:
        self._graph = graph
        self._engine = pytorch.reference_on_cpu(graph.parameters, weights)

    def __call__(self, inputs: Mapping[Value, Array], outputs: Sequence[Value]) -> Values:
        return dict(zip(outputs, self._engine.infer(self._graph, inputs, outputs), strict=True))


def verify_copy(
    subgraph: Subgraph, weights: Arrays, copy: Graph, copied_weights: Arrays, path: Path
) -> float:
    """Return the largest relative error of an output, for a copy that netwright itself can run.

    Raises TrainingFault with the first layer that differs, if an output does.
    """
    inputs = trial_inputs(subgraph)
    copied_inputs = {copy.input_value(value.name): array for value, array in inputs.items()}
    twins = twins_of(subgraph.graph, copy)
    run_original = Reference(subgraph.graph, weights)
    run_copy = Reference(copy, copied_weights)

    def errors(values: Sequence[Value]) -> dict[Value, float]:
        want = run_original(inputs, values)
        got = run_copy(copied_inputs, [twins[value] for value in values])
        return {value: relative_error(got[twins[value]], want[value]) for value in values}

    computed = [value for node in subgraph.nodes for value in node.outputs]
    worst = max(errors([x for x in subgraph.outputs if x in computed]).values(), default=0)
    if worst > TOLERANCE:
        value, error = next(pair for pair in errors(computed).items() if pair[1] > TOLERANCE)
        outcome = f"{path} is written but not verified"
        raise mismatch(subgraph.graph.producers[value], error, outcome)
    return worst


def trial_inputs(subgraph: Subgraph, samples: int = 2) -> Values:
    """Draw random inputs, with no more than a few samples if the net allows that."""
    graph, nodes = subgraph.graph, subgraph.nodes
    if any(node.layer.mixes_samples([x.shape for x in node.inputs]) for node in nodes):
        return random_inputs(graph, subgraph.inputs)
    few = random_inputs(graph, subgraph.inputs, samples)
    try:
        graph.check_shapes(nodes, {value: array.shape for value, array in few.items()})
    except InputError:
        return random_inputs(graph, subgraph.inputs)
    return few


def relative_error(got: Array, want: Array) -> float:
    """Return ‖got - want‖ / ‖want‖, or infinity if the two cannot be compared.

    Where `want` is non-finite, `got` has to be the same, and that may not be everywhere.
    """
    finite = np.isfinite(want)
    if got.shape != want.shape or not np.array_equal(got[~finite], want[~finite], equal_nan=True):
        return np.inf
    exact = want[finite].astype(np.float64)
    error = np.linalg.norm(got[finite] - exact) / (np.linalg.norm(exact) or 1)
    return float(error) if np.isfinite(error) and (finite.any() or not want.size) else np.inf


def mismatch(node: Node, error: float, outcome: str) -> TrainingFault:
    """Return the fault of the first layer that differs. `outcome` says what became of the file."""
    how = "in its shape, or is not finite"
    if np.isfinite(error):
        how = f"by {error:.2g}, where {TOLERANCE:g} is allowed"
    message = f"{outcome}: this layer's output is the first to differ, {how}"
    layer = node.layer
    return TrainingFault(finding("conversion-differs", message, layer.at(), layer=layer.name))


def twins_of(graph: Graph, other: Graph) -> dict[Value, Value]:
    """Map each value to the same one in a copy of the net, or in another phase's net."""
    nodes = {node.layer.name: node for node in other.nodes}
    names = other.shapes
    twins = {value: other.input_value(value.name) for value in graph.sources if value.name in names}
    for node in graph.nodes:
        if twin := nodes.get(node.layer.name):
            twins.update(zip(node.outputs, twin.outputs, strict=True))
    return twins
