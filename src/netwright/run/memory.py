"""Refusing a net that cannot fit in memory, before the allocation that would end the process."""

import contextlib
import functools
import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from netwright.spec.findings import Place, refusal
from netwright.spec.graph import Node, Parameter, Value
from netwright.spec.layers import Layer
from netwright.spec.types import Shape, shape_text

BYTES_PER_VALUE = 4
_BYTES_PER_WORKER = 250_000_000
_CONTAINER_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"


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


def require_room_for_all(nodes: Iterable[Node], share: float) -> None:
    """For a pass that keeps every output, with this share of the declared batch."""
    outputs = [(math.prod(v.shape), v.shape, node.layer) for node in nodes for v in node.outputs]
    if outputs:
        _, shape, layer = max(outputs, key=lambda output: output[0])
        _require_room(int(share * sum(output[0] for output in outputs)), layer, "output", shape)


def require_room_for_workers(count: int, place: Place) -> None:
    if (needed := count * _BYTES_PER_WORKER) > (memory := _memory()):
        message = (
            f"{count} workers need at least {size_text(needed)}, "
            f"and this machine has {size_text(memory)}"
        )
        fix = "give --workers with fewer, or spread them over machines with torchrun"
        raise refusal("too-large", message, place, fix=fix)


@functools.cache
def _memory() -> float:
    """The machine's, or its container's if that is less."""
    if not hasattr(os, "sysconf"):
        return math.inf
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for file in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # without a limit it holds a word
            limits.append(int(Path(file).read_text()))
    return min(limits)


def _require_room(values: int, layer: Layer, tensor: str, shape: Shape) -> None:
    if (needed := values * BYTES_PER_VALUE) > (memory := _memory()):
        raise layer.fault(
            "too-large",
            f"with its {tensor} of {shape_text(shape)} the net needs {size_text(needed)}, "
            f"and this machine has {size_text(memory)}",
        )
