"""The squared norms of many tensors, in one call and one pass over memory."""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import prange, types
from numba.extending import intrinsic

from netwright.kernels.jit import Array, parallel, share

_PARTS = 16
"""Fixed, so that the sums do not depend on the number of threads."""


@intrinsic  # type: ignore[untyped-decorator]
def _floats_at(context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], ir.FloatType().as_pointer())

    return types.CPointer(types.float32)(address), generate


# Reordering the sum lets it be vectorised, and hides no NaN.
@numba.njit(fastmath={"reassoc", "contract"}, nogil=True)  # type: ignore[untyped-decorator]
def _sum_of_squares(values: Array) -> Any:
    """In four runs side by side, which one core fetches from memory faster than one."""
    n, total = len(values) // 4, np.float32(0)
    a, b, c, d = values[:n], values[n : 2 * n], values[2 * n : 3 * n], values[3 * n :]
    for i in range(n):
        total += (a[i] * a[i] + b[i] * b[i]) + (c[i] * c[i] + d[i] * d[i])
    for x in d[n:]:
        total += x * x
    return total


@parallel
def squares(spans: Array, sums: Array) -> None:
    """`spans` holds the address of each float32 tensor, and then the length of each."""
    count = len(sums)
    parts = np.empty((_PARTS, count))
    for part in prange(_PARTS):
        for i in range(count):
            own = share(np.int64(part), _PARTS, spans[count + i])
            values = numba.carray(_floats_at(spans[i]), spans[count + i])
            parts[part, i] = _sum_of_squares(values[own.start : own.stop])
    for i in range(count):
        total = 0.0
        for part in range(_PARTS):
            total += parts[part, i]
        sums[i] = total
