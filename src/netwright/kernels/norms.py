"""The squared norms of many tensors, in one call and one pass over memory."""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types

from netwright.kernels.jit import Array, inner, instruction
from netwright.kernels.threads import Kernel
from netwright.kernels.vectors import LANES, Floats, load, load_first, multiply_add, splat, store

_PARTS = 16
"""Fixed, so that the sums do not depend on the number of threads."""


class _Squares(NamedTuple):
    tensors: int
    spans: int
    """The address of two int64 for each tensor: its address and its length."""
    sums: Floats
    """Parts x tensors x lanes."""


@instruction
def _int64_at(typing: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(builder.inttoptr(arguments[0], ir.IntType(64).as_pointer()))

    return types.int64(address), emit


@inner
def _sum_of_squares(floats: Floats, count: int) -> Any:
    """Sum four runs side by side, which one core fetches from memory faster than one."""
    run = count // (4 * LANES) * LANES
    total = splat(np.float32(0), LANES)
    for at in range(0, run, LANES):
        a, b = load(floats, at, LANES), load(floats, at + run, LANES)
        c, d = load(floats, at + 2 * run, LANES), load(floats, at + 3 * run, LANES)
        total += multiply_add(a, a, b * b) + multiply_add(c, c, d * d)
    for at in range(4 * run, count, LANES):
        rest = load_first(floats, at, LANES, count - at)
        total = multiply_add(rest, rest, total)
    return total


@Kernel
def _squares(task: _Squares, part: int, room: Floats) -> None:
    for tensor in range(task.tensors):
        span = task.spans + 16 * tensor
        floats, count = _int64_at(span), _int64_at(span + 8)
        start, stop = part * count // _PARTS, (part + 1) * count // _PARTS
        total = _sum_of_squares(floats + 4 * start, stop - start)
        store(task.sums, (part * task.tensors + tensor) * LANES, total)


def squares(spans: list[tuple[int, int]]) -> Array:
    """Return the sum of squares of each float32 tensor, given by its address and its length."""
    table = np.array(spans, np.int64)
    sums = np.empty((_PARTS, len(spans), LANES), np.float32)
    _squares(_Squares(len(spans), table.ctypes.data, sums.ctypes.data), _PARTS)
    totals: Array = sums.sum((0, 2), np.float64)
    return totals
