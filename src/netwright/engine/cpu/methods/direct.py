"""Direct convolution, of any window and any number of groups."""

import math
from collections.abc import Hashable

from netwright.engine.cpu import budget
from netwright.engine.cpu.copies import padded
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
from netwright.kernels import direct
from netwright.kernels.direct import Blocks, GradientBlocks, Product, Runs
from netwright.kernels.feature_maps import FeatureMap
from netwright.kernels.jit import target as cpu
from netwright.kernels.jit.ir import ceil_div, round_up
from netwright.kernels.jit.kernel import Fixed
from netwright.kernels.jit.memory import CACHE_LINE, allocate
from netwright.kernels.jit.program import Recorder
from netwright.kernels.jit.vectors import Pointer

_LONGEST_SUM = 256
"""The most tiles whose epilogue sums into one part."""
_GRADIENT_SIDE = 288
"""The most rows, and the most columns, in a block of the weight gradient."""
_DEPTH = 160
"""The most pixels that the weight gradient packs at a time."""


class Direct(Method):
    name = "direct"

    def __init__(self, problem: Problem, threads: int) -> None:
        super().__init__(problem, threads)
        self._tile, self._cycles = choose_tile(problem.outputs.size, problem.filters)
        self._panels = ceil_div(problem.filters, self._tile.width)
        self._window_size = problem.window.taps * problem.channels

    @property
    def layout(self) -> Hashable:
        return self.name, self._tile.width

    @property
    def packed_size(self) -> int:
        return self.problem.groups * self._panels * self._window_size * self._tile.width

    def cost(self, *, is_frozen: bool) -> float:
        return self._cycles * self._window_size * self.problem.groups

    def pack(self, recorder: Recorder, filters: Filters, packed: Pointer) -> None:
        width = self._tile.width
        panel = self._window_size * width
        panels = Panels(width, self._panels * panel, panel, self.problem.channels * width)
        panels.pack(recorder, self.problem, filters, packed, self.packed_size)

    def convolve(
        self, recorder: Recorder, x: FeatureMap, packed: Pointer, plan: EpiloguePlan
    ) -> None:
        windows, runs = self._windows(recorder, x)
        rows = self._tile.rows
        flat, flat_plan = windows.merged(3), plan.merged(3)
        if flat and flat_plan:
            windows, plan = flat._replace(images=Fixed(1), height=Fixed(1)), flat_plan
        grid = windows.grid
        # Tiles that stay within a row find their addresses faster, which matters to a short window.
        waste = round_up(grid.width, rows) / grid.width - 1
        wraps = grid.size > grid.width and (waste * runs.size > 8 or grid.width < rows)
        across = ceil_div(grid.size if wraps else grid.width, rows)
        tiles = across if wraps else across * grid.images * grid.height
        cut = self._blocks(tiles, wraps, unroll_for(runs.length))
        epilogue = plan.epilogue(recorder, cut.bands)
        launch = recorder.launch(direct.convolve, cut.bands * cut.blocks * cut.groups)
        launch(Product(windows, runs, self.problem.filters, self._tile), packed, cut, epilogue)

    def _windows(self, recorder: Recorder, x: FeatureMap) -> tuple[FeatureMap, Runs]:
        """Return the corners of the windows in the padded input, and the layout of a window."""
        outputs, _, channels, _, window = self.problem
        x = padded(recorder, x, window, outputs)
        rows = range(0, outputs.height * window.stride_y, window.stride_y)
        columns = range(0, outputs.width * window.stride_x, window.stride_x)
        runs = Runs(
            window.height if window.height > 1 else Fixed(1),
            x.row_stride * window.dilation_y,
            window.width,
            x.pixel_stride * window.dilation_x,
            channels,
        )
        if runs.columns == 1 or runs.column_stride == channels:
            runs = runs._replace(columns=Fixed(1), length=window.width * channels)
        return x.sliced(rows, columns).channel_slice(0, channels), runs

    def _blocks(self, tiles: int, wraps: bool, unroll: int) -> Blocks:
        """Cut the work so that either a group's weights or a band's input stay in the cache."""
        _, groups, channels, _, window = self.problem
        threads = self.threads
        wanted = threads * budget.JOBS_PER_THREAD if threads > 1 else 1
        per_tile = self._tile.rows * channels * min(window.stride_y * window.stride_x, window.taps)
        weights = self.packed_size // groups
        panels_first = weights > budget.CACHE // 2 or tiles < 2 * threads
        if panels_first:
            fitting = budget.CACHE // 2 // per_tile
        else:
            fitting = min(ceil_div(tiles, wanted), budget.CACHE // (per_tile * groups))
        bands = ceil_div(tiles, min(max(fitting, 1), _LONGEST_SUM))
        bands = min(round_up(bands, threads), tiles) if bands > 1 else 1
        blocks = min(ceil_div(wanted, bands * groups), self._panels) if panels_first else 1
        bands_first = self.packed_size < tiles * per_tile * groups or not panels_first
        order = wraps, unroll, panels_first, int(bands_first)
        return Blocks(tiles, bands, blocks, groups, *order)

    def weight_gradient(
        self, recorder: Recorder, x: FeatureMap, dy: FeatureMap, gradient: Filters
    ) -> None:
        _, groups, channels, filters, window = self.problem
        windows, runs = self._windows(recorder, x)
        size = groups * self._window_size * filters
        if window.taps == 1 and (gradient.filter, gradient.channel) == (channels, 1):
            # With the operands swapped, the product has the layout of the weights.
            dy, x = windows, dy.channel_slice(0, filters)
            runs = Runs(Fixed(1), 0, Fixed(1), 0, filters)
            self._multiply(recorder, x, runs, dy, channels, gradient.data)
        else:
            self._multiply(recorder, windows, runs, dy, filters, total := allocate(size))
            layout = Panels(filters, size // groups, 0, channels * filters)
            layout.unpack(recorder, self.problem, total, gradient)

    def _multiply(
        self,
        recorder: Recorder,
        windows: FeatureMap,
        runs: Runs,
        dy: FeatureMap,
        columns: int,
        total: Pointer,
    ) -> None:
        """Write the sum over all pixels of each window times `dy`, as groups x window x columns."""
        groups, threads = self.problem.groups, self.threads
        pixels = dy.grid.size
        lanes = cpu.lanes()
        span = budget.evenly(runs.length, _GRADIENT_SIDE, 3 * lanes)
        span = min(span, runs.length)
        count = runs.rows * runs.columns
        per_block = budget.evenly(count, _GRADIENT_SIDE // span) if span == runs.length else 1
        row_blocks = ceil_div(count, per_block) * ceil_div(runs.length, span)
        tile, _ = choose_tile(per_block * span, columns)
        all_panels = ceil_div(columns, tile.width)
        panels = budget.evenly(all_panels, _GRADIENT_SIDE // tile.width)
        blocks = groups * row_blocks * ceil_div(all_panels, panels)
        chunks = 1 if blocks >= 8 * threads else threads // math.gcd(threads, blocks)
        size = groups * runs.size * columns
        if size < budget.CACHE and threads > 1:
            chunks *= ceil_div(4 * threads, blocks * chunks)
        chunks = max(min(chunks, pixels // 32), 1)
        depth = budget.evenly(ceil_div(pixels, chunks), _DEPTH)
        pitch = round_up(per_block * span + tile.rows, 2 * CACHE_LINE) - CACHE_LINE
        pitch += 2 * CACHE_LINE * (pitch < per_block * span + tile.rows)
        rows = per_block, span, Fixed(runs.length % lanes), row_blocks
        cut = GradientBlocks(
            *rows, panels, ceil_div(all_panels, panels), groups, chunks, depth, pitch
        )
        sums = allocate(chunks * size) if chunks > 1 else total
        flat = windows.merged(3), dy.merged(3)
        if flat[0] and flat[1]:
            windows, dy = flat[0], flat[1]._replace(images=Fixed(1), height=Fixed(1))
        scratch = depth * pitch + panels * (depth + 1) * tile.width
        launch = recorder.launch(direct.weight_gradient, blocks * chunks, scratch)
        launch(Product(windows, runs, columns, tile), dy, cut, sums)
        add_copies(recorder, sums, chunks, size, total)
