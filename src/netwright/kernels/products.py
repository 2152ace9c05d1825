"""The matrix product at the heart of the float kernels: six rows by one panel at a time.

A panel is 16 or 32 columns of the right matrix, row after row. The left matrix is only ever read a
number at a time, so it may lie where it is: in an image, for instance.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from netwright.kernels.jit import cpu_features, inner, outlined, parts_of
from netwright.kernels.maps import Finish, leaky
from netwright.kernels.vectors import (
    LANES,
    Floats,
    element,
    load,
    load_first,
    multiply_add,
    prefetch,
    splat,
    store_first,
)

ROWS = 6
WIDEST = 2 * LANES if "avx512f" in cpu_features() else LANES
"""Six rows of this many fill twelve registers."""


class Rows(NamedTuple):
    """Where the rows of a matrix start: in lines of `per_line`, as the pixels of an image do."""

    floats: Floats
    per_line: int
    step: int
    line_step: int


class Terms(NamedTuple):
    """Where the terms of a row are, from its start: in runs of `length`."""

    runs: int
    length: int
    step: int
    run_step: int


class Panel(NamedTuple):
    floats: Floats
    width: int
    ahead: Floats
    ahead_count: int
    """The floats that the next product will wait for, and which are fetched during this one."""


def panel_width(columns: int) -> int:
    return WIDEST if -columns % WIDEST < LANES or columns > 4 * WIDEST else LANES


@inner
def _starts(rows: Rows, reciprocal: int, first: int, last: int) -> tuple[int, ...]:
    """Past the last row, that one again."""
    skip = rows.line_step - rows.per_line * rows.step

    def start(row: int) -> int:
        return min(row, last) * rows.step + (min(row, last) * reciprocal >> 40) * skip

    return (
        start(first),
        start(first + 1),
        start(first + 2),
        start(first + 3),
        start(first + 4),
        start(first + 5),
    )


def _multiplier(width: int) -> Callable[..., None]:
    @inner
    def sums(
        x: Floats,
        starts: tuple[int, ...],
        terms: Terms,
        panel: Floats,
        bias: Any,
        ahead: Floats,
        pace: int,
    ) -> Any:
        a, b, c = x + 4 * starts[0], x + 4 * starts[1], x + 4 * starts[2]
        d, e, f = x + 4 * starts[3], x + 4 * starts[4], x + 4 * starts[5]
        sum_a = sum_b = sum_c = sum_d = sum_e = sum_f = bias
        done = 0
        for run in range(terms.runs):
            at, stop = run * terms.run_step, done + terms.length * width
            while done < stop:
                w = load(panel, done, width)
                prefetch(ahead, 0)
                sum_a = multiply_add(splat(element(a, at), width), w, sum_a)
                sum_b = multiply_add(splat(element(b, at), width), w, sum_b)
                sum_c = multiply_add(splat(element(c, at), width), w, sum_c)
                sum_d = multiply_add(splat(element(d, at), width), w, sum_d)
                sum_e = multiply_add(splat(element(e, at), width), w, sum_e)
                sum_f = multiply_add(splat(element(f, at), width), w, sum_f)
                at, done, ahead = at + terms.step, done + width, ahead + pace
        return sum_a, sum_b, sum_c, sum_d, sum_e, sum_f

    @outlined
    def multiply(
        x: Rows, count: int, terms: Terms, panel: Panel, y: Rows, columns: int, finish: Finish
    ) -> None:
        zeros, slope = splat(np.float32(0), width), splat(np.float32(finish.slope), width)
        bias = load_first(finish.bias, 0, width, columns) if finish.bias else zeros
        per_x, per_y = 2**40 // x.per_line + 1, 2**40 // y.per_line + 1
        steps = terms.runs * terms.length
        pace = parts_of(4 * panel.ahead_count, parts_of(count, ROWS) * steps)
        for first in range(0, count, ROWS):
            starts, ahead = (
                _starts(x, per_x, first, count - 1),
                panel.ahead + first // ROWS * steps * pace,
            )
            results = sums(x.floats, starts, terms, panel.floats, bias, ahead, pace)
            targets = _starts(y, per_y, first, count - 1)
            for row in range(ROWS):
                if first + row < count:
                    value = results[row]
                    if finish.added:
                        value += load_first(finish.added, targets[row], width, columns)
                    if finish.slope != 1:
                        value = leaky(value, slope, zeros)
                    store_first(y.floats, targets[row], value, columns)

    return multiply


_narrow = _multiplier(LANES)
_wide = _multiplier(WIDEST) if WIDEST > LANES else _narrow


@inner
def multiply(
    x: Rows,
    count: int,
    terms: Terms,
    panel: Panel,
    y: Rows,
    columns: int,
    finish: Finish,
) -> None:
    """`count` rows of `x` by a panel. Of each result, no more than `columns` are stored."""
    if panel.width == LANES:
        _narrow(x, count, terms, panel, y, columns, finish)
    else:
        _wide(x, count, terms, panel, y, columns, finish)
