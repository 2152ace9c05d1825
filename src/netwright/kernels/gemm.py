"""The GEMM of the float kernels, built on a micro-kernel with a register tile of 6 x 16 or 6 x 32.

The right matrix is packed into panels of 16 or 32 columns, each stored row by row. The left matrix
is only read one broadcast scalar at a time, so it needs no packing and can be a strided view, such
as the windows of an image.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from netwright.kernels.feature_maps import Epilogue, leaky_relu
from netwright.kernels.jit import ceil_div, cpu_features, inlined, outlined
from netwright.kernels.simd import (
    LANES,
    FloatPtr,
    load,
    load_masked,
    load_scalar,
    multiply_add,
    prefetch,
    splat,
    store_masked,
)

TILE_ROWS = 6
MAX_PANEL_WIDTH = 2 * LANES if "avx512f" in cpu_features() else LANES
"""A tile of this width takes twelve vector registers."""


class Rows(NamedTuple):
    """The addresses of a matrix's rows, which come in lines of `per_line` as an image's pixels do.

    Row `i` starts `i // per_line * line_stride + i % per_line * stride` floats after `data`.
    """

    data: FloatPtr
    per_line: int
    stride: int
    line_stride: int


class Reduction(NamedTuple):
    """The reduction (K) axis of the left matrix, as `runs` runs of `length` elements.

    Element `i` of run `r` is `r * run_stride + i * stride` floats after the start of its row.
    """

    runs: int
    length: int
    stride: int
    run_stride: int


class Panel(NamedTuple):
    """One packed panel of the right matrix, as K x `width`, and the memory to prefetch."""

    data: FloatPtr
    width: int
    prefetch_from: FloatPtr
    prefetch_count: int
    """The number of floats, from `prefetch_from` on, that the next GEMM will need."""


def panel_width(columns: int) -> int:
    """Return the widest panel width that does not add too much padding to these columns."""
    padding = -columns % MAX_PANEL_WIDTH
    return MAX_PANEL_WIDTH if padding < LANES or columns > 4 * MAX_PANEL_WIDTH else LANES


@inlined
def _row_offsets(rows: Rows, reciprocal: int, first: int, last: int) -> tuple[int, ...]:
    """Return the offsets of a tile's rows. Those past the last row repeat it.

    `reciprocal` is `2**40 // per_line + 1`, which turns a division into a multiplication.
    """
    skip = rows.line_stride - rows.per_line * rows.stride

    def offset(row: int) -> int:
        return min(row, last) * rows.stride + (min(row, last) * reciprocal >> 40) * skip

    return (
        offset(first),
        offset(first + 1),
        offset(first + 2),
        offset(first + 3),
        offset(first + 4),
        offset(first + 5),
    )


def _gemm_for(width: int) -> Callable[..., None]:
    """Return the GEMM for panels of this width, which has to be a compile-time constant."""

    @inlined
    def micro_kernel(
        x: FloatPtr,
        offsets: tuple[int, ...],
        reduction: Reduction,
        panel: FloatPtr,
        bias: Any,
        prefetch_from: FloatPtr,
        prefetch_stride: int,
    ) -> Any:
        """Accumulate one tile in registers, starting from the bias."""
        a, b, c = x + 4 * offsets[0], x + 4 * offsets[1], x + 4 * offsets[2]
        d, e, f = x + 4 * offsets[3], x + 4 * offsets[4], x + 4 * offsets[5]
        sum_a = sum_b = sum_c = sum_d = sum_e = sum_f = bias
        k = 0
        for run in range(reduction.runs):
            at = run * reduction.run_stride
            stop = k + reduction.length * width
            while k < stop:
                w = load(panel, k, width)
                prefetch(prefetch_from, 0)
                sum_a = multiply_add(splat(load_scalar(a, at), width), w, sum_a)
                sum_b = multiply_add(splat(load_scalar(b, at), width), w, sum_b)
                sum_c = multiply_add(splat(load_scalar(c, at), width), w, sum_c)
                sum_d = multiply_add(splat(load_scalar(d, at), width), w, sum_d)
                sum_e = multiply_add(splat(load_scalar(e, at), width), w, sum_e)
                sum_f = multiply_add(splat(load_scalar(f, at), width), w, sum_f)
                at += reduction.stride
                k += width
                prefetch_from += prefetch_stride
        return sum_a, sum_b, sum_c, sum_d, sum_e, sum_f

    @outlined
    def gemm(
        x: Rows,
        count: int,
        reduction: Reduction,
        panel: Panel,
        y: Rows,
        columns: int,
        epilogue: Epilogue,
    ) -> None:
        zeros = splat(np.float32(0), width)
        slope = splat(np.float32(epilogue.slope), width)
        bias = load_masked(epilogue.bias, 0, width, columns) if epilogue.bias else zeros
        x_reciprocal = 2**40 // x.per_line + 1
        y_reciprocal = 2**40 // y.per_line + 1
        steps = reduction.runs * reduction.length
        prefetch_stride = ceil_div(4 * panel.prefetch_count, ceil_div(count, TILE_ROWS) * steps)
        for first in range(0, count, TILE_ROWS):
            offsets = _row_offsets(x, x_reciprocal, first, count - 1)
            prefetch_from = panel.prefetch_from + first // TILE_ROWS * steps * prefetch_stride
            tile = micro_kernel(
                x.data, offsets, reduction, panel.data, bias, prefetch_from, prefetch_stride
            )
            targets = _row_offsets(y, y_reciprocal, first, count - 1)
            for row in range(TILE_ROWS):
                if first + row < count:
                    value = tile[row]
                    if epilogue.shortcut:
                        value += load_masked(epilogue.shortcut, targets[row], width, columns)
                    if epilogue.slope != 1:
                        value = leaky_relu(value, slope, zeros)
                    store_masked(y.data, targets[row], value, columns)

    return gemm


_narrow = _gemm_for(LANES)
_wide = _gemm_for(MAX_PANEL_WIDTH) if MAX_PANEL_WIDTH > LANES else _narrow


@inlined
def gemm(
    x: Rows,
    count: int,
    reduction: Reduction,
    panel: Panel,
    y: Rows,
    columns: int,
    epilogue: Epilogue,
) -> None:
    """Compute `y = epilogue(x @ panel)` for `count` rows, storing at most `columns` columns."""
    if panel.width == LANES:
        _narrow(x, count, reduction, panel, y, columns, epilogue)
    else:
        _wide(x, count, reduction, panel, y, columns, epilogue)
