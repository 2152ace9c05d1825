"""Binary (XNOR) convolution, which counts the bits in which inputs and weights differ.

A pixel's signs are packed along its channels into 32-bit words, with 1 for +1 and 0 in the unused
bits, so a packed feature map is N x H x W x words. `xnor_counts` has the micro-kernels.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from netwright.kernels import xnor_counts
from netwright.kernels.feature_maps import FeatureMap, Window
from netwright.kernels.jit.ir import (
    Variable,
    ceil_div,
    loop,
    maximum,
    minimum,
    round_up,
    select,
    share_bounds,
    when,
)
from netwright.kernels.jit.kernel import Job
from netwright.kernels.jit.vectors import Pointer, Vector, splat, vectors
from netwright.kernels.xnor_counts import BLOCK, PIXELS, Method, Runs
from netwright.spec.types import Array

WORD = 32
SLACK = 64
"""The bytes after each section of the scratch buffer, into which whole vectors may reach."""
TERMS = LIMIT, BASE, SLOPE, SCALE, BIAS, GAIN = range(6)
"""The rows of the table of per-filter coefficients. See `Layer`."""


def pack_bits(signs: Array) -> Array:
    """Pack booleans into 32-bit words along their last axis, with the first in the lowest bit."""
    padding = [(0, 0)] * (signs.ndim - 1) + [(0, -signs.shape[-1] % WORD)]
    bits = np.packbits(np.pad(signs, padding), axis=-1, bitorder="little")
    return np.ascontiguousarray(bits).view(np.uint32)


class Signs(NamedTuple):
    """How floats are binarised: to the bit `(x >= limit) != flip`, for each channel."""

    limits: Pointer
    """The thresholds, padded with infinity to a whole word."""
    flips: Pointer
    """The packed flips."""
    tail: int
    """The number of channels in the last word, if that is not full."""
    non_finite: Pointer
    """A flag, which is set to 1 if a sum of inputs is not finite."""


class Layer(NamedTuple):
    """A binary layer's packed weights and its epilogue.

    `y = ((base + slope * count + offset) * scale + bias) * gain + shortcut`, where `count` is the
    number of differing bits. `y` is stored as floats, or binarised and packed.
    """

    method: Method
    weights: Pointer
    block_size: int
    """The size in bytes of the weights of one block of filters."""
    filters: int
    tail: int
    terms: Pointer
    """A row for each of `TERMS`, padded to whole blocks of filters."""
    is_scaled: bool
    flips: Pointer | None
    """The output's packed flips, or None for an output of floats."""
    border: Pointer
    """The packed pixel that pads the input."""
    tables: Pointer
    """`xnor_counts.TABLES`."""


class Bands(NamedTuple):
    """How the output is cut into bands of rows, each with a packed, padded copy of its input."""

    height: int
    width: int
    """The height and the width are the output's."""
    band: int
    """The number of output rows in a band."""
    groups: int
    """The number of groups of blocks, which is above 1 if the threads have too few bands."""
    columns: int
    """The width of the copy."""
    depth: int
    """The size in bytes of a pixel in the copy."""
    extent: int
    """The number of input rows that a window spans."""
    row_dilation: int
    column_dilation: int
    offsets: Pointer | None
    """The corrections for zero padding, as output pixels x filters (in whole blocks)."""


def _bits(values: Vector, limits: Pointer, flips: Pointer, first: int) -> Vector:
    """Return the word of the 32 channels from `first` on."""
    signs = (values.resized(WORD) >= (limits + first).load(WORD)).bits_as("i32")
    return signs ^ (flips.of("i32") + first // WORD).load()


class _Packer:
    """Reads a pixel as words. Floats are binarised, and are summed to catch a NaN or infinity."""

    def __init__(self, x: FeatureMap, signs: Signs | None) -> None:
        self._x = x
        self._signs = signs
        self._sums = Variable(splat(0, WORD))

    def words(self, image: int, row: int, column: int) -> Iterator[tuple[int, Vector]]:
        pixel = self._x.at(image, row, column)
        if self._signs is None:
            yield from ((i, (pixel.of("i32") + i).load()) for i in loop(self._x.channels))
            return
        limits, flips, tail, _ = self._signs
        for channel, lanes in vectors(0, self._x.channels, tail, WORD):
            values = (pixel + channel).load(lanes).resized(WORD)
            self._sums.value += values
            yield channel // WORD, _bits(values, limits, flips, channel)

    def report(self) -> None:
        if self._signs is not None:
            with when((self._sums.value * 0 != 0).any()):
                self._signs.non_finite.store(splat(1, 1))


def pack(job: Job, x: FeatureMap, signs: Signs, words: FeatureMap) -> None:
    """Binarise `x` into `words`. A job is one row of an image."""
    image, row = divmod(job.number, x.height)
    packer = _Packer(x, signs)
    for column in loop(x.width):
        for index, word in packer.words(image, row, column):
            (words.at(image, row, column).of("i32") + index).store(word)
    packer.report()


class _Scratch(NamedTuple):
    """The sections of a scratch buffer."""

    counts: Pointer
    bits: Pointer
    table_offsets: Pointer
    parities: Pointer
    """The number of odd-parity nibbles in each pixel, and later in its window."""


def _counts_size(bands: Bands) -> int:
    return 2 * BLOCK * (bands.band * (bands.width + 1) + PIXELS)


def scratch_size(bands: Bands, window: Window) -> int:
    """Return the number of floats in the scratch buffer that a job needs."""
    pixels = ((bands.band - 1) * window.stride_y + bands.extent) * bands.columns
    return ceil_div(_counts_size(bands) + pixels * (5 * bands.depth + 4) + 5 * SLACK, 4)


def _split_scratch(scratch: Pointer, bands: Bands, pixels: int) -> _Scratch:
    size = pixels * bands.depth
    bits = scratch.of("i8") + _counts_size(bands)
    offsets, parities = bits + (size + SLACK), bits + (5 * size + 3 * SLACK)
    return _Scratch(scratch.of("i16"), bits, offsets.of("i16"), parities.of("i32"))


def convolve(
    job: Job,
    x: FeatureMap,
    signs: Signs | None,
    window: Window,
    layer: Layer,
    bands: Bands,
    runs: Runs,
    shortcut: FeatureMap | None,
    y: FeatureMap,
) -> None:
    """Pack a band's input, count, and apply the epilogue. A job is one group of blocks on a band.

    Without `signs`, the input is packed already.
    """
    band, group = divmod(job.number, bands.groups)
    image, within = divmod(band, ceil_div(bands.height, bands.band))
    top = within * bands.band
    rows = minimum(bands.band, bands.height - top)
    input_rows = (rows - 1) * window.stride_y + bands.extent
    pixels = input_rows * bands.columns
    scratch = _split_scratch(job.scratch, bands, pixels)

    # A pixel's last word may reach into the next pixel, which is written after it.
    packer = _Packer(x, signs)
    for index in loop(input_rows):
        row = top * window.stride_y - window.pad_top + index
        line = scratch.bits + index * bands.columns * bands.depth
        end = minimum(x.width + window.pad_left, bands.columns)
        first = select((row >= 0) & (row < x.height), minimum(window.pad_left, end), end)
        _pad(line, 0, first, bands.depth, layer.border)
        for column in loop(first, end):
            for at, word in packer.words(image, row, column - window.pad_left):
                ((line + column * bands.depth).of("i32") + at).store(word)
        _pad(line, end, bands.columns, bands.depth, layer.border)
    packer.report()
    if layer.method == "avx2":
        _count_odd_nibbles(window, bands, pixels, scratch)
        distance = window.stride_x * bands.depth
        size = pixels * bands.depth + 4
        xnor_counts.select_tables(scratch.bits, size, distance, scratch.table_offsets)

    blocks = ceil_div(layer.filters, BLOCK)
    for block in loop(*share_bounds(group, bands.groups, blocks)):
        weights = layer.weights.of("i8") + block * layer.block_size
        _count(window, layer, bands, runs, rows, weights, scratch)
        stop = minimum((block + 1) * BLOCK, layer.filters)
        for channel, lanes in vectors(block * BLOCK, stop, layer.tail, WORD):
            counts = scratch.counts + channel % BLOCK
            for index in loop(rows):
                line = counts + index * round_up(bands.width, 2) * BLOCK
                for column in loop(bands.width):
                    pixel = image, top + index, column
                    count = (line + column * BLOCK).load(WORD)
                    _finish(layer, bands, count, pixel, channel, lanes, shortcut, y)


def _pad(line: Pointer, first: int, stop: int, depth: int, border: Pointer) -> None:
    for column in loop(first, stop):
        for at in loop(0, depth, 4):
            (line + (column * depth + at)).store((border.of("i8") + at).load(4))


def _count_odd_nibbles(window: Window, bands: Bands, pixels: int, scratch: _Scratch) -> None:
    """Write the number of odd-parity nibbles in each window to `scratch.parities`."""
    for pixel in loop(pixels):
        total = Variable(splat(0, 1, "i32"))
        for at in loop(0, bands.depth, 8):
            word = (scratch.bits + (pixel * bands.depth + at)).of("i64").load()
            total.value += xnor_counts.odd_nibbles(word << 8 * maximum(at + 8 - bands.depth, 0))
        (scratch.parities + pixel).store(total.value)
    row_step = bands.row_dilation * bands.columns
    reach = (window.height - 1) * row_step + (window.width - 1) * bands.column_dilation
    for first in loop(0, pixels - reach, 16):
        sums = Variable(splat(0, 16, "i32"))
        for row in loop(window.height):
            for column in loop(window.width):
                at = first + row * row_step + column * bands.column_dilation
                sums.value += (scratch.parities + at).load(16)
        (scratch.parities + first).store(sums.value)


def _count(
    window: Window,
    layer: Layer,
    bands: Bands,
    runs: Runs,
    rows: int,
    weights: Pointer,
    scratch: _Scratch,
) -> None:
    """Run the micro-kernel over a band for one block, on two pairs of pixels at a time."""
    per_row = ceil_div(bands.width, 2)
    for first in loop(0, rows * per_row, 2):
        pairs = (divmod(minimum(first + i, rows * per_row - 1), per_row) for i in (0, 1))
        starts = [
            row * window.stride_y * bands.columns + 2 * pair * window.stride_x
            for row, pair in pairs
        ]
        corners = [start + step for start in starts for step in (0, window.stride_x)]
        counts = scratch.counts + first * 2 * BLOCK
        if layer.method == "avx2":
            for pixel, corner in enumerate(corners):
                odd = (scratch.parities + corner).load()
                (counts + pixel * BLOCK).store(splat(odd, BLOCK, "i16"))
            offsets = [scratch.table_offsets + 2 * start * bands.depth for start in starts]
            xnor_counts.count_by_tables(offsets, runs, layer.tables, weights, counts)
        else:
            bits = [scratch.bits + corner * bands.depth for corner in corners]
            xnor_counts.count_by_words(bits, runs, weights, counts)


def _finish(
    layer: Layer,
    bands: Bands,
    count: Vector,
    pixel: tuple[int, int, int],
    channel: int,
    lanes: int,
    shortcut: FeatureMap | None,
    y: FeatureMap,
) -> None:
    """Turn one pixel's counts for 32 filters into outputs, and store them."""
    pitch = round_up(layer.filters, BLOCK)

    def term(row: int) -> Vector:
        return (layer.terms + (row * pitch + channel)).load(WORD)

    value = term(BASE) + term(SLOPE) * count.to("i32").to("float")
    if bands.offsets is not None:
        _, row, column = pixel
        value += (bands.offsets + ((row * bands.width + column) * pitch + channel)).load(WORD)
    if layer.is_scaled:
        value = (value * term(SCALE) + term(BIAS)) * term(GAIN)
    value = value.resized(lanes)
    if shortcut is not None:
        value += (shortcut.at(*pixel) + channel).load(lanes)
    if layer.flips is None:
        (y.at(*pixel) + channel).store(value)
    else:
        word = _bits(value, layer.terms + LIMIT * pitch, layer.flips, channel)
        (y.at(*pixel).of("i32") + channel // WORD).store(word)
