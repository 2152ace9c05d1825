"""Planning a window's walk over a feature map, and splitting its transpose into phases."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from netwright.engine.cpu import budget
from netwright.engine.cpu.epilogue_plan import EpiloguePlan
from netwright.kernels.feature_maps import FeatureMap, Grid, Window
from netwright.kernels.jit import target as cpu
from netwright.kernels.jit.ir import ceil_div, round_up
from netwright.kernels.jit.kernel import Fixed
from netwright.kernels.jit.memory import CACHE_LINE
from netwright.kernels.jit.program import Recorder
from netwright.kernels.sliding import Stretch, Walk

_MOST_OVERLAP = 1.15


def _stretches(
    inputs: int, window: Window, outputs: int, most: int, *, overlap: bool
) -> Iterator[Stretch]:
    """Cut a row into strips of at most `most` outputs.

    Each pattern of strips is compiled anew. With `overlap`, the last strip moves back until it is
    full, so that nearly all widths share a few patterns.
    """
    strip = budget.evenly(outputs, most)
    if overlap and outputs > most:
        strip = most if round_up(outputs, most) <= _MOST_OVERLAP * outputs else (most + 1) // 2
    strips = []
    for first in range(0, outputs, strip):
        column = min(first, outputs - strip) if overlap else first
        count = min(strip, outputs - column)
        left = column * window.stride_x - window.pad_left
        _, reach = window.reach(Grid(1, 1, count))
        pattern = count, max(-left, 0), min(inputs - left, reach)
        strips.append((pattern, overlap and first + strip >= outputs, column))
    for (pattern, _), alike in itertools.groupby(strips, lambda each: each[:2]):
        columns = [column for *_, column in alike]
        count, start, stop = map(Fixed, pattern)
        yield Stretch(count, start, stop, columns[0], len(columns))


def plan_walk(
    x: FeatureMap, window: Window, outputs: Grid, threads: int, strip: int, *, sums: bool
) -> tuple[Walk, int, int]:
    """Return a walk in strips of at most `strip` outputs, with its numbers of bands and of jobs.

    A kernel that `sums` over its outputs must not compute any of them twice.
    """
    stretches = tuple(_stretches(x.width, window, outputs.width, strip, overlap=not sums))
    lines = outputs.images * outputs.height
    bands = budget.jobs(lines, threads, outputs.width * x.channels * window.height)
    blocks = threads if lines < 4 * threads and x.channels >= 4 * CACHE_LINE * threads else 1
    block = round_up(ceil_div(x.channels, blocks), CACHE_LINE)
    along_rows = "width", "stride_x", "dilation_x"
    window = window._replace(**{name: Fixed(getattr(window, name)) for name in along_rows})
    tail = Fixed(x.channels % cpu.lanes())
    ahead = budget.lookahead(x.grid.size, x.channels)
    walk = Walk(window, x.height, outputs, stretches, bands, x.channels, block, tail, ahead)
    return walk, bands, bands * ceil_div(x.channels, block)


class Phase(NamedTuple):
    """Every stride-th position along an axis of a window's input, and the taps that reach those."""

    positions: range
    taps: range
    """In descending order, which is that of the outputs that they come from."""
    pad: int
    dilation: int


def transposed(
    recorder: Recorder,
    window: Window,
    plan: EpiloguePlan,
    produce: Callable[[Window, range, range, EpiloguePlan], None],
) -> None:
    """Record the transpose of a window's operation, which leads back to its input's pixels.

    Each phase of the rows and columns is a window of stride 1 over the output. `produce` gets that
    window, the original's rows and columns of taps, and the phase's part of the epilogue.
    """
    _, height, width = plan.grid
    rows = _phases(window.height, window.stride_y, window.pad_top, window.dilation_y, height)
    columns = _phases(window.width, window.stride_x, window.pad_left, window.dilation_x, width)
    for row, column in itertools.product(rows, columns):
        part = plan.sliced(row.positions, column.positions)
        if row.taps and column.taps:
            sizes = len(row.taps), len(column.taps), 1, 1
            flipped = Window(*sizes, row.pad, column.pad, row.dilation, column.dilation)
            produce(flipped, row.taps, column.taps, part)
        else:
            part.run(recorder)


def _phases(kernel: int, stride: int, pad: int, dilation: int, length: int) -> Iterator[Phase]:
    common = math.gcd(stride, dilation)
    for first in range(min(stride, length)):
        reaching = (tap for tap in range(kernel) if (first + pad - tap * dilation) % stride == 0)
        last = max(reaching, default=-1)
        taps = range(last, -1, -(stride // common))
        shift = (last * dilation - first - pad) // stride
        yield Phase(range(first, length, stride), taps, shift, dilation // common)
