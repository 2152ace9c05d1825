"""Two micro-kernels for the Hamming distances of a tile of 4 pixels to a block of 64 filters.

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

from netwright.kernels.jit import Array, cpu_features, inlined
from netwright.kernels.simd import (
    as_pointer,
    cast_unsigned,
    load,
    load_scalar,
    popcount,
    shift_right_16,
    shuffle_bytes,
    splat,
    store,
)

Method = Literal["avx2", "portable"]
BLOCK, PIXELS = 64, 4
MAX_TERMS = 50_000
"""The most weights of a filter. Counts have 16 bits, and `avx2` overcounts by up to a quarter."""
_GROUP, _GROUPS_PER_BYTE_SUM, _ZERO_INDEX = 6, 21, 0x80
_POPCOUNTS = np.array([nibble.bit_count() for nibble in range(16)], np.uint8)
_HALVES = (
    _POPCOUNTS[np.arange(16) ^ np.arange(16)[:, None]] + _POPCOUNTS % 2 - _POPCOUNTS[:, None] % 2
) // 2
TABLES = np.ascontiguousarray(_HALVES[None] + 16 * _HALVES[:, None])


class Runs(NamedTuple):
    """The layout of a window's bits: `rows` x `per_row` runs of `length`, all in bytes."""

    rows: int
    row_stride: int
    per_row: int
    stride: int
    length: int


@functools.cache
def methods() -> tuple[Method, ...]:
    """Return the counting methods that this CPU can run, fastest first."""
    features = cpu_features()
    if "avx2" not in features:
        return ("portable",)
    return ("portable", "avx2") if "avx512vpopcntdq" in features else ("avx2", "portable")


def pack_weights(runs: Array, method: Method) -> tuple[Array, Array]:
    """Repack filters x runs x bytes as blocks x steps x 64, where a step is a word or a nibble.

    Also return the constant by which the method overcounts for each filter.
    """
    if method == "portable":
        steps = runs.view(np.uint32)
        excess = np.zeros(len(runs), np.int64)
    else:
        steps = np.stack([runs & 15, runs >> 4], -1).reshape(*runs.shape[:2], -1)
        excess = (_POPCOUNTS[steps] % 2).sum((1, 2), np.int64)
        steps = np.pad(
            steps, [(0, 0), (0, 0), (0, -steps.shape[2] % _GROUP)], constant_values=_ZERO_INDEX
        )
    filters = np.pad(steps.reshape(len(steps), -1), [(0, -len(steps) % BLOCK), (0, 0)])
    return np.ascontiguousarray(filters.reshape(-1, BLOCK, filters.shape[1]).swapaxes(1, 2)), excess


@inlined
def count_by_words(starts: tuple[int, ...], runs: Runs, weights: int, counts: Any) -> None:
    """Store a tile's distances in `counts`, as 4 x 64 uint16, by XOR and popcount.

    `starts` holds the address of each pixel's window.
    """
    for first in range(0, BLOCK, 16):
        sum_a = sum_b = sum_c = sum_d = splat(np.uint32(0), 16)
        step = first
        for row in range(runs.rows):
            for run in range(runs.per_row):
                start = row * runs.row_stride + run * runs.stride
                for at in range(start, start + runs.length, 4):
                    w = load(as_pointer(weights, np.uint32), step, 16)
                    step += BLOCK
                    sum_a += _differing(w, starts[0] + at)
                    sum_b += _differing(w, starts[1] + at)
                    sum_c += _differing(w, starts[2] + at)
                    sum_d += _differing(w, starts[3] + at)
        for pixel, total in enumerate((sum_a, sum_b, sum_c, sum_d)):
            store(counts, pixel * BLOCK + first, cast_unsigned(total, np.uint16))


@inlined
def _differing(weights: Any, address: int) -> Any:
    return popcount(weights ^ splat(load_scalar(as_pointer(address, np.uint32), 0), 16))


@inlined
def odd_nibbles(word: Any) -> Any:
    """Return the number of nibbles with odd parity in a 64-bit word."""
    halves = word ^ word >> np.uint64(2)
    ones = (halves ^ halves >> np.uint64(1)) & np.uint64(0x1111111111111111)
    return cast_unsigned(popcount(splat(ones, 1)), np.uint32)


@inlined
def select_tables(bits: int, count: int, distance: int, table_offsets: int) -> None:
    """Write a uint16 offset into `TABLES` for each nibble of `count` bytes.

    It selects the table for that nibble and the one `distance` bytes on, in the pair's other pixel.
    """
    low, high = splat(np.uint32(0x0F), 16), splat(np.uint32(0xF0), 16)
    by_4 = splat(np.uint32(4), 16)
    by_8 = splat(np.uint32(8), 16)
    by_16 = splat(np.uint32(16), 16)
    by_20 = splat(np.uint32(20), 16)
    for at in range(0, count, 16):
        a = cast_unsigned(load(as_pointer(bits, np.uint8), at, 16), np.uint32)
        b = cast_unsigned(load(as_pointer(bits, np.uint8), at + distance, 16), np.uint32)
        both = (a & low) << by_4 | (b & low) << by_8 | (a & high) << by_16 | (b & high) << by_20
        store(as_pointer(table_offsets, np.uint32), at, both)


@inlined
def count_by_tables(
    first: int, second: int, runs: Runs, tables: int, weights: int, counts: Any
) -> None:
    """Add a tile's distances to `counts`, which is 4 x 64 uint16, by table lookups.

    `first` and `second` are the addresses of the table offsets of the two pairs' windows.
    """
    zeros = splat(np.uint8(0), 64)
    nibbles = as_pointer(weights, np.uint8)
    groups = 0
    entries = as_pointer(tables, np.uint8)
    sums = shifted_sums = other_sums = other_shifted = zeros
    step = 0
    for row in range(runs.rows):
        for run in range(runs.per_row):
            start = 2 * (row * runs.row_stride + run * runs.stride)
            for at in range(start, start + 2 * runs.length, _GROUP):
                both = others = zeros
                for i in range(_GROUP):
                    w = load(nibbles, step + i * BLOCK, 64)
                    table = load(entries, load_scalar(as_pointer(first, np.uint16), at + i), 16)
                    both += shuffle_bytes(table, w)
                    table = load(entries, load_scalar(as_pointer(second, np.uint16), at + i), 16)
                    others += shuffle_bytes(table, w)
                sums += both
                shifted_sums += shift_right_16(both, 4)
                other_sums += others
                other_shifted += shift_right_16(others, 4)
                step += _GROUP * BLOCK
                groups += 1
                if groups == _GROUPS_PER_BYTE_SUM:
                    _add_pair(counts, 0, sums, shifted_sums)
                    _add_pair(counts, 2 * BLOCK, other_sums, other_shifted)
                    sums = shifted_sums = other_sums = other_shifted = zeros
                    groups = 0
    _add_pair(counts, 0, sums, shifted_sums)
    _add_pair(counts, 2 * BLOCK, other_sums, other_shifted)


@inlined
def _add_pair(counts: Array, at: int, sums: Any, shifted_sums: Any) -> None:
    """Take the two pixels' sums apart, modulo 256.

    For neighbouring bytes that hold the sums p, q and r, s, `sums` has p + 16q and r + 16s, and
    `shifted_sums` has q + 16r and s.
    """
    minus_16 = splat(np.uint8(256 - 16), 64)
    r = shift_right_16(sums + minus_16 * shifted_sums, 8)  # in the lower byte, with 0 in the upper
    second = shifted_sums + minus_16 * r
    for start, halves in (
        (at, cast_unsigned(sums + minus_16 * second, np.uint16)),
        (at + BLOCK, cast_unsigned(second, np.uint16)),
    ):
        store(counts, start, load(counts, start, 64) + halves + halves)
