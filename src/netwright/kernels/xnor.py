"""Convolution of signs, as counts of the bits in which inputs and weights differ.

A pixel's signs are packed along its channels into 32-bit words, with 1 for +1 and 0 in the unused
bits. A tile of 4 pixels by 64 filters is counted at a time, in one of two ways:

- `portable`: XOR and a population count on whole words, which AVX-512 and NEON have as vectors;
- `avx2`, which lacks that: each input nibble picks a table of its distances to all 16 nibbles,
  and `vpshufb` looks 32 filters' nibbles up in it at once.
"""

import functools
from typing import Any, Literal

import numpy as np
from numba import prange
from numba.extending import overload

from netwright.kernels.jit import Array, cpu_features, parallel, serial, share
from netwright.kernels.vectors import (
    as_floats,
    at_least,
    element,
    load,
    look_up,
    popcount,
    splat,
    store,
    widened,
)

Method = Literal["avx2", "portable"]
WORD, BLOCK, PIXELS = 32, 64, 4
_NIBBLES = 8
_WORDS_PER_BYTE_SUM = 7
"""A word adds up to 32 to a count, so a byte holds this many."""
_PARTS = 16
_DISTANCES = np.array([[(a ^ b).bit_count() for b in range(16)] for a in range(16)], np.uint8)


@functools.cache
def methods() -> tuple[Method, ...]:
    """Those that this CPU can run, fastest first."""
    features = cpu_features()
    if "avx2" not in features:
        return ("portable",)
    return ("portable", "avx2") if "avx512vpopcntdq" in features else ("avx2", "portable")


def rounded_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def packed(signs: Array) -> Array:
    """Booleans as words along their last axis."""
    padding = [(0, 0)] * (signs.ndim - 1) + [(0, -signs.shape[-1] % WORD)]
    bits = np.packbits(np.pad(signs, padding), axis=-1, bitorder="little")
    return np.ascontiguousarray(bits).view(np.uint32)


def arranged(signs: Array, method: Method) -> Array:
    """Weights of filters x height x width x channels, in the order in which a tile reads them."""
    words = packed(signs).reshape(len(signs), -1)
    words = np.pad(words, [(0, -len(words) % BLOCK), (0, 0)])
    blocks = words.reshape(-1, BLOCK, words.shape[1]).transpose(0, 2, 1)
    if method == "avx2":
        shifts = np.arange(0, WORD, 4, dtype=np.uint32)[:, None]
        return np.ascontiguousarray((blocks[:, :, None] >> shifts) & 15, np.uint8)
    return np.ascontiguousarray(blocks)


@parallel
def pack(x: Array, limits: Array, flips: Array, words: Array) -> bool:
    """Bits of `(x >= limit) != flip`, for rows of channels. False if a value is not finite."""
    spoilt = 0
    for part in prange(_PARTS):
        spoilt += _pack_rows(x, limits, flips, words, share(np.int64(part), _PARTS, len(x)))
    return spoilt == 0


@serial
def _pack_rows(x: Array, limits: Array, flips: Array, words: Array, rows: range) -> int:
    channels, zeros = x.shape[1], splat(np.float32(0), 32)
    whole, finite = channels // WORD, np.uint32(0xFFFFFFFF)
    for row in rows:
        for word in range(whole):
            values = load(x, row * channels + word * WORD, 32)
            words[row, word] = at_least(values, load(limits, word * WORD, 32)) ^ flips[word]
            finite &= at_least(values * zeros, zeros)
        if whole * WORD < channels:
            bits = 0
            for channel in range(whole * WORD, channels):
                bits |= int(x[row, channel] >= limits[channel]) << (channel % WORD)
                finite &= np.uint32(0xFFFFFFFF * int(np.isfinite(x[row, channel])))
            words[row, whole] = bits ^ flips[whole]
    return int(finite != 0xFFFFFFFF)


@serial
def _frame_row(words: Array, border: Array, cells: Array, row: int) -> None:
    """One row of the padded input. With `avx2` a cell is a nibble, as its table's position."""
    _, height, width, depth = words.shape
    picture, y = divmod(row, cells.shape[1])
    top, left = (cells.shape[1] - height) // 2, (cells.shape[2] - width) // 2
    target = cells[picture, y].reshape(-1)
    for x in range(cells.shape[2]):
        is_inside = top <= y < top + height and left <= x < left + width
        start = ((picture * height + y - top) * width + x - left) * depth
        for index in range(depth):
            word = element(words, start + index) if is_inside else element(border, index)
            if cells.itemsize == 4:
                target[x * depth + index] = word
                continue
            spread = np.uint64(word)  # each nibble to the upper half of a byte of its own
            spread = (spread | spread << np.uint64(16)) & np.uint64(0x0000FFFF0000FFFF)
            spread = (spread | spread << np.uint64(8)) & np.uint64(0x00FF00FF00FF00FF)
            spread = (spread | spread << np.uint64(4)) & np.uint64(0x0F0F0F0F0F0F0F0F)
            target[x * depth + index] = spread << np.uint64(4)


@serial
def _count_portable(
    cells: Array, starts: Array, taps: Array, weights: Array, counts: Array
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
            store(counts, pixel * BLOCK + first, total)


@serial
def _count_avx2(cells: Array, starts: Array, taps: Array, weights: Array, counts: Array) -> None:
    nibbles, tables = cells.view(np.uint8), _DISTANCES
    a, b, c, d = (
        _NIBBLES * starts[0],
        _NIBBLES * starts[1],
        _NIBBLES * starts[2],
        _NIBBLES * starts[3],
    )
    for pixel in range(PIXELS):
        store(counts, pixel * BLOCK, splat(np.uint32(0), 64))
    for first in range(0, len(taps), _WORDS_PER_BYTE_SUM):
        sum_a = sum_b = sum_c = sum_d = splat(np.uint8(0), 64)
        for step in range(first, min(first + _WORDS_PER_BYTE_SUM, len(taps))):
            tap = _NIBBLES * element(taps, step)
            for i in range(_NIBBLES):
                w = load(weights, (step * _NIBBLES + i) * BLOCK, 64)
                sum_a += look_up(load(tables, element(nibbles, a + tap + i), 16), w)
                sum_b += look_up(load(tables, element(nibbles, b + tap + i), 16), w)
                sum_c += look_up(load(tables, element(nibbles, c + tap + i), 16), w)
                sum_d += look_up(load(tables, element(nibbles, d + tap + i), 16), w)
        store(counts, 0, load(counts, 0, 64) + widened(sum_a))
        store(counts, BLOCK, load(counts, BLOCK, 64) + widened(sum_b))
        store(counts, 2 * BLOCK, load(counts, 2 * BLOCK, 64) + widened(sum_c))
        store(counts, 3 * BLOCK, load(counts, 3 * BLOCK, 64) + widened(sum_d))


@serial
def _finish(
    counts: Array,
    first_pixel: int,
    pixels: int,
    first_filter: int,
    terms: Array,
    offsets: Array,
    shortcut: Array,
    y: Array,
    flips: Array,
    bits: Array,
) -> None:
    """y = ((base + slope * count + offset) * scale + bias) * gain + shortcut, or else its bits.

    `terms` has a row each of base, slope, scale, bias, gain and the limit for the bits.
    """
    filters = terms.shape[1]
    for pixel in range(first_pixel, first_pixel + pixels):
        for lane in range(0, BLOCK, WORD):
            at = first_filter + lane
            value = as_floats(load(counts, (pixel - first_pixel) * BLOCK + lane, 32))
            value = load(terms, at, 32) + load(terms, filters + at, 32) * value
            if len(offsets):
                value += load(offsets, pixel % len(offsets) * filters + at, 32)
            value = value * load(terms, 2 * filters + at, 32) + load(terms, 3 * filters + at, 32)
            value = value * load(terms, 4 * filters + at, 32)
            if len(shortcut):
                value += load(shortcut, pixel * filters + at, 32)
            if len(y):
                store(y, pixel * filters + at, value)
            elif at // WORD < bits.shape[1]:
                limits = load(terms, 5 * filters + at, 32)
                bits[pixel, at // WORD] = at_least(value, limits) ^ flips[at // WORD]


def _count(cells: Array, starts: Array, taps: Array, weights: Array, counts: Array) -> None:
    """Compiled as the method that the weights are arranged for, so a CPU only meets its own."""


def _method_for(cells: Any, starts: Any, taps: Any, weights: Any, counts: Any) -> Any:
    chosen = _count_avx2 if weights.dtype.bitwidth == 8 else _count_portable
    return lambda cells, starts, taps, weights, counts: chosen(cells, starts, taps, weights, counts)


overload(_count, strict=False)(_method_for)


@parallel
def convolve(
    words: Array,
    border: Array,
    cells: Array,
    corners: Array,
    taps: Array,
    weights: Array,
    terms: Array,
    offsets: Array,
    shortcut: Array,
    y: Array,
    flips: Array,
    bits: Array,
) -> None:
    """`cells` is room for the padded input, in 32 bits for `portable` and 64 for `avx2`.

    `corners` has the cell at which each output pixel's window starts, and `taps` the way from there
    to each word of the window. `_finish` describes the rest; what is not wanted has no rows.
    """
    rows = len(cells) * cells.shape[1]
    for part in prange(_PARTS):
        for row in share(np.int64(part), _PARTS, rows):
            _frame_row(words, border, cells, row)
    tiles = -(-len(corners) // PIXELS)
    for part in prange(_PARTS):
        jobs = share(np.int64(part), _PARTS, len(weights) * tiles)
        _run_tiles(
            jobs,
            cells.reshape(-1),
            corners,
            taps,
            weights,
            terms,
            offsets,
            shortcut,
            y,
            flips,
            bits,
        )


@serial
def _run_tiles(
    jobs: range,
    cells: Array,
    corners: Array,
    taps: Array,
    weights: Array,
    terms: Array,
    offsets: Array,
    shortcut: Array,
    y: Array,
    flips: Array,
    bits: Array,
) -> None:
    """Block by block, so that a block's weights stay in the cache."""
    counts, starts = np.empty((PIXELS, BLOCK), np.uint32), np.empty(PIXELS, np.int64)
    tiles = -(-len(corners) // PIXELS)
    for job in jobs:
        block, tile = divmod(job, tiles)
        pixels = min(PIXELS, len(corners) - tile * PIXELS)
        for pixel in range(PIXELS):
            starts[pixel] = corners[tile * PIXELS + min(pixel, pixels - 1)]
        _count(cells, starts, taps, weights[block], counts)
        _finish(
            counts, tile * PIXELS, pixels, block * BLOCK, terms, offsets, shortcut, y, flips, bits
        )
