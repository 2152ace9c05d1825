"""Cutting a large batch into portions whose values stay in the CPU's cache."""

import math
from collections.abc import Mapping, Sequence

from netwright.spec.graph import Node, Value
from netwright.spec.layers import activation, binary, linear, normalization, pooling
from netwright.spec.types import Shape

VALUES_AT_ONCE = 2_000_000
_FAMILIES = {family.__name__ for family in (activation, binary, linear, normalization, pooling)}
_OTHERS = {"add", "concat", "dropout", "flatten", "identity", "pad", "scale", "upsample"}


def portion(nodes: Sequence[Node], shapes: Mapping[Value, Shape]) -> int | None:
    """How many samples to run at a time, or None if the batch has to stay whole."""
    batches = {shape[:1] for shape in shapes.values()}
    if len(batches) != 1 or () in batches or not all(map(_treats_samples_apart, nodes)):
        return None
    return max(VALUES_AT_ONCE // max(math.prod(shape[1:]) for shape in shapes.values()), 1)


def _treats_samples_apart(node: Node) -> bool:
    layer = node.layer
    is_known = type(layer).__module__ in _FAMILIES or layer.kind in _OTHERS
    if not is_known or layer.kind == "variable" or layer.acts_as == "train":
        return False
    axis, rank = getattr(layer, "axis", None), len(node.inputs[0].shape)
    has_second = len(node.inputs) > 1 and layer.kind not in ("add", "concat")
    return not has_second and axis not in (0, -rank)
