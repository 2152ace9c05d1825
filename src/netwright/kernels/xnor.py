"""Convolution of signs, as counts of the bits in which inputs and weights differ.

A pixel's signs are packed along its channels into 32-bit words, with 1 for +1 and 0 in the unused
bits. `xnor_counts` has the inner loops.
"""

import numpy as np
from numba import prange

from netwright.kernels.jit import Array, inner, parallel, serial, share
from netwright.kernels.vectors import as_floats, at_least, element, load, splat, store
from netwright.kernels.xnor_counts import BLOCK, PIXELS, as_cell, count

WORD = 32
_PARTS = 16


def packed(signs: Array) -> Array:
    """Booleans as words along their last axis."""
    padding = [(0, 0)] * (signs.ndim - 1) + [(0, -signs.shape[-1] % WORD)]
    bits = np.packbits(np.pad(signs, padding), axis=-1, bitorder="little")
    return np.ascontiguousarray(bits).view(np.uint32)


@parallel
def pack(x: Array, limits: Array, flips: Array, words: Array) -> bool:
    """Bits of `(x >= limit) != flip`, for rows of channels. False if their sum is not finite."""
    spoilt = 0
    for part in prange(_PARTS):
        spoilt += _pack_rows(x, limits, flips, words, share(np.int64(part), _PARTS, len(x)))
    return spoilt == 0


@inner
def _pack_rows(x: Array, limits: Array, flips: Array, words: Array, rows: range) -> int:
    channels, zeros = x.shape[1], splat(np.float32(0), 32)
    whole, sums, rest = channels // WORD, zeros, np.float32(0)  # a sum shows what is not finite
    for row in rows:
        for word in range(whole):
            values = load(x, row * channels + word * WORD, 32)
            bits = at_least(values, load(limits, word * WORD, 32)) ^ element(flips, word)
            store(words, row * words.shape[1] + word, splat(np.uint32(bits), 1))
            sums += values
        if whole * WORD < channels:
            bits = 0
            for channel in range(whole * WORD, channels):
                bits |= int(x[row, channel] >= limits[channel]) << (channel % WORD)
                rest += x[row, channel]
            words[row, whole] = bits ^ flips[whole]
    return int(at_least(sums * zeros, zeros) != 0xFFFFFFFF or not np.isfinite(rest))


@serial
def _frame_rows(words: Array, border: Array, cells: Array, rows: range) -> None:
    """Copy the input into the middle of its padding."""
    _, height, width, depth = words.shape
    top, left = (cells.shape[1] - height) // 2, (cells.shape[2] - width) // 2
    for row in rows:
        picture, y = divmod(row, cells.shape[1])
        target = cells[picture, y].reshape(-1)
        for x in range(cells.shape[2]):
            is_inside = top <= y < top + height and left <= x < left + width
            start = ((picture * height + y - top) * width + x - left) * depth
            for i in range(depth):
                word = element(words, start + i) if is_inside else element(border, i)
                target[x * depth + i] = as_cell(word, cells)


@inner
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

    `terms` has a row each of the limit for the bits, base and slope; then scale, bias and gain, if
    there are any.
    """
    filters, is_scaled = terms.shape[1], len(terms) > 3
    for at in range(first_filter, first_filter + BLOCK, WORD):
        base, slope = load(terms, filters + at, 32), splat(element(terms, 2 * filters), 32)
        for pixel in range(first_pixel, first_pixel + pixels):
            value = as_floats(load(counts, (pixel - first_pixel) * BLOCK + at - first_filter, 32))
            value = base + slope * value
            if len(offsets):
                value += load(offsets, pixel % len(offsets) * filters + at, 32)
            if is_scaled:
                value = value * load(terms, 3 * filters + at, 32) + load(
                    terms, 4 * filters + at, 32
                )
                value = value * load(terms, 5 * filters + at, 32)
            if len(shortcut):
                value += load(shortcut, pixel * filters + at, 32)
            if len(y):
                store(y, pixel * filters + at, value)
            elif at // WORD < bits.shape[1]:
                bits[pixel, at // WORD] = at_least(value, load(terms, at, 32)) ^ flips[at // WORD]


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
    """`cells` is room for the padded input.

    `corners` has the cell at which each output pixel's window starts, and `taps` the way from there
    to each word of the window. `_finish` describes the rest; what is not wanted has no rows.
    """
    rows = len(cells) * cells.shape[1]
    for part in prange(_PARTS):
        _frame_rows(words, border, cells, share(np.int64(part), _PARTS, rows))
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
    counts, starts = np.empty((PIXELS, BLOCK), np.uint16), np.empty(PIXELS, np.int64)
    tiles, room = -(-len(corners) // PIXELS), np.zeros(weights.shape[1], np.uint16)
    for block in range(jobs.start // tiles, -(-jobs.stop // tiles)):
        own = weights[block]
        for tile in range(
            max(jobs.start - block * tiles, 0), min(jobs.stop - block * tiles, tiles)
        ):
            pixels = min(PIXELS, len(corners) - tile * PIXELS)
            for pixel in range(PIXELS):
                starts[pixel] = corners[tile * PIXELS + min(pixel, pixels - 1)]
            count(cells, starts, taps, own, counts, room)
            _finish(
                counts,
                tile * PIXELS,
                pixels,
                block * BLOCK,
                terms,
                offsets,
                shortcut,
                y,
                flips,
                bits,
            )
