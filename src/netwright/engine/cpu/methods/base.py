"""What all methods of convolution share: the problem, the register tile, and packed weights."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from netwright.engine.cpu.copies import copy, fill_zeros
from netwright.engine.cpu.epilogue_plan import EpiloguePlan, add_rows
from netwright.kernels.feature_maps import FeatureMap, Grid, Window
from netwright.kernels.gemm import Tile
from netwright.kernels.jit import target as cpu
from netwright.kernels.jit.ir import ceil_div
from netwright.kernels.jit.kernel import Fixed
from netwright.kernels.jit.program import Recorder
from netwright.kernels.jit.vectors import Pointer

_MAX_ROWS = 8
"""Each row of a tile takes a register for its address."""
_LATENCY = 4
"""The cycles of a multiply-add, of which a core starts two in each."""


class Problem(NamedTuple):
    """The sizes of a convolution. The channels and the filters are those of one group."""

    outputs: Grid
    groups: int
    channels: int
    filters: int
    window: Window


class Filters(NamedTuple):
    """A convolution's weights, by their strides. Negative ones flip the filters."""

    data: Pointer
    group: int
    filter: int
    row: int
    column: int
    channel: int

    def transposed(self, rows: range, columns: range) -> "Filters":
        """Return these taps, with the filters and the channels swapped."""
        data = self.data + (rows.start * self.row + columns.start * self.column)
        taps = self.row * rows.step, self.column * columns.step
        return Filters(data, self.group, self.channel, *taps, self.filter)


class Method(ABC):
    """One way to convolve, blocked for one problem and one number of threads."""

    name: str

    def __init__(self, problem: Problem, threads: int) -> None:
        self.problem = problem
        self.threads = threads

    @property
    @abstractmethod
    def layout(self) -> Hashable:
        """Methods with equal layouts can share their packed weights."""

    @property
    @abstractmethod
    def packed_size(self) -> int:
        """The number of floats in the packed weights."""

    def cost(self, *, is_frozen: bool) -> float:
        """Return the estimated cycles of a forward pass on one core."""
        return 0.0

    @abstractmethod
    def pack(self, recorder: Recorder, filters: Filters, packed: Pointer) -> None:
        """Write the weights in the layout that `convolve` takes."""

    @abstractmethod
    def convolve(
        self, recorder: Recorder, x: FeatureMap, packed: Pointer, plan: EpiloguePlan
    ) -> None:
        """Hand the convolution of `x` to an epilogue."""

    @abstractmethod
    def weight_gradient(
        self, recorder: Recorder, x: FeatureMap, dy: FeatureMap, gradient: Filters
    ) -> None:
        """Write the gradient of the weights."""


def choose_tile(rows: int, columns: int) -> tuple[Tile, float]:
    """Return the best register tile for a matrix, and its cycles for one step of the reduction."""
    lanes, registers = cpu.lanes(), cpu.host().registers

    def cycles(height: int, vectors: int) -> float:
        return max(height * vectors / 2, (height + vectors) / 2 + 0.5, _LATENCY) + 0.1

    def options() -> Iterator[tuple[Tile, float]]:
        for vectors in (2, 3, 4, 1, 6):
            most = min((registers - vectors - 1) // vectors, _MAX_ROWS)
            for height in dict.fromkeys([min(most, rows), min(max(most - 1, 1), rows)]):
                whole, rest = divmod(columns, vectors * lanes)
                last = cycles(height, ceil_div(rest, lanes)) if rest else 0
                total = ceil_div(rows, height) * (whole * cycles(height, vectors) + last)
                yield Tile(height, vectors * lanes, rest), total

    # The first that is nearly the best, so that layers share their compiled code.
    least = min(total for _, total in options())
    return next(option for option in options() if option[1] <= 1.02 * least)


def unroll_for(length: int) -> Fixed:
    """Return how far to unroll a reduction over runs of this length."""
    return Fixed(math.gcd(length, 4) if length % 3 or length % 4 == 0 else 3)


class Panels(NamedTuple):
    """A layout of weights in panels of `width` filters, which are the innermost axis."""

    width: int
    group: int
    panel: int
    tap: int
    """The strides between groups, panels and taps. That between channels is the width."""

    def pack(
        self, recorder: Recorder, problem: Problem, filters: Filters, packed: Pointer, size: int
    ) -> None:
        """Copy the filters into `size` floats, with zeros to fill their last vector."""
        if problem.filters % cpu.lanes():
            fill_zeros(recorder, packed, size)
        for source, target, axes in self._pieces(problem, filters, packed):
            copy(recorder, source, target, axes)

    def unpack(self, recorder: Recorder, problem: Problem, packed: Pointer, into: Filters) -> None:
        for target, source, axes in self._pieces(problem, into, packed):
            copy(recorder, source, target, [(size, b, a) for size, a, b in axes])

    def _pieces(
        self, problem: Problem, filters: Filters, packed: Pointer
    ) -> Iterator[tuple[Pointer, Pointer, list[tuple[int, int, int]]]]:
        """Yield the addresses and the axes of the whole panels, and then those of the last."""
        window = problem.window
        whole, rest = divmod(problem.filters, self.width)
        for first, count, width in ((0, whole, self.width), (whole, 1, rest)):
            axes = [
                (problem.groups, filters.group, self.group),
                (count, filters.filter * self.width, self.panel),
                (window.height, filters.row, self.tap * window.width),
                (window.width, filters.column, self.tap),
                (problem.channels, filters.channel, self.width),
                (width, filters.filter, 1),
            ]
            start = filters.data + first * self.width * filters.filter
            yield start, packed + first * self.panel, axes


def add_copies(recorder: Recorder, copies: Pointer, count: int, size: int, total: Pointer) -> None:
    """Sum consecutive copies of an array into `total`, which may be the first."""
    if count > 1 or total != copies:
        add_rows(
            recorder, copies, count, size, EpiloguePlan.storing(FeatureMap.vector(total, size))
        )
