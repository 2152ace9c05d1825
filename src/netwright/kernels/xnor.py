"""Convolution of signs, as counts of the bits in which inputs and weights differ.

A pixel's signs are packed along its channels into 32-bit words, with 1 for +1 and 0 in the unused
bits. `xnor_counts` has the inner loops.
"""

from typing import Any, NamedTuple

import numpy as np

from netwright.kernels import xnor_counts
from netwright.kernels.jit import Array, inner, parts_of
from netwright.kernels.maps import Map, Window, place
from netwright.kernels.threads import Kernel
from netwright.kernels.vectors import (
    Floats,
    as_floats,
    at_least,
    element,
    load,
    load_first,
    splat,
    store,
    store_first,
    typed,
)
from netwright.kernels.xnor_counts import BLOCK, PIXELS, Runs

WORD = 32
SLACK = 64
"""Bytes after each part of a thread's room, into which whole vectors may reach."""
TERMS = LIMIT, BASE, SLOPE, SCALE, BIAS, GAIN = range(6)


def packed(signs: Array) -> Array:
    """Booleans as words along their last axis."""
    padding = [(0, 0)] * (signs.ndim - 1) + [(0, -signs.shape[-1] % WORD)]
    bits = np.packbits(np.pad(signs, padding), axis=-1, bitorder="little")
    return np.ascontiguousarray(bits).view(np.uint32)


class Signs(NamedTuple):
    """A float becomes the bit `(x >= limit) != flip`. Without limits, the map holds words."""

    limits: Floats
    """Infinite up to a whole word."""
    flips: int
    spoilt: Floats
    """A float that is set to 1 if a sum of inputs is not finite."""


class Packing(NamedTuple):
    x: Map
    signs: Signs
    words: int


class Layer(NamedTuple):
    """y = ((base + slope * count + offset) * scale + bias) * gain + shortcut, or else its bits."""

    weights: int
    block_size: int
    """In bytes."""
    filters: int
    terms: Floats
    """A row for each of TERMS, in whole blocks."""
    is_scaled: int
    flips: int
    """Where bits are wanted."""
    border: int
    """The words of the padding."""
    tables: int


class Bands(NamedTuple):
    """A job works on a copy of the bits that some rows of the result need, padding included."""

    height: int
    width: int
    """Of the result."""
    band: int
    groups: int
    """Into which the blocks are divided, where there are too few bands for the threads."""
    columns: int
    """Of the copy."""
    depth: int
    """The bytes of a pixel in it."""
    extent: int
    """The rows that a window spans."""
    row_gap: int
    column_gap: int
    """From tap to tap."""
    offsets: Floats
    """For each pixel of a picture's result, if any, a row as those of the terms."""


class Xnor(NamedTuple):
    x: Map
    signs: Signs
    window: Window
    layer: Layer
    bands: Bands
    runs: Runs
    shortcut: Floats
    y: int


@inner
def _word(x: Map, signs: Signs, at: int, word: int, sums: Any) -> tuple[Any, Any]:
    """One of the pixel at `at`; and the sums, which show what is not finite."""
    if not signs.limits:
        return element(typed(x.floats, np.uint32), at + word), sums
    values = load_first(x.floats, at + word * WORD, 32, x.channels - word * WORD)
    bits = at_least(values, load(signs.limits, word * WORD, 32))
    return np.uint32(bits ^ element(typed(signs.flips, np.uint32), word)), sums + values


@inner
def _report(signs: Signs, sums: Any) -> None:
    zeros = splat(np.float32(0), 32)
    if at_least(sums * zeros, zeros) != 0xFFFFFFFF:
        store(signs.spoilt, 0, splat(np.float32(1), 1))


@Kernel
def pack(task: Packing, line: int, room: Floats) -> None:
    """A job is one row of a picture."""
    x, sums, depth = task.x, splat(np.float32(0), 32), parts_of(task.x.channels, WORD)
    start = place(x, line // x.height, line % x.height, 0)
    for column in range(x.width):
        for word in range(depth):
            bits, sums = _word(x, task.signs, start + column * x.pixel_step, word, sums)
            store(
                typed(task.words, np.uint32),
                (line * x.width + column) * depth + word,
                splat(bits, 1),
            )
    _report(task.signs, sums)


@inner
def _stage(task: Xnor, picture: int, top: int, rows: int, bits: int, odds: Any) -> None:
    """Copy a band's bits, and count the odd nibbles of each pixel."""
    x, bands, left, sums = task.x, task.bands, task.window.left, splat(np.float32(0), 32)
    for row in range(rows):
        start = place(x, picture, top + row, -left)
        for column in range(bands.columns):
            is_inside = 0 <= top + row < x.height and 0 <= column - left < x.width
            pixel, odd = row * bands.columns + column, splat(np.uint32(0), 1)
            for word in range(parts_of(x.channels, WORD)):
                own = element(typed(task.layer.border, np.uint32), word)
                if is_inside:
                    own, sums = _word(x, task.signs, start + column * x.pixel_step, word, sums)
                store(typed(bits + pixel * bands.depth, np.uint32), word, splat(own, 1))
                odd += xnor_counts.odd_nibbles(own)
            store(odds, pixel, odd)
    _report(task.signs, sums)


@inner
def _finish(task: Xnor, counts: Any, first: int, pixel: int, within: int) -> None:
    """One pixel's filters from `first` on. `within` is its number in its picture."""
    layer, pitch = task.layer, parts_of(task.layer.filters, BLOCK) * BLOCK
    for at in range(first, min(first + BLOCK, layer.filters), WORD):
        terms, own, lanes = layer.terms + 4 * at, pixel * layer.filters + at, layer.filters - at
        value = as_floats(load(counts, at - first, 32))
        value = load(terms, BASE * pitch, 32) + load(terms, SLOPE * pitch, 32) * value
        if task.bands.offsets:
            value += load(task.bands.offsets, within * pitch + at, 32)
        if layer.is_scaled:
            value = value * load(terms, SCALE * pitch, 32) + load(terms, BIAS * pitch, 32)
            value = value * load(terms, GAIN * pitch, 32)
        if task.shortcut:
            value += load_first(task.shortcut, own, 32, lanes)
        if layer.flips:
            bits = at_least(value, load(terms, LIMIT * pitch, 32))
            bits = np.uint32(bits ^ element(typed(layer.flips, np.uint32), at // WORD))
            store(
                typed(task.y, np.uint32),
                pixel * parts_of(layer.filters, WORD) + at // WORD,
                splat(bits, 1),
            )
        else:
            store_first(task.y, own, value, lanes)


@inner
def _start_counts(task: Xnor, odds: Any, corner: int, counts: Any) -> None:
    total, bands = np.uint32(0), task.bands
    for row in range(task.window.height):
        for column in range(task.window.width):
            total += element(
                odds, corner + row * bands.row_gap * bands.columns + column * bands.column_gap
            )
    store(counts, 0, splat(np.uint16(total), 64))


def _convolution(by_tables: bool) -> Kernel[Xnor]:
    """Each method is compiled apart, so that a CPU only meets its own."""

    def convolve(task: Xnor, job: int, room: Floats) -> None:
        """A job is one group of blocks on one band. Pixels go in pairs that lie side by side."""
        bands, window, layer = task.bands, task.window, task.layer
        per_picture, band, group = (
            parts_of(bands.height, bands.band),
            job // bands.groups,
            job % bands.groups,
        )
        picture, top = band // per_picture, band % per_picture * bands.band
        rows = min(bands.band, bands.height - top)
        staged = (rows - 1) * window.down + bands.extent
        size, bits = staged * bands.columns * bands.depth, room + 2 * PIXELS * BLOCK
        picks = bits + size + SLACK
        odds, apart = typed(picks + 4 * size + 2 * SLACK, np.uint32), window.across * bands.depth
        _stage(task, picture, top * window.down - window.top, staged, bits, odds)
        if by_tables:
            xnor_counts.pick_tables(bits, size + 4, apart, picks)

        blocks, counts = parts_of(layer.filters, BLOCK), typed(room, np.uint16)
        for block in range(group * blocks // bands.groups, (group + 1) * blocks // bands.groups):
            weights, row, column = layer.weights + block * layer.block_size, 0, 0
            while row < rows:
                pairs = (row, column), _next_pair(row, column, bands.width)
                row, column = _next_pair(*pairs[1], bands.width)
                a = _corner(task, *pairs[0])
                b = _corner(task, *pairs[1]) if pairs[1][0] < rows else a
                if by_tables:
                    for pixel, corner in enumerate((a, a + window.across, b, b + window.across)):
                        _start_counts(
                            task, odds, corner, typed(room + 2 * pixel * BLOCK, np.uint16)
                        )
                    first, second = picks + 4 * a * bands.depth, picks + 4 * b * bands.depth
                    xnor_counts.count_by_tables(
                        first, second, task.runs, layer.tables, weights, counts
                    )
                else:
                    first, second = bits + a * bands.depth, bits + b * bands.depth
                    xnor_counts.count_by_words(
                        (first, first + apart, second, second + apart), task.runs, weights, counts
                    )
                for pixel in range(PIXELS):
                    y, x = pairs[pixel // 2][0], pairs[pixel // 2][1] + pixel % 2
                    if y < rows and x < bands.width:
                        within, own = (
                            (top + y) * bands.width + x,
                            typed(room + 2 * pixel * BLOCK, np.uint16),
                        )
                        _finish(
                            task,
                            own,
                            block * BLOCK,
                            picture * bands.height * bands.width + within,
                            within,
                        )

    convolve.__name__ += "_by_tables" * by_tables
    return Kernel(convolve)


@inner
def _next_pair(row: int, column: int, width: int) -> tuple[int, int]:
    return (row, column + 2) if column + 2 < width else (row + 1, 0)


@inner
def _corner(task: Xnor, row: int, column: int) -> int:
    return row * task.window.down * task.bands.columns + column * task.window.across


CONVOLUTIONS = {"avx2": _convolution(True), "portable": _convolution(False)}
