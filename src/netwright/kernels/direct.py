"""Direct convolution and its weight gradient, as implicit matrix products.

Windows are read from the input through strides, so no im2col matrix is built. The input has its
padding already.
"""

from collections.abc import Iterator
from typing import NamedTuple

from netwright.kernels.epilogue import Epilogue, Writer
from netwright.kernels.feature_maps import FeatureMap, Grid, Pixel
from netwright.kernels.gemm import Tile, accumulate, multiply, pieces, run_of
from netwright.kernels.jit import target
from netwright.kernels.jit.ir import ceil_div, loop, minimum, select, share_bounds, when
from netwright.kernels.jit.kernel import Job
from netwright.kernels.jit.memory import CACHE_LINE
from netwright.kernels.jit.vectors import Pointer, vectors


class Runs(NamedTuple):
    """The layout of a window in memory, as `rows` x `columns` runs of `length` floats."""

    rows: int
    row_stride: int
    columns: int
    column_stride: int
    length: int

    @property
    def size(self) -> int:
        return self.rows * self.columns * self.length


class Product(NamedTuple):
    """A convolution as one product for each group: (pixels x window) by (window x filters)."""

    windows: FeatureMap
    """The corner of each output pixel's window, with the channels of one group."""
    runs: Runs
    filters: int
    """The number of filters in one group."""
    tile: Tile


class Blocks(NamedTuple):
    """How a convolution is cut into jobs, each a band of tiles by a block of one group's panels."""

    tiles: int
    bands: int
    blocks: int
    """The number of blocks in one group."""
    groups: int
    wraps: bool
    """Whether a tile goes on from the end of one row of pixels to the next."""
    unroll: int
    panels_first: bool
    """Whether each panel meets all the band's tiles in turn, or each tile all the panels."""
    bands_first: int
    """Whether consecutive jobs, and so a thread's share, have the same band or the same block."""


def convolve(job: Job, product: Product, weights: Pointer, cut: Blocks, epilogue: Epilogue) -> None:
    """Compute a convolution. The weights are groups x panels x window x the tile's width.

    A band is a part of the epilogue's sums.
    """
    windows, runs, filters, tile = product
    blocks = cut.groups * cut.blocks
    band = select(cut.bands_first != 0, job.number // blocks, job.number % cut.bands)
    block = select(cut.bands_first != 0, job.number % blocks, job.number // cut.bands)
    group, block = divmod(block, cut.blocks)
    count = ceil_div(filters, tile.width)
    panel_size = runs.size * tile.width
    weights += group * count * panel_size
    first, stop = share_bounds(band, cut.bands, cut.tiles)
    x = windows._replace(data=windows.data + group * windows.channels)

    def panels() -> Iterator[tuple[int, int]]:
        return tile.panels(*share_bounds(block, cut.blocks, count), filters)

    def compute(
        pixels: list[Pixel],
        repeated: int,
        panel: int,
        columns: int,
        ahead: tuple[Pointer, int] | None,
    ) -> None:
        rows = [x.at(*pixel) for pixel in pixels]
        data = weights + panel * panel_size
        sums = multiply(rows, _offsets(runs, cut.unroll), data, columns, tile.width, ahead)
        channel = group * filters + panel * tile.width
        writers = [
            Writer(epilogue, channel + at, lanes, at % CACHE_LINE == 0)
            for at, lanes in pieces(columns)
        ]
        for index, (pixel, results) in enumerate(zip(pixels, sums, strict=True)):
            with when(not epilogue.code.sums or index == tile.rows - 1 or index >= repeated):
                for writer, result in zip(writers, results, strict=True):
                    writer.put(result, pixel)
        for writer in writers:
            writer.close(band)

    if cut.panels_first:
        # While a panel is used, the next one is fetched from memory.
        advance = ceil_div(4 * tile.width, stop - first)
        for panel, columns in panels():
            following = (weights + (panel + 1) * panel_size).of("i8")
            for number in loop(first, stop):
                ahead = following + (number - first) * runs.size * advance, advance
                compute(*_pixels(x.grid, number, tile.rows, cut.wraps), panel, columns, ahead)
    else:
        for number in loop(first, stop):
            pixels, repeated = _pixels(x.grid, number, tile.rows, cut.wraps)
            for panel, columns in panels():
                compute(pixels, repeated, panel, columns, None)


def _offsets(runs: Runs, unroll: int) -> Iterator[int]:
    """Loop over the offsets of a window's elements."""
    for row in loop(runs.rows):
        for column in loop(runs.columns):
            start = row * runs.row_stride + column * runs.column_stride
            for at in run_of(runs.length, 1, unroll):
                yield start + at


def _pixels(grid: Grid, number: int, rows: int, wraps: bool) -> tuple[list[Pixel], int]:
    """Return a tile's pixels, and how many of the first of them the tile before has too.

    A last tile moves back until it is full. The grid, or without `wraps` a row, has to fill one.
    """
    if wraps:
        first = minimum(number * rows, grid.size - rows)
        pixels = [grid.pixel(first)]
        for _ in range(1, rows):
            pixels.append(grid.after(pixels[-1]))
        return pixels, number * rows - first
    image, row, across = 0, 0, number
    if not grid.is_one_row:
        line, across = divmod(number, ceil_div(grid.width, rows))
        image, row = divmod(line, grid.height)
    first = minimum(across * rows, grid.width - rows)
    return [Pixel(image, row, first + index) for index in range(rows)], across * rows - first


class GradientBlocks(NamedTuple):
    """How a weight gradient is cut into jobs, each a block of its matrix on a chunk of pixels.

    A block's rows are some whole runs of the window, or a span of one run.
    """

    runs: int
    span: int
    tail: int
    """The floats that are left of a run after its whole vectors."""
    row_blocks: int
    panels: int
    column_blocks: int
    groups: int
    chunks: int
    depth: int
    """The number of pixels that are packed at a time."""
    pitch: int
    """The stride between the packed windows."""


def weight_gradient(
    job: Job, product: Product, dy: FeatureMap, cut: GradientBlocks, sums: Pointer
) -> None:
    """Multiply (window x pixels) by (pixels x filters), into chunks x groups x window x filters.

    Both operands are copied to the scratch buffer some pixels at a time, where their strides suit
    the cache: first the windows, and then the gradient in panels.
    """
    windows, runs, filters, tile = product
    rest, column_block = divmod(job.number, cut.column_blocks)
    matrix, row_block = divmod(rest, cut.row_blocks)
    chunk, group = divmod(matrix, cut.groups)
    run_block, piece = divmod(row_block, ceil_div(runs.length, cut.span))
    first_run, start = run_block * cut.runs, piece * cut.span
    run_count = minimum(cut.runs, runs.rows * runs.columns - first_run)
    length = minimum(cut.span, runs.length - start)
    height = run_count * length
    first_panel = column_block * cut.panels
    stop_panel = minimum(first_panel + cut.panels, ceil_div(filters, tile.width))
    sums += (matrix * runs.size + first_run * runs.length + start) * filters
    packed_x = job.scratch
    packed_dy = job.scratch + cut.depth * cut.pitch
    panel_size = (cut.depth + 1) * tile.width

    def panel_at(panel: int) -> Pointer:
        return packed_dy + (panel - first_panel) * panel_size

    begin, end = share_bounds(chunk, cut.chunks, dy.grid.size)
    for first in loop(begin, end, cut.depth):
        count = minimum(cut.depth, end - first)
        for run in loop(run_count):
            row, column = divmod(first_run + run, runs.columns)
            offset = row * runs.row_stride + column * runs.column_stride + start
            offset += group * windows.channels
            for index, pixel in dy.grid.pixels(first, count):
                source = windows.at(*pixel) + offset
                packed = packed_x + (index * cut.pitch + run * length)
                for at, lanes in vectors(0, length, cut.tail):
                    (packed + at).store((source + at).load(lanes))
        for index, pixel in dy.grid.pixels(first, count):
            source = dy.at(*pixel) + group * filters
            for panel, columns in tile.panels(first_panel, stop_panel, filters):
                for at, lanes in pieces(columns):
                    value = (source + (panel * tile.width + at)).load(lanes)
                    packed = panel_at(panel) + (index * tile.width + at)
                    packed.store(value.resized(target.lanes()))
        for top in loop(0, height, tile.rows):
            rows = [packed_x + top + index for index in range(tile.rows)]
            for panel, columns in tile.panels(first_panel, stop_panel, filters):
                steps = run_of(count, cut.pitch)
                products = multiply(rows, steps, panel_at(panel), columns, tile.width)
                corner = sums + (top * filters + panel * tile.width)
                accumulate(products, corner, filters, height - top, columns, first - begin)
