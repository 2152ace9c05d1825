"""Winograd convolution, for square kernels of stride 1."""

import functools
import math
from collections.abc import Hashable

from netwright.engine.cpu import budget
from netwright.engine.cpu.epilogue_plan import EpiloguePlan
from netwright.engine.cpu.methods.base import (
    Filters,
    Method,
    Panels,
    Problem,
    add_copies,
    choose_tile,
    unroll_for,
)
from netwright.kernels import transforms, winograd
from netwright.kernels.feature_maps import FeatureMap, Grid
from netwright.kernels.gemm import Tile
from netwright.kernels.jit import target as cpu
from netwright.kernels.jit.ir import ceil_div, round_up
from netwright.kernels.jit.kernel import Fixed
from netwright.kernels.jit.memory import CACHE_LINE, allocate
from netwright.kernels.jit.program import Recorder
from netwright.kernels.jit.vectors import Pointer
from netwright.kernels.winograd import Tiling, plane_size

SIDES = {3: (4, 6, 7, 8), 5: (6, 7, 8)}
"""The sides of the input tiles to consider, for each size of kernel."""
_TRANSFORM_CYCLES = 7
"""The cost of transforming one vector of a tile."""
_NOT_HIDDEN = 0.3
_FILTER_CYCLES, _READING_CYCLES = 1.8, 0.9
"""The cost of one transformed weight, if it has to be computed or only read."""


class Winograd(Method):
    """Winograd convolution on input tiles of `side` x `side`."""

    def __init__(self, problem: Problem, threads: int, side: int) -> None:
        super().__init__(problem, threads)
        self._side = side
        step = side + 1 - problem.window.height
        images, height, width = problem.outputs
        self._tiles = Grid(images, ceil_div(height, step), ceil_div(width, step))
        self._tile, self._cycles = choose_tile(self._tiles.size, problem.filters)
        self._panels = ceil_div(problem.filters, self._tile.width)
        self._tap_size = self._panels * problem.channels * self._tile.width
        self.name = f"Winograd {step}x{step}"

    @staticmethod
    def sides(problem: Problem) -> tuple[int, ...]:
        """Return the sides of the tiles that suit a problem, if any do."""
        window = problem.window
        steps = window.stride_y, window.stride_x, window.dilation_y, window.dilation_x
        is_plain = max(steps) == 1 and window.height == window.width
        return SIDES.get(window.height, ()) if is_plain else ()

    @property
    def layout(self) -> Hashable:
        return self.name, self._tile.width

    @property
    def packed_size(self) -> int:
        return self._side**2 * self._tap_size

    def cost(self, *, is_frozen: bool) -> float:
        _, _, channels, filters, _ = self.problem
        vectors = sum(ceil_div(count, cpu.lanes()) for count in (channels, filters))
        per_position = (
            self._cycles * (channels + 4) + _TRANSFORM_CYCLES * self._tiles.size * vectors
        )
        work, reading = self._side**2 * per_position, self.packed_size * _READING_CYCLES
        if is_frozen:  # the weights are prefetched while others are used
            return max(work, reading) + _NOT_HIDDEN * min(work, reading)
        return work + self.packed_size * _FILTER_CYCLES

    def pack(self, recorder: Recorder, filters: Filters, packed: Pointer) -> None:
        size = self.problem.window.taps * self._tap_size
        self._plain.pack(recorder, self.problem, filters, plain := allocate(size), size)
        self._transform_weights(recorder, plain, packed, inverse=False)

    def convolve(
        self, recorder: Recorder, x: FeatureMap, packed: Pointer, plan: EpiloguePlan
    ) -> None:
        runs = ceil_div(self._tiles.size, self._run)
        tiling = self._tiling(min(ceil_div(self.threads, runs), self._panels))
        plane = plane_size(tiling, max(tiling.pitch, tiling.block * self._tile.width))
        scratch = winograd.SCRATCH + (self._side**2 + 1) * plane
        epilogue = plan.epilogue(recorder, runs)
        launch = recorder.launch(winograd.convolve, runs * tiling.blocks, scratch)
        launch(x, plan.grid, self.problem.filters, packed, tiling, self._tile, plane, epilogue)

    def weight_gradient(
        self, recorder: Recorder, x: FeatureMap, dy: FeatureMap, gradient: Filters
    ) -> None:
        """Threads split large weights among them, and each sums into its own copy of small ones."""
        threads, tiles = self.threads, self._tiles.size
        wanted = max(self.packed_size // (2 * budget.CACHE), ceil_div(threads, tiles))
        tiling = self._tiling(math.gcd(threads, min(wanted, threads, self._panels)))
        chunks = max(min(threads // tiling.blocks, tiles), 1)
        width = self._tile.width
        rows = min((cpu.host().registers - 1) // (width // cpu.lanes()) - 1, 8, x.channels)
        tile = Tile(rows, width, self._tile.rest)
        planes = plane_size(tiling, tiling.pitch) + plane_size(tiling, tiling.block * width)
        sums = allocate(chunks * self.packed_size)
        scratch = winograd.SCRATCH + self._side**2 * planes
        launch = recorder.launch(winograd.weight_gradient, chunks * tiling.blocks, scratch)
        launch(x, dy, sums, tiling._replace(unroll=Fixed(1)), tile, chunks)
        add_copies(recorder, sums, chunks, self.packed_size, sums)
        plain = allocate(self.problem.window.taps * self._tap_size)
        self._transform_weights(recorder, sums, plain, inverse=True)
        self._plain.unpack(recorder, self.problem, plain, gradient)

    @property
    def _plain(self) -> Panels:
        """The layout of the weights before their transform."""
        return Panels(self._tile.width, 0, self._tap_size // self._panels, self._tap_size)

    def _transform_weights(
        self, recorder: Recorder, source: Pointer, result: Pointer, *, inverse: bool
    ) -> None:
        size = self._tap_size
        span = budget.items_per_job(size, self.threads, self._side**2, transforms.BLOCK)
        launch = recorder.launch(winograd.transform_weights, ceil_div(size, span), winograd.SCRATCH)
        sides = Fixed(self._side), Fixed(self.problem.window.height)
        launch(source, result, size, span, *sides, inverse)

    @functools.cached_property
    def _pitch(self) -> int:
        pitch = round_up(self.problem.channels, cpu.lanes())
        return pitch + CACHE_LINE * (pitch % (8 * CACHE_LINE) == 0)  # or the tiles would alias

    @functools.cached_property
    def _run(self) -> int:
        """The tiles in a run, which fits the cache or amortises weights that do not."""
        rows = self._tile.rows
        per_tile = self._side**2 * max(self._pitch, self._panels * self._tile.width)
        weights_fit = self.packed_size < 4 * budget.CACHE
        most = max(budget.CACHE // 2 // per_tile, 24) if weights_fit else 72
        runs = ceil_div(self._tiles.size, most)
        runs = round_up(runs, self.threads) if runs > 1 else 1
        return round_up(ceil_div(self._tiles.size, runs), rows)

    def _tiling(self, blocks: int) -> Tiling:
        _, _, channels, _, window = self.problem
        block = ceil_div(self._panels, blocks)
        return Tiling(
            side=Fixed(self._side),
            kernel=Fixed(window.height),
            grid=self._tiles,
            pad_top=window.pad_top,
            pad_left=window.pad_left,
            run=self._run,
            pitch=self._pitch,
            block=block,
            blocks=ceil_div(self._panels, block),
            channel_tail=Fixed(channels % cpu.lanes()),
            unroll=unroll_for(channels),
        )
