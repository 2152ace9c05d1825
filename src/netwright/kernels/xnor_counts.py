"""Counting the bits in which a tile of 4 pixels differs from a block of 64 filters, in two ways.

`portable` is XOR and a population count on whole words, which AVX-512 and NEON have as vectors.

`avx2` is for the x86 CPUs that lack those, and looks nibbles up with `vpshufb`. A nibble each of
two pixels picks a table with their distances to all 16 nibbles, side by side in a byte, and a
filter's nibble is an index. A distance has the parity of its two nibbles together, so the tables
need only hold `(distance - parity(input) + parity(weight)) / 2`, which is at most 2. Six of those
fit in half a byte. The parities are summed apart: once per pixel, and once and for all per filter.
"""

import functools
from typing import Any, Literal, NamedTuple

import numpy as np

from netwright.kernels.jit import Array, cpu_features, inner
from netwright.kernels.vectors import (
    element,
    load,
    look_up,
    popcount,
    resized,
    shifted,
    splat,
    store,
    typed,
)

Method = Literal["avx2", "portable"]
BLOCK, PIXELS = 64, 4
MOST_TERMS = 50_000
"""Counts have 16 bits. Those of `avx2` can be a quarter too high."""
_GROUP, _GROUPS_PER_BYTE_SUM, _NOTHING = 6, 21, 0x80
_ONES = np.array([nibble.bit_count() for nibble in range(16)], np.uint8)
_HALVES = (_ONES[np.arange(16) ^ np.arange(16)[:, None]] + _ONES % 2 - _ONES[:, None] % 2) // 2
TABLES = np.ascontiguousarray(_HALVES[None] + 16 * _HALVES[:, None])


class Runs(NamedTuple):
    """Where a window's bits are, from its first byte: in rows of runs of bytes."""

    rows: int
    row_step: int
    per_row: int
    step: int
    length: int


@functools.cache
def methods() -> tuple[Method, ...]:
    """Those that this CPU can run, fastest first."""
    features = cpu_features()
    if "avx2" not in features:
        return ("portable",)
    return ("portable", "avx2") if "avx512vpopcntdq" in features else ("avx2", "portable")


def arranged(runs: Array, method: Method) -> tuple[Array, Array]:
    """Filters x runs x bytes, as blocks x steps x 64; and by how much each counts too high."""
    if method == "portable":
        steps, excess = runs.view(np.uint32), np.zeros(len(runs), np.int64)
    else:
        steps = np.stack([runs & 15, runs >> 4], -1).reshape(*runs.shape[:2], -1)
        excess = (_ONES[steps] % 2).sum((1, 2), np.int64)
        steps = np.pad(
            steps, [(0, 0), (0, 0), (0, -steps.shape[2] % _GROUP)], constant_values=_NOTHING
        )
    filters = np.pad(steps.reshape(len(steps), -1), [(0, -len(steps) % BLOCK), (0, 0)])
    return np.ascontiguousarray(filters.reshape(-1, BLOCK, filters.shape[1]).swapaxes(1, 2)), excess


@inner
def count_by_words(starts: tuple[int, ...], runs: Runs, weights: int, counts: Any) -> None:
    """`starts` has the address of each pixel's window."""
    for first in range(0, BLOCK, 16):
        sum_a = sum_b = sum_c = sum_d = splat(np.uint32(0), 16)
        step = first
        for row in range(runs.rows):
            for run in range(runs.per_row):
                start = row * runs.row_step + run * runs.step
                for at in range(start, start + runs.length, 4):
                    w, step = load(typed(weights, np.uint32), step, 16), step + BLOCK
                    sum_a += _differing(w, starts[0] + at)
                    sum_b += _differing(w, starts[1] + at)
                    sum_c += _differing(w, starts[2] + at)
                    sum_d += _differing(w, starts[3] + at)
        for pixel, total in enumerate((sum_a, sum_b, sum_c, sum_d)):
            store(counts, pixel * BLOCK + first, resized(total, np.uint16))


@inner
def _differing(weights: Any, address: int) -> Any:
    return popcount(weights ^ splat(element(typed(address, np.uint32), 0), 16))


@inner
def odd_nibbles(word: Any) -> Any:
    halves = word ^ word >> np.uint64(2)
    ones = (halves ^ halves >> np.uint64(1)) & np.uint64(0x1111111111111111)
    return resized(popcount(splat(ones, 1)), np.uint32)


@inner
def pick_tables(bits: int, count: int, apart: int, picks: int) -> None:
    """For each nibble of some bytes and that of the pixel `apart` bytes on, their table's place."""
    low, high = splat(np.uint32(0x0F), 16), splat(np.uint32(0xF0), 16)
    by_4, by_8, by_16, by_20 = (
        splat(np.uint32(4), 16),
        splat(np.uint32(8), 16),
        splat(np.uint32(16), 16),
        splat(np.uint32(20), 16),
    )
    for at in range(0, count, 16):
        a = resized(load(typed(bits, np.uint8), at, 16), np.uint32)
        b = resized(load(typed(bits, np.uint8), at + apart, 16), np.uint32)
        both = (a & low) << by_4 | (b & low) << by_8 | (a & high) << by_16 | (b & high) << by_20
        store(typed(picks, np.uint32), at, both)


@inner
def count_by_tables(
    first: int, second: int, runs: Runs, tables: int, weights: int, counts: Any
) -> None:
    """Add to the counts of two pairs of pixels, given the addresses of their windows' picks."""
    zeros, own, groups, entries = (
        splat(np.uint8(0), 64),
        typed(weights, np.uint8),
        0,
        typed(tables, np.uint8),
    )
    sums = shifted_sums = other_sums = other_shifted = zeros
    step = 0
    for row in range(runs.rows):
        for run in range(runs.per_row):
            start = 2 * (row * runs.row_step + run * runs.step)
            for at in range(start, start + 2 * runs.length, _GROUP):
                both = others = zeros
                for i in range(_GROUP):
                    w = load(own, step + i * BLOCK, 64)
                    both += look_up(load(entries, element(typed(first, np.uint16), at + i), 16), w)
                    others += look_up(
                        load(entries, element(typed(second, np.uint16), at + i), 16), w
                    )
                sums, shifted_sums = sums + both, shifted_sums + shifted(both, 4)
                other_sums, other_shifted = other_sums + others, other_shifted + shifted(others, 4)
                step, groups = step + _GROUP * BLOCK, groups + 1
                if groups == _GROUPS_PER_BYTE_SUM:
                    _add_pair(counts, 0, sums, shifted_sums)
                    _add_pair(counts, 2 * BLOCK, other_sums, other_shifted)
                    sums = shifted_sums = other_sums = other_shifted = zeros
                    groups = 0
    _add_pair(counts, 0, sums, shifted_sums)
    _add_pair(counts, 2 * BLOCK, other_sums, other_shifted)


@inner
def _add_pair(counts: Array, at: int, sums: Any, shifted_sums: Any) -> None:
    """Take the two pixels' sums apart, modulo 256.

    For neighbouring bytes that hold the sums p, q and r, s, `sums` has p + 16q and r + 16s, and
    `shifted_sums` has q + 16r and s.
    """
    minus_16 = splat(np.uint8(256 - 16), 64)
    r = shifted(sums + minus_16 * shifted_sums, 8)  # in the lower byte, with 0 in the upper
    second = shifted_sums + minus_16 * r
    for start, halves in (
        (at, resized(sums + minus_16 * second, np.uint16)),
        (at + BLOCK, resized(second, np.uint16)),
    ):
        store(counts, start, load(counts, start, 64) + halves + halves)
