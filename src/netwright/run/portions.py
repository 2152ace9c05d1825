"""Cutting a large batch into portions whose values stay in the CPU's cache."""

import math
from collections.abc import Mapping, Sequence

from netwright.spec.findings import InputError
from netwright.spec.graph import Node, Value
from netwright.spec.types import Shape

VALUES_AT_ONCE = 2_000_000


def portion(nodes: Sequence[Node], shapes: Mapping[Value, Shape]) -> int | None:
    """How many samples to run at a time, or None if the batch is to stay whole."""
    batches = {shape[:1] for shape in shapes.values()}
    if len(batches) != 1 or () in batches:
        return None
    (batch,) = batches.pop()
    size = max(VALUES_AT_ONCE // max(math.prod(shape[1:]) for shape in shapes.values()), 1)
    if size >= batch:
        return None
    # A larger batch too: an axis of length 1, or of the batch's own length, may fit by chance.
    sizes = {size, batch % size or size, batch + 1}
    return size if all(_treats_samples_apart(node, shapes, sizes) for node in nodes) else None


def _treats_samples_apart(node: Node, shapes: Mapping[Value, Shape], sizes: set[int]) -> bool:
    """Most ways to mix samples show in the shape rule, at one of these batch sizes."""
    layer = node.layer
    if layer.acts_as == "train" or layer.mixes_samples([shapes[value] for value in node.inputs]):
        return False
    for size in sizes:
        inputs = [(size, *shapes[value][1:]) for value in node.inputs]
        try:
            outputs, slots = layer.shapes(inputs), layer.slots(inputs)
        except InputError:
            return False
        if outputs != [(size, *shapes[value][1:]) for value in node.outputs]:
            return False
        if any(slots[role].shape != slot.shape for role, slot in node.slots.items()):
            return False
    return True
