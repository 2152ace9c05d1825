"""Binary (XNOR) convolution, which counts the bits in which inputs and weights differ.

A pixel's signs are packed along its channels into 32-bit words, with 1 for +1 and 0 in the unused
bits, so a packed feature map is N x H x W x words. `xnor_counts` has the micro-kernels.
"""

from typing import Any, NamedTuple

import numpy as np

from netwright.kernels import xnor_counts
from netwright.kernels.feature_maps import FeatureMap, Window, offset_of
from netwright.kernels.jit import Array, ceil_div, inlined, outlined
from netwright.kernels.simd import (
    FloatPtr,
    as_floats,
    as_pointer,
    greater_equal_bits,
    load,
    load_masked,
    load_scalar,
    splat,
    store,
    store_masked,
)
from netwright.kernels.threads import Kernel
from netwright.kernels.xnor_counts import BLOCK, PIXELS, Runs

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
    """How floats are binarised: to the bit `(x >= limit) != flip`, for each channel.

    If `limits` is 0, the feature map is packed already.
    """

    limits: FloatPtr
    """The thresholds, padded with infinity to a whole word."""
    flips: int
    """The address of the packed flips."""
    non_finite: FloatPtr
    """The address of a flag, which is set to 1 if a sum of inputs is not finite."""


class Packing(NamedTuple):
    """The arguments of `pack`."""

    x: FeatureMap
    signs: Signs
    words: int


class Layer(NamedTuple):
    """A binary layer's packed weights and its epilogue.

    `y = ((base + slope * count + offset) * scale + bias) * gain + shortcut`, where `count` is the
    number of differing bits. `y` is stored as floats, or binarised and packed.
    """

    weights: int
    block_size: int
    """The size in bytes of the weights of one block of filters."""
    filters: int
    terms: FloatPtr
    """A row for each of `TERMS`, padded to whole blocks of filters."""
    is_scaled: int
    flips: int
    """The address of the output's packed flips, or 0 for an output of floats."""
    border: int
    """The address of the packed pixel that pads the input."""
    tables: int
    """The address of `xnor_counts.TABLES`."""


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
    offsets: FloatPtr
    """If not 0, the corrections for zero padding, as output pixels x filters (in whole blocks)."""


class Args(NamedTuple):
    """The arguments of the kernels in `CONVOLUTIONS`. `y` and `shortcut` are contiguous NHWC."""

    x: FeatureMap
    signs: Signs
    window: Window
    layer: Layer
    bands: Bands
    runs: Runs
    shortcut: FloatPtr
    y: int


@inlined
def _sign_word(x: FeatureMap, signs: Signs, at: int, word: int, sums: Any) -> tuple[Any, Any]:
    """Return one word of the pixel at `at`, and `sums` plus its values, to catch NaN and inf."""
    if not signs.limits:
        return load_scalar(as_pointer(x.data, np.uint32), at + word), sums
    values = load_masked(x.data, at + word * WORD, 32, x.channels - word * WORD)
    bits = greater_equal_bits(values, load(signs.limits, word * WORD, 32))
    return np.uint32(bits ^ load_scalar(as_pointer(signs.flips, np.uint32), word)), sums + values


@inlined
def _flag_non_finite(signs: Signs, sums: Any) -> None:
    zeros = splat(np.float32(0), 32)
    if greater_equal_bits(sums * zeros, zeros) != 0xFFFFFFFF:
        store(signs.non_finite, 0, splat(np.float32(1), 1))


@Kernel
def pack(args: Packing, line: int, scratch: FloatPtr) -> None:
    """Binarise `x` into `words`, as N x H x W x words. A job is one row of an image."""
    x = args.x
    sums = splat(np.float32(0), 32)
    depth = ceil_div(args.x.channels, WORD)
    start = offset_of(x, line // x.height, line % x.height, 0)
    for column in range(x.width):
        for word in range(depth):
            bits, sums = _sign_word(x, args.signs, start + column * x.pixel_stride, word, sums)
            at = (line * x.width + column) * depth + word
            store(as_pointer(args.words, np.uint32), at, splat(bits, 1))
    _flag_non_finite(args.signs, sums)


class _Scratch(NamedTuple):
    """The addresses of the sections of a scratch buffer."""

    counts: int
    bits: int
    table_offsets: int
    parities: int
    """The number of odd-parity nibbles in each pixel, and later in its window."""


def scratch_size(bands: Bands, window: Window) -> int:
    """Return the number of floats in the scratch buffer that a job needs."""
    pixels = ((bands.band - 1) * window.stride_y + bands.extent) * bands.columns
    counts = 2 * BLOCK * (bands.band * (bands.width + 1) + PIXELS)
    return int(ceil_div(counts + pixels * (5 * bands.depth + 4) + 5 * SLACK, 4))


@inlined
def _split_scratch(scratch: FloatPtr, bands: Bands, input_rows: int) -> _Scratch:
    size = input_rows * bands.columns * bands.depth
    bits = scratch + 2 * BLOCK * (bands.band * (bands.width + 1) + PIXELS)
    return _Scratch(scratch, bits, bits + size + SLACK, bits + 5 * size + 3 * SLACK)


@outlined
def _pack_band(args: Args, image: int, top: int, rows: int, scratch: _Scratch) -> None:
    """Copy a band's input rows to `scratch.bits`, packed and padded."""
    x = args.x
    bands = args.bands
    left = args.window.pad_left
    sums = splat(np.float32(0), 32)
    for row in range(rows):
        start = offset_of(x, image, top + row, -left)
        end = min(x.width + left, bands.columns)
        first = min(left, end) if 0 <= top + row < x.height else end
        # Backwards, since a pixel's last word may reach into the next pixel's first.
        for word in range(ceil_div(x.channels, WORD) - 1, -1, -1):
            line = scratch.bits + row * bands.columns * bands.depth + 4 * word
            border = load_scalar(as_pointer(args.layer.border, np.uint32), word)
            for column in range(bands.columns):
                bits = border
                if first <= column < end:
                    at = start + column * x.pixel_stride
                    bits, sums = _sign_word(x, args.signs, at, word, sums)
                store(as_pointer(line + column * bands.depth, np.uint32), 0, splat(bits, 1))
    _flag_non_finite(args.signs, sums)


@outlined
def _count_odd_nibbles(args: Args, pixels: int, scratch: _Scratch) -> None:
    """Write the number of odd-parity nibbles in each window to `scratch.parities`."""
    bands = args.bands
    parities = as_pointer(scratch.parities, np.uint32)
    for pixel in range(pixels):
        total = splat(np.uint32(0), 1)
        start = scratch.bits + pixel * bands.depth
        for at in range(0, bands.depth, 8):
            word = load_scalar(as_pointer(start + at, np.uint64), 0)
            total += xnor_counts.odd_nibbles(word << np.uint64(8 * max(at + 8 - bands.depth, 0)))
        store(parities, pixel, total)
    reach = (args.window.height - 1) * bands.row_dilation * bands.columns
    for first in range(0, pixels - reach - (args.window.width - 1) * bands.column_dilation, 16):
        sums = splat(np.uint32(0), 16)
        for row in range(0, reach + 1, bands.row_dilation * bands.columns):
            for column in range(args.window.width):
                sums += load(parities, first + row + column * bands.column_dilation, 16)
        store(parities, first, sums)


@outlined
def _epilogue(args: Args, image: int, top: int, rows: int, at: int, counts: Any) -> None:
    """Turn a band's counts into outputs and store them, for the 32 filters from `at` on."""
    layer = args.layer
    bands = args.bands
    pitch = ceil_div(args.layer.filters, BLOCK) * BLOCK
    terms = layer.terms + 4 * at
    lanes = layer.filters - at
    depth = ceil_div(layer.filters, WORD)
    base = load(terms, BASE * pitch, 32)
    slope = splat(load_scalar(terms, SLOPE * pitch), 32)
    for row in range(rows):
        in_image = (top + row) * bands.width
        row_start = row * ceil_div(bands.width, 2) * 2
        first = image * bands.height * bands.width + in_image
        for x in range(bands.width):
            value = base + slope * as_floats(load(counts, (row_start + x) * BLOCK + at % BLOCK, 32))
            if bands.offsets:
                value += load(bands.offsets, (in_image + x) * pitch + at, 32)
            if layer.is_scaled:
                value = value * load(terms, SCALE * pitch, 32) + load(terms, BIAS * pitch, 32)
                value = value * load(terms, GAIN * pitch, 32)
            if args.shortcut:
                value += load_masked(args.shortcut, (first + x) * layer.filters + at, 32, lanes)
            if layer.flips:
                bits = greater_equal_bits(value, load(terms, LIMIT * pitch, 32))
                bits = np.uint32(bits ^ load_scalar(as_pointer(layer.flips, np.uint32), at // WORD))
                word = (first + x) * depth + at // WORD
                store(as_pointer(args.y, np.uint32), word, splat(bits, 1))
            else:
                store_masked(args.y, (first + x) * layer.filters + at, value, lanes)


def _convolution(by_tables: bool) -> Kernel[Args]:
    """Build the kernel of one counting method. Each compiles apart, so a CPU only meets its own."""

    @outlined
    def count(args: Args, rows: int, weights: int, scratch: _Scratch) -> None:
        """Run the micro-kernel over a band for one block, on two pairs of pixels at a time."""
        depth = args.bands.depth
        stride = args.window.stride_x
        width = args.bands.width
        line = args.window.stride_y * args.bands.columns
        row = 0
        column = 0
        target = scratch.counts
        while row < rows:
            a = row * line + column * stride
            row, column = _next_pair(row, column, width)
            b = row * line + column * stride if row < rows else a
            row, column = _next_pair(row, column, width)
            counts = as_pointer(target, np.uint16)
            target += 2 * PIXELS * BLOCK
            if by_tables:
                for pixel, corner in enumerate((a, a + stride, b, b + stride)):
                    odd = np.uint16(load_scalar(as_pointer(scratch.parities, np.uint32), corner))
                    store(counts, pixel * BLOCK, splat(odd, 64))
                a = scratch.table_offsets + 4 * a * depth
                b = scratch.table_offsets + 4 * b * depth
                xnor_counts.count_by_tables(a, b, args.runs, args.layer.tables, weights, counts)
            else:
                a = scratch.bits + a * depth
                b = scratch.bits + b * depth
                distance = stride * depth
                starts = a, a + distance, b, b + distance
                xnor_counts.count_by_words(starts, args.runs, weights, counts)

    def convolve(args: Args, job: int, buffer: FloatPtr) -> None:
        """Pack a band's input, count, and apply the epilogue. A job is one group of blocks."""
        bands, window, layer = args.bands, args.window, args.layer
        per_image = ceil_div(bands.height, bands.band)
        band, group = divmod(job, bands.groups)
        image, top = band // per_image, band % per_image * bands.band
        rows = min(bands.band, bands.height - top)
        blocks = ceil_div(layer.filters, BLOCK)
        input_rows = (rows - 1) * window.stride_y + bands.extent
        scratch = _split_scratch(buffer, bands, input_rows)
        pixels = input_rows * bands.columns
        _pack_band(args, image, top * window.stride_y - window.pad_top, input_rows, scratch)
        if by_tables:
            _count_odd_nibbles(args, pixels, scratch)
            distance = window.stride_x * bands.depth
            xnor_counts.select_tables(
                scratch.bits, pixels * bands.depth + 4, distance, scratch.table_offsets
            )
        for block in range(group * blocks // bands.groups, (group + 1) * blocks // bands.groups):
            count(args, rows, layer.weights + block * layer.block_size, scratch)
            for at in range(block * BLOCK, min(block * BLOCK + BLOCK, layer.filters), WORD):
                _epilogue(args, image, top, rows, at, as_pointer(scratch.counts, np.uint16))

    convolve.__name__ += "_by_tables" * by_tables  # the name is the key in the disk cache
    return Kernel(convolve)


@inlined
def _next_pair(row: int, column: int, width: int) -> tuple[int, int]:
    return (row, column + 2) if column + 2 < width else (row + 1, 0)


CONVOLUTIONS = {"avx2": _convolution(True), "portable": _convolution(False)}
