"""Refusing a net that cannot fit in memory, before the allocation that would end the process."""

import math
import os
from collections.abc import Iterable, Mapping

from netwright.spec.graph import Node, Parameter, Value
from netwright.spec.layers import Layer
from netwright.spec.types import Shape, shape_text

BYTES_PER_VALUE = 4


def size_text(size: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def require_room_for_weights(parameters: list[Parameter]) -> None:
    if parameters:
        largest = max(parameters, key=lambda parameter: math.prod(parameter.shape))
        total = sum(math.prod(parameter.shape) for parameter in parameters)
        _require_room(total, largest.layer, largest.role, largest.shape)


def require_room_for_outputs(nodes: Iterable[Node], shapes: Mapping[Value, Shape] = {}) -> None:
    """With these shapes in place of the declared ones."""
    for node in nodes:
        for shape in (shapes.get(value, value.shape) for value in node.outputs):
            _require_room(math.prod(shape), node.layer, "output", shape)


def _require_room(values: int, layer: Layer, tensor: str, shape: Shape) -> None:
    if not hasattr(os, "sysconf"):
        return
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if (needed := values * BYTES_PER_VALUE) > memory:
        raise layer.fault(
            "too-large",
            f"with its {tensor} of {shape_text(shape)} the net needs {size_text(needed)}, "
            f"and this machine has {size_text(memory)}",
        )
