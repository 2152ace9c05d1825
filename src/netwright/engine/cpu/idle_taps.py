"""Dropping the taps of a convolution that meet only padding, as on a tiny input or when dilated."""

import itertools
from typing import NamedTuple

from netwright.engine.cpu.methods import Depthwise, Filters, Problem
from netwright.kernels.feature_maps import FeatureMap, Grid
from netwright.kernels.jit.ir import ceil_div

_WORTH_SPLITTING = 0.8
"""The fraction of the work that may remain. Each zone has its own packed weights."""


class _Axis(NamedTuple):
    """A window along the rows or the columns of its input."""

    taps: int
    stride: int
    pad: int
    dilation: int
    inputs: int

    def live(self, outputs: range) -> range:
        """Return the taps that meet the input at some of these outputs, or all if none does."""
        first = ceil_div(max(self.pad - outputs[-1] * self.stride, 0), self.dilation)
        stop = ceil_div(self.inputs + self.pad - outputs[0] * self.stride, self.dilation)
        return range(first, min(stop, self.taps)) or range(self.taps)

    def pad_for(self, outputs: range, taps: range) -> int:
        """Return the padding of the window that has only these outputs and taps."""
        return self.pad - outputs.start * self.stride - taps.start * self.dilation

    def zones(self, outputs: int) -> list[range]:
        """Return the runs of outputs that have the same live taps."""
        groups = itertools.groupby(range(outputs), lambda at: self.live(range(at, at + 1)))
        return [range(run[0], run[-1] + 1) for run in (list(group) for _, group in groups)]

    def work(self, zones: list[range]) -> int:
        return sum(len(zone) * len(self.live(zone)) for zone in zones)


def _axes(problem: Problem, x: FeatureMap) -> tuple[_Axis, _Axis]:
    window = problem.window
    return (
        _Axis(window.height, window.stride_y, window.pad_top, window.dilation_y, x.height),
        _Axis(window.width, window.stride_x, window.pad_left, window.dilation_x, x.width),
    )


def zones(problem: Problem, x: FeatureMap, *, is_frozen: bool) -> list[tuple[range, range]]:
    """Return the rows and columns of the parts of the output that are best computed apart."""
    _, height, width = problem.outputs
    down, across = _axes(problem, x)
    if is_frozen and max(down.dilation, across.dilation) > 1 and not Depthwise.fits(problem):
        rows, columns = down.zones(height), across.zones(width)
        whole = down.work([range(height)]) * across.work([range(width)])
        if down.work(rows) * across.work(columns) <= _WORTH_SPLITTING * whole:
            return list(itertools.product(rows, columns))
    return [(range(height), range(width))]


def dropped(
    problem: Problem, filters: Filters, x: FeatureMap, rows: range, columns: range
) -> tuple[Problem, Filters]:
    """Return the convolution that gives some rows and columns of the output, without idle taps."""
    down, across = _axes(problem, x)
    tap_rows, tap_columns = down.live(rows), across.live(columns)
    window = problem.window._replace(
        height=len(tap_rows),
        width=len(tap_columns),
        pad_top=down.pad_for(rows, tap_rows),
        pad_left=across.pad_for(columns, tap_columns),
    )
    outputs = Grid(x.images, len(rows), len(columns))
    data = filters.data + (tap_rows.start * filters.row + tap_columns.start * filters.column)
    return problem._replace(outputs=outputs, window=window), filters._replace(data=data)
