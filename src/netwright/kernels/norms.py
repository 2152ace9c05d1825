"""The squared norms of many tensors, in one call and one pass over memory."""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types

from netwright.kernels.jit import Array, inlined, instruction
from netwright.kernels.simd import LANES, FloatPtr, load, load_masked, multiply_add, splat, store
from netwright.kernels.threads import Kernel

_CHUNKS = 16
"""Sums are split into this many chunks, so that they do not depend on the number of threads."""


class _Args(NamedTuple):
    tensors: int
    spans: int
    """The address of a table with two int64 values for each tensor: its address and its length."""
    sums: FloatPtr
    """Receives the partial sums, as chunks x tensors x lanes."""


@instruction
def _int64_at(typing: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(builder.inttoptr(arguments[0], ir.IntType(64).as_pointer()))

    return types.int64(address), emit


@inlined
def _sum_of_squares(data: FloatPtr, count: int) -> Any:
    """Sum four streams side by side, which a core fetches from memory faster than one."""
    quarter = count // (4 * LANES) * LANES
    total = splat(np.float32(0), LANES)
    for at in range(0, quarter, LANES):
        a, b = load(data, at, LANES), load(data, at + quarter, LANES)
        c, d = load(data, at + 2 * quarter, LANES), load(data, at + 3 * quarter, LANES)
        total += multiply_add(a, a, b * b) + multiply_add(c, c, d * d)
    for at in range(4 * quarter, count, LANES):
        rest = load_masked(data, at, LANES, count - at)
        total = multiply_add(rest, rest, total)
    return total


@Kernel
def _partial_sums(args: _Args, chunk: int, scratch: FloatPtr) -> None:
    """Sum the squares in one chunk of every tensor."""
    for tensor in range(args.tensors):
        span = args.spans + 16 * tensor
        data = _int64_at(span)
        count = _int64_at(span + 8)
        start, stop = chunk * count // _CHUNKS, (chunk + 1) * count // _CHUNKS
        total = _sum_of_squares(data + 4 * start, stop - start)
        store(args.sums, (chunk * args.tensors + tensor) * LANES, total)


def squared_norms(spans: list[tuple[int, int]]) -> Array:
    """Return the sum of squares of each float32 tensor, given by its address and its length."""
    table = np.array(spans, np.int64)
    sums = np.empty((_CHUNKS, len(spans), LANES), np.float32)
    _partial_sums(_Args(len(spans), table.ctypes.data, sums.ctypes.data), _CHUNKS)
    totals: Array = sums.sum((0, 2), np.float64)
    return totals
