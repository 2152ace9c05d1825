"""Convolution of signs, as counts of the bits in which inputs and weights differ.

A pixel's signs are packed along its channels into 32-bit words, with 1 for +1 and 0 in the unused
bits. `xnor_counts` has the inner loops.
"""

from typing import Any, NamedTuple

import numpy as np

from netwright.kernels import xnor_counts
from netwright.kernels.jit import Array, inner, outlined, parts_of
from netwright.kernels.maps import Map, Window, location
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
    """For each pixel of an image's result, if any, a row as those of the terms."""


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
    """A job is one row of an image."""
    x, sums, depth = task.x, splat(np.float32(0), 32), parts_of(task.x.channels, WORD)
    start = location(x, line // x.height, line % x.height, 0)
    for column in range(x.width):
        for word in range(depth):
            bits, sums = _word(x, task.signs, start + column * x.pixel_step, word, sums)
            store(
                typed(task.words, np.uint32),
                (line * x.width + column) * depth + word,
                splat(bits, 1),
            )
    _report(task.signs, sums)


class _Room(NamedTuple):
    """The addresses of the parts of a thread's room."""

    counts: int
    bits: int
    picks: int
    odds: int
    """For each pixel, the number of its nibbles that are odd; later, that of its window's."""


def room_size(bands: Bands, window: Window) -> int:
    """In floats."""
    pixels = ((bands.band - 1) * window.down + bands.extent) * bands.columns
    counts = 2 * BLOCK * (bands.band * (bands.width + 1) + PIXELS)
    return int(parts_of(counts + pixels * (5 * bands.depth + 4) + 5 * SLACK, 4))


@inner
def _divided(room: Floats, bands: Bands, staged: int) -> _Room:
    size = staged * bands.columns * bands.depth
    bits = room + 2 * BLOCK * (bands.band * (bands.width + 1) + PIXELS)
    return _Room(room, bits, bits + size + SLACK, bits + 5 * size + 3 * SLACK)


@outlined
def _stage(task: Xnor, image: int, top: int, rows: int, room: _Room) -> None:
    x, bands, left, sums = task.x, task.bands, task.window.left, splat(np.float32(0), 32)
    for row in range(rows):
        start, end = location(x, image, top + row, -left), min(x.width + left, bands.columns)
        first = min(left, end) if 0 <= top + row < x.height else end
        # Backwards, since a pixel's last word may reach into the next pixel's first.
        for word in range(parts_of(x.channels, WORD) - 1, -1, -1):
            line = room.bits + row * bands.columns * bands.depth + 4 * word
            border = element(typed(task.layer.border, np.uint32), word)
            for column in range(bands.columns):
                own = border
                if first <= column < end:
                    own, sums = _word(x, task.signs, start + column * x.pixel_step, word, sums)
                store(typed(line + column * bands.depth, np.uint32), 0, splat(own, 1))
    _report(task.signs, sums)


@outlined
def _count_odd_nibbles(task: Xnor, pixels: int, room: _Room) -> None:
    bands, odds = task.bands, typed(room.odds, np.uint32)
    for pixel in range(pixels):
        total, start = splat(np.uint32(0), 1), room.bits + pixel * bands.depth
        for at in range(0, bands.depth, 8):
            word = element(typed(start + at, np.uint64), 0)
            total += xnor_counts.odd_nibbles(word << np.uint64(8 * max(at + 8 - bands.depth, 0)))
        store(odds, pixel, total)
    reach = (task.window.height - 1) * bands.row_gap * bands.columns
    for first in range(0, pixels - reach - (task.window.width - 1) * bands.column_gap, 16):
        sums = splat(np.uint32(0), 16)
        for row in range(0, reach + 1, bands.row_gap * bands.columns):
            for column in range(task.window.width):
                sums += load(odds, first + row + column * bands.column_gap, 16)
        store(odds, first, sums)


@outlined
def _finish(task: Xnor, image: int, top: int, rows: int, at: int, counts: Any) -> None:
    """A band's results for the 32 filters from `at` on."""
    layer, bands, pitch = task.layer, task.bands, parts_of(task.layer.filters, BLOCK) * BLOCK
    terms, lanes, depth = layer.terms + 4 * at, layer.filters - at, parts_of(layer.filters, WORD)
    base, slope = load(terms, BASE * pitch, 32), splat(element(terms, SLOPE * pitch), 32)
    for row in range(rows):
        within, own = (top + row) * bands.width, row * parts_of(bands.width, 2) * 2
        first = image * bands.height * bands.width + within
        for x in range(bands.width):
            value = base + slope * as_floats(load(counts, (own + x) * BLOCK + at % BLOCK, 32))
            if bands.offsets:
                value += load(bands.offsets, (within + x) * pitch + at, 32)
            if layer.is_scaled:
                value = value * load(terms, SCALE * pitch, 32) + load(terms, BIAS * pitch, 32)
                value = value * load(terms, GAIN * pitch, 32)
            if task.shortcut:
                value += load_first(task.shortcut, (first + x) * layer.filters + at, 32, lanes)
            if layer.flips:
                bits = at_least(value, load(terms, LIMIT * pitch, 32))
                bits = np.uint32(bits ^ element(typed(layer.flips, np.uint32), at // WORD))
                store(typed(task.y, np.uint32), (first + x) * depth + at // WORD, splat(bits, 1))
            else:
                store_first(task.y, (first + x) * layer.filters + at, value, lanes)


def _convolution(by_tables: bool) -> Kernel[Xnor]:
    """Each method is compiled apart, so that a CPU only meets its own."""

    @outlined
    def count(task: Xnor, rows: int, weights: int, room: _Room) -> None:
        """Pixels go in pairs that lie side by side."""
        depth, across, width = task.bands.depth, task.window.across, task.bands.width
        line, row, column, done = task.window.down * task.bands.columns, 0, 0, room.counts
        while row < rows:
            a = row * line + column * across
            row, column = _next_pair(row, column, width)
            b = row * line + column * across if row < rows else a
            row, column = _next_pair(row, column, width)
            counts, done = typed(done, np.uint16), done + 2 * PIXELS * BLOCK
            if by_tables:
                for pixel, corner in enumerate((a, a + across, b, b + across)):
                    odd = np.uint16(element(typed(room.odds, np.uint32), corner))
                    store(counts, pixel * BLOCK, splat(odd, 64))
                picks = room.picks + 4 * a * depth, room.picks + 4 * b * depth
                xnor_counts.count_by_tables(*picks, task.runs, task.layer.tables, weights, counts)
            else:
                a, b, apart = room.bits + a * depth, room.bits + b * depth, across * depth
                xnor_counts.count_by_words((a, a + apart, b, b + apart), task.runs, weights, counts)

    def convolve(task: Xnor, job: int, floats: Floats) -> None:
        """A job is one group of blocks on one band."""
        bands, window, layer = task.bands, task.window, task.layer
        per_image, (band, group) = parts_of(bands.height, bands.band), divmod(job, bands.groups)
        image, top = band // per_image, band % per_image * bands.band
        rows, blocks = min(bands.band, bands.height - top), parts_of(layer.filters, BLOCK)
        staged = (rows - 1) * window.down + bands.extent
        room, pixels = _divided(floats, bands, staged), staged * bands.columns
        _stage(task, image, top * window.down - window.top, staged, room)
        if by_tables:
            _count_odd_nibbles(task, pixels, room)
            apart = window.across * bands.depth
            xnor_counts.pick_tables(room.bits, pixels * bands.depth + 4, apart, room.picks)
        for block in range(group * blocks // bands.groups, (group + 1) * blocks // bands.groups):
            count(task, rows, layer.weights + block * layer.block_size, room)
            for at in range(block * BLOCK, min(block * BLOCK + BLOCK, layer.filters), WORD):
                _finish(task, image, top, rows, at, typed(room.counts, np.uint16))

    convolve.__name__ += "_by_tables" * by_tables
    return Kernel(convolve)


@inner
def _next_pair(row: int, column: int, width: int) -> tuple[int, int]:
    return (row, column + 2) if column + 2 < width else (row + 1, 0)


CONVOLUTIONS = {"avx2": _convolution(True), "portable": _convolution(False)}
