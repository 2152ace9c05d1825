"""Inputs for a look at a net: made-up ones, and the real ones as its first weights meet them."""

from collections.abc import Iterable

import numpy as np
import torch

from netwright.engine.call import Pass
from netwright.engine.engine import Engine, as_array
from netwright.run.feeding import Feeder
from netwright.spec.graph import Graph, Value
from netwright.spec.layers.random import Crop
from netwright.spec.types import Array
from netwright.tasks.classes import index_limits


def random_inputs(
    graph: Graph, values: Iterable[Value], most: int | None = None
) -> dict[Value, Array]:
    """With the declared shapes, but no more than `most` samples."""
    shapes = {v: (*(min(n, most or n) for n in v.shape[:1]), *v.shape[1:]) for v in values}
    random, limits = np.random.default_rng(0), index_limits(graph.nodes, shapes)
    return {
        value: random.integers(limits[value].entries, size=shape)
        if value in limits
        else random.standard_normal(shape, np.float32)
        for value, shape in shapes.items()
    }


def first_batch(graph: Graph) -> tuple[Array, Array | None]:
    """The first feed's first batch, through any crop layer that reads it, and its labels."""
    engine = Engine({}, {}, "reference", torch.device("cpu"))
    feeder = Feeder(graph, engine)
    feeder.records()
    feed = feeder.feeds[0]
    asked = [graph.fed(name) for name in feed.output_shapes()]
    fed = feeder.take(asked, 0)
    for node in graph.nodes:
        if isinstance(node.layer, Crop) and node.inputs[0] is asked[0]:
            asked[0] = node.outputs[0]
    during = Pass(training=graph.phase == "train", seed=graph.job.solver.seed)
    values, *labels = map(as_array, engine.forward(graph, fed, asked, during))
    return values, labels[0] if labels else None
