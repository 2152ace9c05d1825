"""Winograd convolution and its weight gradient, blocked into runs of tiles that stay in the cache.

At each position of a transformed tile, the products summed over the channels are a matrix product:
(tiles x channels) by (channels x filters). The transformed weights are positions x panels x
channels x the panel's width.
"""

from collections.abc import Callable
from typing import NamedTuple

from netwright.kernels import transforms
from netwright.kernels.epilogue import Epilogue, Writer
from netwright.kernels.feature_maps import FeatureMap, Grid, Pixel
from netwright.kernels.gemm import Tile, accumulate, multiply, pieces, run_of
from netwright.kernels.jit import target
from netwright.kernels.jit.ir import ceil_div, loop, minimum, round_up, select, share_bounds, when
from netwright.kernels.jit.kernel import Job
from netwright.kernels.jit.memory import CACHE_LINE
from netwright.kernels.jit.vectors import Pointer, Vector, splat
from netwright.kernels.transforms import BLOCK, matrix, transform
from netwright.spec.types import Array

SCRATCH = transforms.SCRATCH + BLOCK
"""The floats at the start of the scratch buffer: those of `transform`, and a block of zeros."""


class Tiling(NamedTuple):
    """How a convolution is cut into square tiles, and those into jobs."""

    side: int
    """The side of an input tile."""
    kernel: int
    grid: Grid
    """The tiles."""
    pad_top: int
    pad_left: int
    run: int
    """The number of tiles that are transformed before they are multiplied."""
    pitch: int
    """The stride between transformed tiles: the number of channels, with padding."""
    block: int
    blocks: int
    """A job takes one of `blocks` blocks, of `block` panels each."""
    channel_tail: int
    unroll: int

    @property
    def step(self) -> int:
        """The distance from tile to tile, which is also the side of an output tile."""
        return self.side + 1 - self.kernel


def transform_weights(
    job: Job,
    source: Pointer,
    result: Pointer,
    size: int,
    span: int,
    side: int,
    kernel: int,
    inverse: bool,
) -> None:
    """Transform taps x `size` packed weights to positions x `size`, or their gradients back.

    A job is `span` floats of each tap.
    """
    factors = matrix("filters", side, kernel)
    factors = factors.T if inverse else factors
    height, width = factors.shape
    stop = minimum((job.number + 1) * span, size)
    for first in loop(job.number * span, stop, BLOCK):

        def column_at(column: int, first: int = first) -> list[Pointer]:
            return [source + ((row * width + column) * size + first) for row in range(width)]

        def sink(row: int, at: int, lanes: int, values: list[Vector], first: int = first) -> None:
            for column, value in enumerate(values):
                (result + ((row * height + column) * size + first + at)).store(value)

        transform(factors, minimum(BLOCK, stop - first), 0, job.scratch, column_at, sink)


def _transform_patch(
    scratch: Pointer,
    factors: Array,
    x: FeatureMap,
    corner: Pixel,
    tail: int,
    plane: int,
    place: Callable[[int], Pointer],
) -> None:
    """Transform a square of `x`, with zeros outside it. `place` gives a channel's first plane."""
    height, width = factors.shape
    zeros = scratch + transforms.SCRATCH
    for first in loop(0, x.channels, BLOCK):

        def column_at(offset: int, first: int = first) -> list[Pointer]:
            column = corner.column + offset
            top = x.at(corner.image, corner.row, column) + first
            is_inside = (column >= 0) & (column < x.width)
            rows = (corner.row + index for index in range(width))
            return [
                select(is_inside & (row >= 0) & (row < x.height), top + index * x.row_stride, zeros)
                for index, row in enumerate(rows)
            ]

        def sink(row: int, at: int, lanes: int, values: list[Vector], first: int = first) -> None:
            start = place(first + at) + row * height * plane
            for column, value in enumerate(values):
                (start + column * plane).store(value)

        transform(factors, minimum(BLOCK, x.channels - first), tail, scratch, column_at, sink)


def _transform_inputs(
    job: Job, x: FeatureMap, tiling: Tiling, start: int, count: int, plane: int, result: Pointer
) -> None:
    """Transform `count` input tiles into `result`, as positions x tiles x channels."""
    (job.scratch + transforms.SCRATCH).store(splat(0, BLOCK))
    factors = matrix("inputs", tiling.side, tiling.kernel)
    for index, (image, row, column) in tiling.grid.pixels(start, count):
        top, left = row * tiling.step - tiling.pad_top, column * tiling.step - tiling.pad_left
        place = (result + index * tiling.pitch).__add__
        corner = Pixel(image, top, left)
        _transform_patch(job.scratch, factors, x, corner, tiling.channel_tail, plane, place)


def plane_size(tiling: Tiling, pitch: int) -> int:
    """Return the stride between positions: an odd number of cache lines, so that none alias."""
    return round_up(tiling.run * pitch, 2 * CACHE_LINE) + CACHE_LINE


def convolve(
    job: Job,
    x: FeatureMap,
    y: Grid,
    filters: int,
    weights: Pointer,
    tiling: Tiling,
    tile: Tile,
    plane: int,
    epilogue: Epilogue,
) -> None:
    """Compute a convolution. A job is a block of panels on a run of tiles, which is also a part.

    The scratch buffer has a spare plane, and a plane of transformed inputs for each position. The
    products of each position overwrite the inputs of the one before, which are still in the cache.
    """
    runs = ceil_div(tiling.grid.size, tiling.run)
    block, part = divmod(job.number, runs)
    start = part * tiling.run
    count = minimum(tiling.run, tiling.grid.size - start)
    panels = ceil_div(filters, tile.width)
    first, stop = block * tiling.block, minimum((block + 1) * tiling.block, panels)
    products = job.scratch + SCRATCH
    pitch = tiling.block * tile.width
    panel_size = x.channels * tile.width
    _transform_inputs(job, x, tiling, start, count, plane, products + plane)

    advance = ceil_div(4 * tile.width, ceil_div(count, tile.rows))
    for position in loop(tiling.side**2):
        inputs = products + (position + 1) * plane
        for panel, columns in tile.panels(first, stop, filters):
            data = weights + (position * panels + panel) * panel_size
            following = data + select(panel + 1 < stop, 1, panels + 1 + first - stop) * panel_size
            for number in loop(ceil_div(count, tile.rows)):
                top = number * tile.rows
                rows = [
                    inputs + minimum(top + i, count - 1) * tiling.pitch for i in range(tile.rows)
                ]
                ahead = following.of("i8") + number * x.channels * advance, advance
                steps = run_of(x.channels, 1, tiling.unroll)
                sums = multiply(rows, steps, data, columns, tile.width, ahead)
                corner = products + (position * plane + top * pitch + (panel - first) * tile.width)
                for index, results in enumerate(sums):
                    for (at, _), result in zip(pieces(columns), results, strict=True):
                        (corner + index * pitch + at).store(result)

    factors = matrix("outputs", tiling.side, tiling.kernel)
    end = minimum(stop * tile.width, filters)
    for index, (image, tile_row, tile_column) in tiling.grid.pixels(start, count):
        corner_pixel = Pixel(image, tile_row * tiling.step, tile_column * tiling.step)
        for channel in loop(first * tile.width, end, BLOCK):
            source = products + (index * pitch + channel - first * tile.width)
            channels = minimum(BLOCK, end - channel)
            outputs = _Outputs(epilogue, y, corner_pixel, channel, part, source, plane, tiling.side)
            rows_left = minimum(tiling.step, y.height - corner_pixel.row)
            tail = tile.rest % target.lanes()
            transform(factors, channels, tail, job.scratch, outputs.column, outputs.put, rows_left)


class _Outputs(NamedTuple):
    """The source and the sink of the transform of one tile's block of output channels."""

    epilogue: Epilogue
    grid: Grid
    corner: Pixel
    channel: int
    part: int
    products: Pointer
    plane: int
    side: int

    def column(self, column: int) -> list[Pointer]:
        top = self.products + column * self.plane
        return [top + row * self.side * self.plane for row in range(self.side)]

    def put(self, row: int, at: int, lanes: int, values: list[Vector]) -> None:
        image, top, left = self.corner
        writer = Writer(self.epilogue, self.channel + at, lanes)
        for column, value in enumerate(values):
            with when(column == 0 or left + column < self.grid.width):
                writer.put(value, Pixel(image, top + row, left + column))
        writer.close(self.part)


def weight_gradient(
    job: Job,
    x: FeatureMap,
    dy: FeatureMap,
    sums: Pointer,
    tiling: Tiling,
    tile: Tile,
    chunks: int,
) -> None:
    """Compute the gradient of the transformed weights, for each chunk of the tiles.

    Each position is a product of (channels x tiles) by (tiles x filters). A job is a block of
    panels on a chunk. The scratch buffer has the planes of the inputs, and then the gradients'.
    """
    chunk, block = divmod(job.number, tiling.blocks)
    positions = tiling.side**2
    panels = ceil_div(dy.channels, tile.width)
    first, stop = block * tiling.block, minimum((block + 1) * tiling.block, panels)
    filters = minimum(stop * tile.width, dy.channels) - first * tile.width
    own = dy.channel_slice(first * tile.width, filters)
    x_plane = plane_size(tiling, tiling.pitch)
    dy_plane = plane_size(tiling, tiling.block * tile.width)
    inputs = job.scratch + SCRATCH
    gradients = inputs + positions * x_plane
    panel_size = x.channels * tile.width
    sums += chunk * positions * panels * panel_size
    factors = matrix("outputs", tiling.side, tiling.kernel).T
    tail = tile.rest % target.lanes()

    begin, end = share_bounds(chunk, chunks, tiling.grid.size)
    run = ceil_div(end - begin, ceil_div(end - begin, tiling.run))
    for start in loop(begin, end, run):
        count = minimum(run, end - start)
        _transform_inputs(job, x, tiling, start, count, x_plane, inputs)
        for index, (image, row, column) in tiling.grid.pixels(start, count):

            def place(channel: int, index: int = index) -> Pointer:
                panel, within = divmod(channel, tile.width)
                return gradients + ((panel * tiling.run + index) * tile.width + within)

            corner = Pixel(image, row * tiling.step, column * tiling.step)
            _transform_patch(job.scratch, factors, own, corner, tail, dy_plane, place)
        advance = ceil_div(4 * tile.rows * tile.width, count)
        for position in loop(positions):
            for panel, columns in tile.panels(first, stop, dy.channels):
                data = gradients + (position * dy_plane + (panel - first) * tiling.run * tile.width)
                panel_sums = sums + (position * panels + panel) * panel_size
                for top in loop(0, x.channels, tile.rows):
                    rows = [inputs + (position * x_plane + top) + i for i in range(tile.rows)]
                    tile_sums = panel_sums + top * tile.width
                    ahead = tile_sums + 4 * tile.rows * tile.width, advance
                    steps = run_of(count, tiling.pitch)
                    products = multiply(rows, steps, data, columns, tile.width, ahead)
                    whole = round_up(columns, target.lanes())
                    height = x.channels - top
                    accumulate(products, tile_sums, tile.width, height, whole, start - begin)
