"""Winograd convolution, and the gradient of its weights, in runs of tiles that stay in the cache.

Summed over the channels, the products at each place of a transformed tile are a matrix product.
Here panels have a tap for each of those places.
"""

from typing import NamedTuple

import numpy as np

from netwright.kernels.filters import Panels, size
from netwright.kernels.jit import inner, outlined, parts_of
from netwright.kernels.maps import Finish, Map, Window, leaky, location
from netwright.kernels.products import Panel, Rows, Terms, multiply
from netwright.kernels.threads import Kernel, call
from netwright.kernels.transforms import LARGEST_TILE
from netwright.kernels.vectors import LANES, Floats, load, load_first, splat, store, store_first

PATCH = LARGEST_TILE**2 * LANES
"""The floats at the start of a thread's room, for one tile."""
_STAGGER = LANES
"""Between the places, so that they fall in different sets of the cache."""


class Tiling(NamedTuple):
    side: int
    """Of a tile of the input."""
    step: int
    """From tile to tile, and so the side of a tile of the result."""
    rows: int
    columns: int
    run: int
    """The tiles that are transformed before they are multiplied."""
    pitch: int
    """The floats that a transformed tile's channels take."""


class Winograd(NamedTuple):
    x: Map
    y: Map
    window: Window
    panels: Panels
    finish: Finish
    tiling: Tiling
    x_transform: int
    y_transform: int
    groups: int
    """Into which the panels are divided, where there are too few runs for the threads."""
    parts: int = 1
    """For the gradient: into which the tiles are divided. Each sums into panels of its own."""


class Spreading(NamedTuple):
    source: Panels
    target: Panels
    source_side: int
    target_side: int
    transform: int


@Kernel
def spread(task: Spreading, job: int, room: Floats) -> None:
    """Transform the filters of one panel, or their gradients."""
    tap = task.source.channels * task.source.width
    source = task.source.floats + 4 * job * size(task.source)
    target = task.target.floats + 4 * job * size(task.target)
    source_row, target_row = task.source_side * tap, task.target_side * tap
    for at in range(0, 4 * tap, 4 * LANES):
        call(task.transform, (source + at, source_row, tap, target + at, target_row, tap))


class _Patches(NamedTuple):
    """The squares of a map that are transformed, and where the results go."""

    side: int
    top: int
    left: int
    transform: int
    first: int
    stop: int
    """The channels from `first` to `stop` are stored in blocks of `width`."""
    width: int
    pitch: int
    """From tile to tile within a block."""
    plane: int
    """From place to place."""


@inner
def _corner(tiling: Tiling, tile: int) -> tuple[int, int, int]:
    line = tile // tiling.columns
    return (
        line // tiling.rows,
        line % tiling.rows * tiling.step,
        tile % tiling.columns * tiling.step,
    )


@outlined
def _transform(
    x: Map, tiling: Tiling, how: _Patches, start: int, count: int, patch: Floats, target: Floats
) -> None:
    side, zeros = how.side, splat(np.float32(0), LANES)
    for tile in range(count):
        image, top, left = _corner(tiling, start + tile)
        top, left = top - how.top, left - how.left
        is_inside = 0 <= top <= x.height - side and 0 <= left <= x.width - side
        block, within = target + 4 * tile * how.pitch, 0
        for channel in range(how.first, how.stop, LANES):
            at, lanes = location(x, image, top, left) + channel, x.channels - channel
            source = x.floats + 4 * at, x.row_step, x.pixel_step
            if not is_inside or lanes < LANES:
                source = patch, side * LANES, LANES
                for row in range(side):
                    for column in range(side):
                        value, own = zeros, at + row * x.row_step + column * x.pixel_step
                        if 0 <= top + row < x.height and 0 <= left + column < x.width:
                            value = load_first(x.floats, own, LANES, lanes)
                        store(patch, (row * side + column) * LANES, value)
            call(how.transform, (*source, block + 4 * within, tiling.side * how.plane, how.plane))
            within += LANES
            if within == how.width:
                block, within = block + 4 * tiling.run * how.pitch, 0


@inner
def _inputs(
    task: Winograd, start: int, count: int, plane: int, patch: Floats, target: Floats
) -> None:
    """As places x tiles x channels."""
    tiling, window, channels = task.tiling, task.window, task.x.channels
    how = _Patches(
        tiling.side, window.top, window.left, task.x_transform, 0, channels, 0, tiling.pitch, plane
    )
    _transform(task.x, tiling, how, start, count, patch, target)


@inner
def _turns(panels: Panels, first: int, stop: int, panel: int, tap: int) -> tuple[Floats, Floats]:
    """One tap of a panel; and the next, for a group that goes through its panels for each tap."""
    following = (
        (panel + 1) * panels.taps + tap if panel + 1 < stop else first * panels.taps + tap + 1
    )
    each = 4 * panels.channels * panels.width
    return panels.floats + (panel * panels.taps + tap) * each, panels.floats + following * each


@Kernel
def convolve(task: Winograd, job: int, room: Floats) -> None:
    """A job is one group of panels on one run of tiles.

    The products of each place replace the inputs of the place before, which are still in the cache.
    """
    tiling, panels, group = task.tiling, task.panels, job % task.groups
    start = job // task.groups * tiling.run
    count = min(tiling.run, task.x.images * tiling.rows * tiling.columns - start)
    first, stop = group * panels.number // task.groups, (group + 1) * panels.number // task.groups
    products, block = room + 4 * PATCH, tiling.run * panels.width
    plane = max(tiling.run * tiling.pitch, (stop - first) * block) + _STAGGER
    _inputs(task, start, count, plane, room, products + 4 * plane)

    terms, plain = Terms(1, panels.channels, 1, 0), Finish(0, 0, 1.0)
    for tap in range(panels.taps):
        tiles = Rows(products + 4 * (tap + 1) * plane, 1, tiling.pitch, tiling.pitch)
        for panel in range(first, stop):
            own, ahead = _turns(panels, first, stop, panel, tap)
            weights = Panel(own, panels.width, ahead, panels.channels * panels.width)
            results = Rows(
                products + 4 * (tap * plane + (panel - first) * block),
                1,
                panels.width,
                panels.width,
            )
            multiply(tiles, count, terms, weights, results, panels.width, plain)

    for tile in range(count):
        corner = _corner(tiling, start + tile)
        for panel in range(first, stop):
            own = products + 4 * ((panel - first) * block + tile * panels.width)
            for i in range(0, min(panels.width, task.y.channels - panel * panels.width), LANES):
                source = own + 4 * i, tiling.side * plane, plane
                call(task.y_transform, (*source, room, tiling.step * LANES, LANES))
                _finish(task, corner, panel * panels.width + i, room)


@inner
def _finish(task: Winograd, corner: tuple[int, int, int], channel: int, patch: Floats) -> None:
    y, finish, step, (image, top, left) = task.y, task.finish, task.tiling.step, corner
    zeros, slope = splat(np.float32(0), LANES), splat(np.float32(finish.slope), LANES)
    lanes = y.channels - channel
    bias = load_first(finish.bias, channel, LANES, lanes) if finish.bias else zeros
    for row in range(min(step, y.height - top)):
        for column in range(min(step, y.width - left)):
            at = location(y, image, top + row, left + column) + channel
            value = load(patch, (row * step + column) * LANES, LANES) + bias
            if finish.added:
                value += load_first(finish.added, at, LANES, lanes)
            if finish.slope != 1:
                value = leaky(value, slope, zeros)
            store_first(y.floats, at, value, lanes)


@Kernel
def weight_gradient(task: Winograd, job: int, room: Floats) -> None:
    """`y` is the gradient of the result. A job is one group of panels on one part of the tiles."""
    tiling, panels, part, group = task.tiling, task.panels, job // task.groups, job % task.groups
    first, stop = group * panels.number // task.groups, (group + 1) * panels.number // task.groups
    total, width = task.x.images * tiling.rows * tiling.columns, panels.width
    begin, end = part * total // task.parts, (part + 1) * total // task.parts
    block = tiling.run * width
    x_plane, plane = tiling.run * tiling.pitch + _STAGGER, (stop - first) * block + _STAGGER
    how = _Patches(
        tiling.step, 0, 0, task.y_transform, first * width, stop * width, width, width, plane
    )

    floats = panels.floats + 4 * part * panels.number * size(panels)
    sums = Panels(floats, panels.number, panels.taps, panels.channels, width)
    run = parts_of(end - begin, parts_of(end - begin, tiling.run))
    for start in range(begin, end, run):
        count = min(run, end - start)
        _inputs(task, start, count, x_plane, room, room + 4 * PATCH)
        gradients, terms = (
            room + 4 * (PATCH + panels.taps * x_plane),
            Terms(1, count, tiling.pitch, 0),
        )
        _transform(task.y, tiling, how, start, count, room, gradients)
        for tap in range(panels.taps):
            channels = Rows(room + 4 * (PATCH + tap * x_plane), 1, 1, 1)
            for panel in range(first, stop):
                own, ahead = _turns(sums, first, stop, panel, tap)
                floats = gradients + 4 * (tap * plane + (panel - first) * block)
                gradient = Panel(floats, width, ahead, panels.channels * width)
                results, adding = Rows(own, 1, width, width), Finish(0, own * (start > begin), 1.0)
                multiply(channels, panels.channels, terms, gradient, results, width, adding)
