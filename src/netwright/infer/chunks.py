"""Cutting a large batch into chunks whose values stay in the CPU's cache."""

import math
from collections.abc import Mapping, Sequence

from netwright.spec.graph import Node, Value
from netwright.spec.types import Shape

VALUES_AT_ONCE = 2_000_000


def chunk_size(nodes: Sequence[Node], shapes: Mapping[Value, Shape]) -> int | None:
    """Return how many samples to run at a time, or None if the batch is to stay whole."""
    batches = {shape[:1] for shape in shapes.values()}
    if len(batches) != 1 or () in batches:
        return None
    (batch,) = batches.pop()
    size = max(VALUES_AT_ONCE // max(math.prod(shape[1:]) for shape in shapes.values()), 1)
    if size >= batch:
        return None
    sizes = size, batch % size or size
    samples_are_independent = all(
        node.layer.acts_as != "train" and node.is_per_sample(shapes, sizes) for node in nodes
    )
    return size if samples_are_independent else None
