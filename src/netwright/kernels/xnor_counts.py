"""Counting the bits in which a tile of 4 pixels differs from a block of 64 filters, in two ways.

`portable` is XOR and a population count on whole words, which AVX-512 and NEON have as vectors.

`avx2` lacks those, and looks nibbles up with `vpshufb`. A nibble each of two pixels picks a table
with their distances to all 16 nibbles, side by side in a byte, and a filter's nibble is an index.
A distance has the parity of its two nibbles together, so the tables need only hold
`(distance - parity(input) + parity(weight)) / 2`, which is at most 2. Seven of those fit in half a
byte. The parities are summed apart: once per pixel, and once and for all per filter.
"""

import functools
from typing import Any, Literal

import numpy as np
from numba.extending import overload

from netwright.kernels.jit import Array, cpu_features, inner
from netwright.kernels.vectors import (
    as_bytes,
    as_shorts,
    element,
    load,
    look_up,
    popcount,
    shifted,
    splat,
    store,
)

Method = Literal["avx2", "portable"]
BLOCK, PIXELS = 64, 4
MOST_TERMS = 50_000
"""Counts have 16 bits. Those of `avx2` can be a quarter too high."""
_NIBBLES = 8
_STEPS_PER_NIBBLE_SUM, _STEPS_PER_BYTE_SUM = 7, 126
_ONES = np.array([nibble.bit_count() for nibble in range(16)], np.uint8)
_HALVES = (_ONES[np.arange(16) ^ np.arange(16)[:, None]] + _ONES % 2 - _ONES[:, None] % 2) // 2
_TABLES = _HALVES[None] + 16 * _HALVES[:, None]


@functools.cache
def methods() -> tuple[Method, ...]:
    """Those that this CPU can run, fastest first."""
    features = cpu_features()
    if "avx2" not in features:
        return ("portable",)
    return ("portable", "avx2") if "avx512vpopcntdq" in features else ("avx2", "portable")


def arranged(words: Array, method: Method) -> tuple[Array, Array]:
    """A row of words per filter, as blocks x steps x 64; and by how much each counts too high."""
    padded = np.pad(words, [(0, -len(words) % BLOCK), (0, 0)])
    blocks = padded.reshape(-1, BLOCK, words.shape[1]).transpose(0, 2, 1)
    if method == "portable":
        return np.ascontiguousarray(blocks), np.zeros(len(words), np.int64)
    shifts = np.arange(0, 32, 4, dtype=np.uint32)[:, None]
    steps = ((blocks[:, :, None] >> shifts) & 15).astype(np.uint8).reshape(len(blocks), -1, BLOCK)
    parities = (_ONES[steps] % 2).sum(1, np.int64).ravel()[: len(words)]
    padding = [(0, 0), (0, -steps.shape[1] % _STEPS_PER_NIBBLE_SUM), (0, 0)]
    return np.ascontiguousarray(np.pad(steps, padding)), parities


def cell_type(method: Method) -> type:
    return np.uint64 if method == "avx2" else np.uint32


@inner
def as_cell(word: Any, cells: Array) -> Any:
    """For `avx2` a nibble to a byte, and in the top half of the last, how many of them are odd."""
    if cells.itemsize == 4:
        return np.uint64(word)
    cell = np.uint64(word)
    cell = (cell | cell << np.uint64(16)) & np.uint64(0x0000FFFF0000FFFF)
    cell = (cell | cell << np.uint64(8)) & np.uint64(0x00FF00FF00FF00FF)
    cell = (cell | cell << np.uint64(4)) & np.uint64(0x0F0F0F0F0F0F0F0F)
    odd, ones = cell ^ cell >> np.uint64(2), np.uint64(0x0101010101010101)
    return cell | ((odd ^ odd >> np.uint64(1)) & ones) * ones >> np.uint64(56) << np.uint64(60)


def count(
    cells: Array, starts: Array, taps: Array, weights: Array, counts: Array, room: Array
) -> None:
    """Compiled as the method that the weights are arranged for, so a CPU only meets its own.

    `starts` has the first cell of each pixel's window. `room` has a 0 for each step of `weights`.
    """


@inner
def _portable(
    cells: Array, starts: Array, taps: Array, weights: Array, counts: Array, room: Array
) -> None:
    a, b, c, d = starts[0], starts[1], starts[2], starts[3]
    for first in range(0, BLOCK, 16):
        sum_a = sum_b = sum_c = sum_d = splat(np.uint32(0), 16)
        for step in range(len(taps)):
            tap, w = element(taps, step), load(weights, step * BLOCK + first, 16)
            sum_a += popcount(w ^ splat(element(cells, a + tap), 16))
            sum_b += popcount(w ^ splat(element(cells, b + tap), 16))
            sum_c += popcount(w ^ splat(element(cells, c + tap), 16))
            sum_d += popcount(w ^ splat(element(cells, d + tap), 16))
        for pixel, total in enumerate((sum_a, sum_b, sum_c, sum_d)):
            store(counts, pixel * BLOCK + first, as_shorts(total))


@inner
def _avx2(
    cells: Array, starts: Array, taps: Array, weights: Array, counts: Array, room: Array
) -> None:
    tables = _TABLES
    for pixel in range(0, PIXELS, 2):
        _pick_tables(cells, starts[pixel], starts[pixel + 1], taps, room, counts, pixel * BLOCK)
        for first in range(0, len(weights), _STEPS_PER_BYTE_SUM):
            sums = shifted_sums = splat(np.uint8(0), 64)
            stop = min(first + _STEPS_PER_BYTE_SUM, len(weights))
            for start in range(first, stop, _STEPS_PER_NIBBLE_SUM):
                both = splat(np.uint8(0), 64)
                for i in range(_STEPS_PER_NIBBLE_SUM):
                    table = load(tables, element(room, start + i), 16)
                    both += look_up(table, load(weights, (start + i) * BLOCK, 64))
                sums, shifted_sums = sums + both, shifted_sums + shifted(both, 4)
            _add_pair(counts, pixel * BLOCK, sums, shifted_sums)


@inner
def _pick_tables(
    cells: Array, first: int, second: int, taps: Array, room: Array, counts: Array, at: int
) -> None:
    """Note each step's table for two pixels, and start their counts at their odd nibbles."""
    nibbles, top, odd_a, odd_b = np.uint64(2**60 - 1), np.uint64(60), np.uint64(0), np.uint64(0)
    for step in range(len(taps)):
        tap = element(taps, step)
        a, b = element(cells, first + tap), element(cells, second + tap)
        odd_a, odd_b = odd_a + (a >> top), odd_b + (b >> top)
        pairs = as_bytes(a & nibbles | b << np.uint64(4))
        store(room, step * _NIBBLES, as_shorts(pairs) * splat(np.uint16(16), 8))
    store(counts, at, splat(np.uint16(odd_a), 64))
    store(counts, at + BLOCK, splat(np.uint16(odd_b), 64))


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
        (at, as_shorts(sums + minus_16 * second)),
        (at + BLOCK, as_shorts(second)),
    ):
        store(counts, start, load(counts, start, 64) + halves + halves)


def _method_for(cells: Any, starts: Any, taps: Any, weights: Any, counts: Any, room: Any) -> Any:
    chosen = _avx2 if weights.dtype.bitwidth == 8 else _portable
    return lambda cells, starts, taps, weights, counts, room: chosen(
        cells, starts, taps, weights, counts, room
    )


overload(count, strict=False, jit_options={"_nrt": False, "forceinline": True})(_method_for)
