"""The walk of the kernels that slide a window over each channel alone: depthwise and pooling.

A strip of neighbouring outputs is computed at once, so that each input is loaded once for all the
windows that have it. The strips at the ends of a row are specialised for the columns that exist,
and rows outside the image are skipped, so the input needs no padding.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from netwright.kernels.epilogue import Epilogue, Writer
from netwright.kernels.feature_maps import FeatureMap, Grid, Pixel, Window
from netwright.kernels.jit.ir import ceil_div, loop, maximum, minimum, share_bounds
from netwright.kernels.jit.kernel import Job
from netwright.kernels.jit.vectors import Pointer, Vector, vectors


class Stretch(NamedTuple):
    """Consecutive strips of a row that look alike. The last two fields vary at run time."""

    outputs: int
    first: int
    stop: int
    """The input columns that exist, counted from the start of the strip's first window."""
    column: int
    """The first output."""
    repeats: int


class Walk(NamedTuple):
    """A window's way over an input. A job is a band of output rows by a block of channels."""

    window: Window
    """Its width, and its stride and dilation along a row, are constants."""
    rows: int
    """The height of the input."""
    outputs: Grid
    stretches: tuple[Stretch, ...]
    bands: int
    channels: int
    block: int
    tail: int
    lookahead: int | None


class Strip(NamedTuple):
    """Neighbouring outputs, for one vector of channels."""

    walk: Walk
    stretch: Stretch
    band: int
    start: Pixel
    """The first output."""
    corner: Pixel
    """The start of its window, which may be outside the input."""
    tap_rows: tuple[int, int]
    """The range of the window's rows that are inside the input."""
    channel: int
    lanes: int

    @property
    def pixels(self) -> list[Pixel]:
        image, row, column = self.start
        return [Pixel(image, row, column + index) for index in range(self.stretch.outputs)]

    def rows(self) -> Iterator[int]:
        """Loop over the window's rows that are inside the input."""
        return loop(*self.tap_rows)

    def columns(self) -> list[tuple[int, list[tuple[int, int]]]]:
        """Return the input columns that exist, each with the outputs and taps that read it."""
        window = self.walk.window
        readers = defaultdict(list)
        for output in range(self.stretch.outputs):
            for tap in range(window.width):
                column = output * window.stride_x + tap * window.dilation_x
                if self.stretch.first <= column < self.stretch.stop:
                    readers[column].append((output, tap))
        return sorted(readers.items())

    def input_at(self, x: FeatureMap, tap_row: int, column: int) -> Pointer:
        image, top, left = self.corner
        line = x.at(image, top, left) + self.channel
        line += tap_row * (self.walk.window.dilation_y * x.row_stride)
        return line + column * x.pixel_stride

    def prefetch(self, x: FeatureMap) -> None:
        """Prefetch further along those rows of the input that earlier windows have not read."""
        window, ahead = self.walk.window, self.walk.lookahead
        if ahead is not None:
            for row in loop(maximum(window.height - window.stride_y, 0), window.height):
                start = self.input_at(x, row, 0) + ahead * window.stride_x * x.pixel_stride
                for column in range(self.stretch.outputs * window.stride_x):
                    (start + column * x.pixel_stride).prefetch()

    def finish(self, epilogue: Epilogue, results: list[Vector]) -> None:
        """Hand the results to the epilogue. A band is a part of its sums."""
        writer = Writer(epilogue, self.channel, self.lanes)
        for result, pixel in zip(results, self.pixels, strict=True):
            writer.put(result, pixel)
        writer.close(self.band)


def strips(job: Job, walk: Walk) -> Iterator[Strip]:
    """Loop over a job's strips."""
    window, outputs = walk.window, walk.outputs
    lines = outputs.images * outputs.height
    block, band = divmod(job.number, walk.bands)
    channels = block * walk.block, minimum((block + 1) * walk.block, walk.channels)
    for line in loop(*share_bounds(band, walk.bands, lines)):
        image, row = divmod(line, outputs.height)
        top = row * window.stride_y - window.pad_top
        first, stop = (ceil_div(maximum(x - top, 0), window.dilation_y) for x in (0, walk.rows))
        tap_rows = first, minimum(stop, window.height)
        for stretch in walk.stretches:
            for repeat in loop(stretch.repeats):
                column = stretch.column + repeat * stretch.outputs
                start = Pixel(image, row, column)
                corner = Pixel(image, top, column * window.stride_x - window.pad_left)
                for channel, lanes in vectors(*channels, walk.tail):
                    yield Strip(walk, stretch, band, start, corner, tap_rows, channel, lanes)
