"""The ways to convolve, and the choice among them.

It follows from a count of the work and not from timing, so that every run decides alike.
"""

import functools
import math
from typing import NamedTuple

from netwright.kernels import direct, filters, pool, winograd
from netwright.kernels.filters import Filters, Packing, Panels
from netwright.kernels.jit import parts_of, round_up
from netwright.kernels.maps import Finish, Map, Window
from netwright.kernels.products import ROWS, panel_width
from netwright.kernels.threads import rooms
from netwright.kernels.transforms import transform
from netwright.kernels.vectors import LANES

_TILES = {3: (4, 6, 7, 8), 5: (6, 7, 8)}
"""For each size of kernel."""
_TRANSFORM_COST = 22
_FILTER_COST, _PACKED_FILTER_COST = 80, 24
"""In multiply-adds: of a float of a transformed tile, and of a transformed filter that has to be
made, or only read."""
_CACHE = 100_000
"""The floats that a job should work on, to stay in a core's own cache."""
_JOBS_PER_THREAD = 4


class Problem(NamedTuple):
    """The sizes of a convolution of one group, by its result."""

    images: int
    height: int
    width: int
    channels: int
    filters: int
    window: Window


@functools.lru_cache(maxsize=4096)
def choose(problem: Problem, threads: int, *, packed: bool = False) -> "Method":
    """`packed` says that the weights are arranged once, for many passes."""
    window, methods = problem.window, [Method(problem, threads)]
    if window.height == window.width and window.down == window.across == 1:
        methods += [Tiled(problem, threads, side) for side in _TILES.get(window.height, ())]
    return min(methods, key=lambda method: method.cost(packed=packed))


def method_for(x: Map, y: Map, window: Window, *, packed: bool = False) -> "Method":
    problem = Problem(y.images, y.height, y.width, x.channels, y.channels, window)
    return choose(problem, pool.size(), packed=packed)


class Method:
    """The direct one."""

    name = "direct"

    def __init__(self, problem: Problem, threads: int) -> None:
        self._problem, self._threads, window = problem, threads, problem.window
        width = panel_width(problem.filters)
        count, taps = parts_of(problem.filters, width), window.height * window.width
        self._plain = self.layout = Panels(0, count, taps, problem.channels, width)
        """Of the arranged weights."""

    def cost(self, *, packed: bool) -> float:
        return math.prod(self._problem[:3]) * floats_in(self._plain)

    def arrange(self, weights: Filters, floats: int | None = None) -> Panels:
        """Without room of their own, they last until the next are arranged."""
        panels = self._plain._replace(floats=floats or rooms.take("plain", floats_in(self._plain)))
        filters.pack(Packing(weights, panels), panels.number * panels.taps)
        return panels

    def convolve(self, x: Map, y: Map, panels: Panels, finish: Finish) -> None:
        band, bands, room = self._bands
        groups = self._groups(bands)
        task = direct.Direct(x, y, self._problem.window, panels, finish, band, groups)
        direct.convolve(task, bands * groups, room)

    def weight_gradient(self, x: Map, dy: Map, gradient: Filters) -> None:
        band, bands, room = self._bands
        sums, groups, parts = self._sums(bands, "plain")
        task = direct.Direct(x, dy, self._problem.window, sums, Finish(), band, groups, parts)
        direct.weight_gradient(task, groups * parts, room + band * dy.width * sums.width)
        filters.unpack(Packing(gradient, sums, parts), sums.number * sums.taps)

    @functools.cached_property
    def _bands(self) -> tuple[int, int, int]:
        """The rows of one, how many there are, and the floats of one's input."""
        (images, height, width, channels, _, window), threads = self._problem, self._threads
        line = ((width - 1) * window.across + window.width) * channels
        most = max(_CACHE // 2 // max(line * window.down, width * self._plain.width), 1)
        each = max(parts_of(height, most), parts_of(threads, images * self._plain.number))
        band = parts_of(height, each)
        band = round_up(band, ROWS) if width == 1 else band
        room = ((band - 1) * window.down + window.height) * line + LANES
        return band, images * parts_of(height, band), room

    def _groups(self, jobs: int) -> int:
        wanted = self._threads * _JOBS_PER_THREAD if self._threads > 1 else 1
        return min(parts_of(wanted, jobs), self.layout.number)

    def _sums(self, most_parts: int, purpose: str) -> tuple[Panels, int, int]:
        """Threads divide large weights among them, and each has a copy of small ones."""
        layout, threads = self.layout, self._threads
        wanted = max(floats_in(layout) // (2 * _CACHE), parts_of(threads, most_parts))
        groups = math.gcd(threads, min(wanted, threads, layout.number))
        parts = min(threads // groups, most_parts)
        return layout._replace(floats=rooms.take(purpose, parts * floats_in(layout))), groups, parts


class Tiled(Method):
    """Winograd's."""

    def __init__(self, problem: Problem, threads: int, side: int) -> None:
        super().__init__(problem, threads)
        self._side, self._kernel = side, problem.window.height
        self._step = step = side + 1 - self._kernel
        self._grid = parts_of(problem.height, step), parts_of(problem.width, step)
        self._tiles = problem.images * math.prod(self._grid)
        self.name, self.layout = f"Winograd {step}x{step}", self._plain._replace(taps=side**2)

    def cost(self, *, packed: bool) -> float:
        layout = self.layout
        transformed = round_up(layout.channels, LANES) + layout.number * layout.width
        products = round_up(self._tiles, ROWS) + (_PACKED_FILTER_COST if packed else _FILTER_COST)
        return (
            products * floats_in(layout) + _TRANSFORM_COST * self._tiles * layout.taps * transformed
        )

    def arrange(self, weights: Filters, floats: int | None = None) -> Panels:
        panels = self.layout._replace(floats=floats or rooms.take("tiled", floats_in(self.layout)))
        how = self._kernel, self._side, transform("filters", self._side, self._kernel)
        winograd.spread(winograd.Spreading(super().arrange(weights), panels, *how), panels.number)
        return panels

    def convolve(self, x: Map, y: Map, panels: Panels, finish: Finish) -> None:
        runs = parts_of(self._tiles, self._tiling.run)
        groups = min(parts_of(self._threads, runs), panels.number)
        how = self._tiling, *self._transforms(transposed=False), groups
        task = winograd.Winograd(x, y, self._problem.window, panels, finish, *how)
        winograd.convolve(task, runs * groups, self._room(groups))

    def weight_gradient(self, x: Map, dy: Map, gradient: Filters) -> None:
        sums, groups, parts = self._sums(self._tiles, "tiled")
        how = self._tiling, *self._transforms(transposed=True), groups, parts
        task = winograd.Winograd(x, dy, self._problem.window, sums, Finish(), *how)
        winograd.weight_gradient(task, groups * parts, self._room(groups))
        plain = self._plain._replace(floats=rooms.take("plain", parts * floats_in(self._plain)))
        back = transform("filters", self._side, self._kernel, transposed=True)
        winograd.spread(
            winograd.Spreading(sums, plain, self._side, self._kernel, back), parts * sums.number
        )
        filters.unpack(Packing(gradient, plain, parts), plain.number * plain.taps)

    @functools.cached_property
    def _tiling(self) -> winograd.Tiling:
        """A run fits the cache, or is long enough to pay for fetching weights that do not."""
        layout, pitch = self.layout, round_up(self.layout.channels, LANES)
        pitch += LANES * (pitch % (8 * LANES) == 0)  # or all tiles would meet in few cache sets
        each = layout.taps * (pitch + layout.number * layout.width)
        most = max(_CACHE // each, 4 * ROWS) if floats_in(layout) < 4 * _CACHE else 12 * ROWS
        runs = parts_of(self._tiles, most)
        runs = round_up(runs, self._threads) if runs > 1 else 1
        run = round_up(parts_of(self._tiles, runs), ROWS)
        return winograd.Tiling(self._side, self._step, *self._grid, run, pitch)

    def _transforms(self, *, transposed: bool) -> tuple[int, int]:
        sizes = self._side, self._kernel
        return transform("inputs", *sizes), transform("outputs", *sizes, transposed=transposed)

    def _room(self, groups: int) -> int:
        layout, tiling = self.layout, self._tiling
        each: int = tiling.pitch + parts_of(layout.number, groups) * layout.width
        return winograd.PATCH + layout.taps * (tiling.run * each + 2 * LANES)


def floats_in(panels: Panels) -> int:
    return math.prod(panels[1:])
