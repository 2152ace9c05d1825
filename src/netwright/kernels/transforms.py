"""Winograd's transforms, with their matrices as constants in the code.

A tile of a convolution's output is `Aᵀ[(G w Gᵀ) ⊙ (Bᵀ x B)]A` (Lavin and Gray, 2016). These are the
Toom-Cook matrices, which evaluate polynomials at fixed points and interpolate.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np

from netwright.kernels.jit import target
from netwright.kernels.jit.ir import loop
from netwright.kernels.jit.vectors import Pointer, Vector, multiply_add, vectors
from netwright.spec.types import Array

Operand = Literal["inputs", "filters", "outputs"]
BLOCK = 64
"""The most channels that are transformed at a time, which keeps the first pass's result in L1."""
SCRATCH = 8 * 8 * BLOCK
"""The number of floats in that result, for the largest tile."""
_POINTS = (0, 1, -1, 2, -2, 0.5, -0.5)  # and infinity


@functools.cache
def matrix(operand: Operand, side: int, kernel: int) -> Array:
    """Return `Bᵀ`, `G` or `Aᵀ`, for input tiles and kernels with these sides."""

    def evaluation(terms: int) -> Array:
        powers = np.vander(_POINTS[: side - 1], terms, increasing=True)
        return np.vstack([powers, np.eye(terms)[-1]])

    if operand == "outputs":
        return evaluation(side + 1 - kernel).T
    # Each row of Bᵀ is scaled to end in 1, which saves a multiplication, and G makes up for it.
    inputs = np.linalg.inv(evaluation(side)).T
    scales = np.array([[row[np.abs(row) > 1e-9][-1]] for row in inputs])
    scaled: Array = inputs / scales if operand == "inputs" else evaluation(kernel) * scales
    return scaled.round(12)


def transform(
    factors: Array,
    channels: int,
    tail: int,
    scratch: Pointer,
    source: Callable[[int], list[Pointer]],
    sink: Callable[[int, int, int, list[Vector]], None],
    rows: int | None = None,
) -> None:
    """Compute `M X Mᵀ` for each of at most `BLOCK` channels, or only its first `rows` rows.

    `source(column)` gives the addresses of a column of `X`. `sink(row, channel, lanes, values)`
    takes a row of the result, in whole vectors of which `lanes` hold channels and the rest 0.
    """
    height, width = factors.shape
    whole = target.lanes()
    for column in loop(width):
        pointers = source(column)
        for channel, lanes in vectors(0, channels, tail):
            values = [(each + channel).load(lanes).resized(whole) for each in pointers]
            for row, value in enumerate(_product(factors, values)):
                (scratch + ((row * width + column) * BLOCK + channel)).store(value)
    for row in loop(height if rows is None else rows):
        line = scratch + row * width * BLOCK
        for channel, lanes in vectors(0, channels, tail):
            values = [(line + channel + column * BLOCK).load(whole) for column in range(width)]
            sink(row, channel, lanes, _product(factors, values))


def _product(factors: Array, values: Sequence[Vector]) -> list[Vector]:
    """Multiply a matrix by a column of vectors.

    The points come in pairs of opposite sign. So do the columns or the rows, which share work.
    """
    factors, values = factors.copy(), list(values)
    for a, b in _mirrored(factors.T):
        same = factors[:, a] == factors[:, b]
        values[a], values[b] = values[a] + values[b], values[a] - values[b]
        factors[:, a], factors[:, b] = factors[:, a] * same, factors[:, a] * ~same
    results: dict[int, Vector] = {}
    for a, b in _mirrored(factors):
        same = factors[a] == factors[b]
        even, odd = (_dot(factors[a] * mask, values) for mask in (same, ~same))
        results |= {a: even + odd, b: even - odd}
    return [results[i] if i in results else _dot(row, values) for i, row in enumerate(factors)]


def _mirrored(rows: Array) -> list[tuple[int, int]]:
    """Return the pairs of neighbouring rows that differ only in some, but not all, signs."""
    return [
        (index, index + 1)
        for index, (a, b) in enumerate(itertools.pairwise(rows))
        if index % 2 and (abs(a) == abs(b)).all() and (a != b).any() and (a != -b).any()
    ]


def _dot(factors: Array, values: Sequence[Vector]) -> Vector:
    terms = [(x, value) for x, value in zip(factors.tolist(), values, strict=True) if x]
    (factor, total), *others = sorted(terms, key=lambda term: term[0] != 1)
    total = total if factor == 1 else total * factor
    for factor, value in others:
        if abs(factor) == 1:
            total = total + value if factor > 0 else total - value
        else:
            total = multiply_add(value, factor, total)
    return total
