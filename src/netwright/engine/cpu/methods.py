"""The convolution algorithms, direct and Winograd, with their blocking and the choice between them.

The choice comes from a cost model and not from timing, so that every run decides alike.
"""

import functools
import math
from typing import NamedTuple

from netwright.kernels import direct, packing, thread_pool, winograd
from netwright.kernels.feature_maps import Epilogue, FeatureMap, Window
from netwright.kernels.gemm import TILE_ROWS, panel_width
from netwright.kernels.jit import ceil_div, round_up
from netwright.kernels.packing import Filters, PackedWeights, Packing
from netwright.kernels.simd import LANES
from netwright.kernels.threads import scratch_buffers
from netwright.kernels.transforms import transform

_TILE_SIDES = {3: (4, 6, 7, 8), 5: (6, 7, 8)}
"""The sides of the Winograd input tiles to consider, for each kernel size."""
_TRANSFORM_COST = 22
"""The cost of transforming one float of a tile, in multiply-adds."""
_FILTER_COST, _PACKED_FILTER_COST = 80, 24
"""The cost of one transformed weight in multiply-adds, if it has to be computed or only read."""
_CACHE_BUDGET = 100_000
"""The number of floats that a job should work on, to stay in a core's private cache."""
_JOBS_PER_THREAD = 4


class Problem(NamedTuple):
    """The sizes of one group's convolution. The height and the width are the output's."""

    images: int
    height: int
    width: int
    channels: int
    filters: int
    window: Window


@functools.lru_cache(maxsize=4096)
def choose(problem: Problem, threads: int, *, packed: bool = False) -> "Method":
    """Return the cheapest method. With `packed`, the weights are packed once for many passes."""
    window = problem.window
    methods = [Method(problem, threads)]
    if window.height == window.width and window.stride_y == window.stride_x == 1:
        methods += [Winograd(problem, threads, side) for side in _TILE_SIDES.get(window.height, ())]
    return min(methods, key=lambda method: method.cost(packed=packed))


def method_for(x: FeatureMap, y: FeatureMap, window: Window, *, packed: bool = False) -> "Method":
    """Return the cheapest method from `x` to `y`, on the current number of threads."""
    problem = Problem(y.images, y.height, y.width, x.channels, y.channels, window)
    return choose(problem, thread_pool.num_threads(), packed=packed)


class Method:
    """Direct convolution, blocked for one problem and one number of threads."""

    name = "direct"

    def __init__(self, problem: Problem, threads: int) -> None:
        self._problem = problem
        self._threads = threads
        window = problem.window
        width = panel_width(problem.filters)
        count = ceil_div(problem.filters, width)
        taps = window.height * window.width
        self._plain = self.layout = PackedWeights(0, count, taps, problem.channels, width)
        """The layout of the packed weights."""

    def cost(self, *, packed: bool) -> float:
        """Return the estimated cost of a forward pass, in multiply-adds."""
        return math.prod(self._problem[:3]) * floats_in(self._plain)

    def pack(self, filters: Filters, data: int | None = None) -> PackedWeights:
        """Pack the weights at `data`, or else in a scratch buffer that the next call reuses."""
        data = data or scratch_buffers.take("plain", floats_in(self._plain))
        weights = self._plain._replace(data=data)
        packing.pack(Packing(filters, weights), weights.panels * weights.taps)
        return weights

    def convolve(
        self, x: FeatureMap, y: FeatureMap, weights: PackedWeights, epilogue: Epilogue
    ) -> None:
        """Write the convolution of `x` to `y`."""
        band, bands, scratch = self._bands
        groups = self._groups(bands)
        args = direct.Args(x, y, self._problem.window, weights, epilogue, band, groups)
        direct.convolve(args, bands * groups, scratch)

    def weight_gradient(self, x: FeatureMap, dy: FeatureMap, gradient: Filters) -> None:
        """Write the gradient of the weights to `gradient`."""
        band, bands, scratch = self._bands
        sums, groups, chunks = self._accumulators(bands, "plain")
        args = direct.Args(x, dy, self._problem.window, sums, Epilogue(), band, groups, chunks)
        direct.weight_gradient(args, groups * chunks, scratch + band * dy.width * sums.width)
        packing.unpack(Packing(gradient, sums, chunks), sums.panels * sums.taps)

    @functools.cached_property
    def _bands(self) -> tuple[int, int, int]:
        """The rows in a band, the number of bands, and the floats in a band's input."""
        images, height, width, channels, _, window = self._problem
        threads = self._threads
        line = ((width - 1) * window.stride_x + window.width) * channels
        per_row = max(line * window.stride_y, width * self._plain.width)
        max_rows = max(_CACHE_BUDGET // 2 // per_row, 1)
        per_image = max(ceil_div(height, max_rows), ceil_div(threads, images * self._plain.panels))
        band = ceil_div(height, per_image)
        band = round_up(band, TILE_ROWS) if width == 1 else band
        scratch = ((band - 1) * window.stride_y + window.height) * line + LANES
        return band, images * ceil_div(height, band), scratch

    def _groups(self, jobs: int) -> int:
        """Return how many groups of panels it takes to give each thread enough jobs."""
        wanted = self._threads * _JOBS_PER_THREAD if self._threads > 1 else 1
        return min(ceil_div(wanted, jobs), self.layout.panels)

    def _accumulators(self, max_chunks: int, purpose: str) -> tuple[PackedWeights, int, int]:
        """Return the accumulators of the weight gradient, and the numbers of groups and chunks.

        Threads split large weights among them, and each sums into its own copy of small ones.
        """
        layout, threads = self.layout, self._threads
        wanted = max(floats_in(layout) // (2 * _CACHE_BUDGET), ceil_div(threads, max_chunks))
        groups = math.gcd(threads, min(wanted, threads, layout.panels))
        chunks = min(threads // groups, max_chunks)
        data = scratch_buffers.take(purpose, chunks * floats_in(layout))
        return layout._replace(data=data), groups, chunks


class Winograd(Method):
    """Winograd convolution on input tiles of `side` x `side`."""

    def __init__(self, problem: Problem, threads: int, side: int) -> None:
        super().__init__(problem, threads)
        self._side = side
        self._kernel = problem.window.height
        self._step = step = side + 1 - self._kernel
        self._grid = ceil_div(problem.height, step), ceil_div(problem.width, step)
        self._tiles = problem.images * math.prod(self._grid)
        self.name = f"Winograd {step}x{step}"
        self.layout = self._plain._replace(taps=side**2)

    def cost(self, *, packed: bool) -> float:
        layout = self.layout
        transformed = round_up(layout.channels, LANES) + layout.panels * layout.width
        filter_cost = _PACKED_FILTER_COST if packed else _FILTER_COST
        gemm_cost = (round_up(self._tiles, TILE_ROWS) + filter_cost) * floats_in(layout)
        return gemm_cost + _TRANSFORM_COST * self._tiles * layout.taps * transformed

    def pack(self, filters: Filters, data: int | None = None) -> PackedWeights:
        data = data or scratch_buffers.take("tiled", floats_in(self.layout))
        weights = self.layout._replace(data=data)
        plain = super().pack(filters)
        forward = transform("filters", self._side, self._kernel)
        args = winograd.WeightTransform(plain, weights, self._kernel, self._side, forward)
        winograd.transform_weights(args, weights.panels)
        return weights

    def convolve(
        self, x: FeatureMap, y: FeatureMap, weights: PackedWeights, epilogue: Epilogue
    ) -> None:
        runs = ceil_div(self._tiles, self._tiling.run)
        groups = min(ceil_div(self._threads, runs), weights.panels)
        schedule = self._tiling, *self._transforms(transposed=False), groups
        args = winograd.Args(x, y, self._problem.window, weights, epilogue, *schedule)
        winograd.convolve(args, runs * groups, self._scratch_size(groups))

    def weight_gradient(self, x: FeatureMap, dy: FeatureMap, gradient: Filters) -> None:
        sums, groups, chunks = self._accumulators(self._tiles, "tiled")
        schedule = self._tiling, *self._transforms(transposed=True), groups, chunks
        args = winograd.Args(x, dy, self._problem.window, sums, Epilogue(), *schedule)
        winograd.weight_gradient(args, groups * chunks, self._scratch_size(groups))
        data = scratch_buffers.take("plain", chunks * floats_in(self._plain))
        plain = self._plain._replace(data=data)
        back = transform("filters", self._side, self._kernel, transposed=True)
        inverse = winograd.WeightTransform(sums, plain, self._side, self._kernel, back)
        winograd.transform_weights(inverse, chunks * sums.panels)
        packing.unpack(Packing(gradient, plain, chunks), plain.panels * plain.taps)

    @functools.cached_property
    def _tiling(self) -> winograd.Tiling:
        """The tiling. A run fits the cache, or is long enough to amortise weights that do not."""
        layout = self.layout
        pitch = round_up(self.layout.channels, LANES)
        pitch += LANES * (pitch % (8 * LANES) == 0)  # or the tiles would alias in the cache
        per_tile = layout.taps * (pitch + layout.panels * layout.width)
        weights_fit = floats_in(layout) < 4 * _CACHE_BUDGET
        max_run = max(_CACHE_BUDGET // per_tile, 4 * TILE_ROWS) if weights_fit else 12 * TILE_ROWS
        runs = ceil_div(self._tiles, max_run)
        runs = round_up(runs, self._threads) if runs > 1 else 1
        run = round_up(ceil_div(self._tiles, runs), TILE_ROWS)
        return winograd.Tiling(self._side, self._step, *self._grid, run, pitch)

    def _transforms(self, *, transposed: bool) -> tuple[int, int]:
        sizes = self._side, self._kernel
        return transform("inputs", *sizes), transform("outputs", *sizes, transposed=transposed)

    def _scratch_size(self, groups: int) -> int:
        layout, tiling = self.layout, self._tiling
        per_tile: int = tiling.pitch + ceil_div(layout.panels, groups) * layout.width
        return winograd.PATCH_FLOATS + layout.taps * (tiling.run * per_tile + 2 * LANES)


def floats_in(weights: PackedWeights) -> int:
    """Return the size of packed weights, in floats."""
    return math.prod(weights[1:])
