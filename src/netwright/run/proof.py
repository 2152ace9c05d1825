"""Proving a conversion, by running the original and the copy on the same inputs."""

from pathlib import Path

import numpy as np

from netwright.run.net import Net
from netwright.run.samples import random_inputs
from netwright.spec.findings import InputError, Place, TrainingFault, finding
from netwright.spec.graph import Graph

TOLERANCE = 1e-4
_SAMPLES = 2


def prove(graph: Graph, original: Net, copy: Net, path: Path) -> float:
    """The largest relative error among the outputs of `graph`, which is the original's."""
    asked = graph.ends(scores=False)
    nodes, sources = graph.between((), asked)
    whole = random_inputs(graph, sources)
    arrays = {value: array[:_SAMPLES] for value, array in whole.items()}
    try:
        graph.check_shapes(nodes, {value: array.shape for value, array in arrays.items()})
    except InputError:  # the net depends on its batch size
        arrays = whole
    inputs, names = {v.name: array for v, array in arrays.items()}, [v.name for v in asked]
    wanted, got = original.predict(inputs, names), copy.predict(inputs, names)

    errors = [0.0]
    for name in names:
        want = wanted[name].astype(np.float64)
        errors.append(float(np.linalg.norm(got[name] - want) / (np.linalg.norm(want) or 1)))
        if not errors[-1] <= TOLERANCE:
            sound = np.isfinite(want).all()
            problem = f"is off by {errors[-1]:.2g}" if sound else "is not finite in the original"
            message = f"it was written, but is not proved: the output '{name}' {problem}"
            raise TrainingFault(finding("conversion-differs", message, Place(path)))
    return max(errors)
