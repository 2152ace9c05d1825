"""An epilogue as a pass of its own, and the totals of the partial sums that epilogues leave."""

from netwright.kernels.epilogue import Epilogue, Writer
from netwright.kernels.feature_maps import Grid, Pixel
from netwright.kernels.jit import target
from netwright.kernels.jit.ir import Variable, ceil_div, loop, minimum
from netwright.kernels.jit.kernel import Job
from netwright.kernels.jit.vectors import Pointer, Vector, splat, vectors

_BLOCK = 8
"""This many pixels share one load of the per-channel operands."""


def apply(job: Job, grid: Grid, span: int, channels: int, tail: int, epilogue: Epilogue) -> None:
    """Apply an epilogue to a result of 0. A job, and a part, is `span` pixels of a row."""
    line, piece = divmod(job.number, ceil_div(grid.width, span))
    image, row = divmod(line, grid.height)
    stop = minimum((piece + 1) * span, grid.width)
    for first in loop(piece * span, stop, _BLOCK):
        end = minimum(first + _BLOCK, stop)
        for channel, lanes in vectors(0, channels, tail):
            writer = Writer(epilogue, channel, lanes)
            for column in loop(first, end):
                writer.put(splat(0, lanes), Pixel(image, row, column))
            writer.close(job.number)


def _total(rows: Pointer, count: int, stride: int, lanes: int) -> Vector:
    total = Variable(splat(0, lanes, "double"))
    for row in loop(count):
        total.value += (rows + row * stride).load(lanes).to("double")
    return total.value


def add_rows(
    job: Job,
    rows: Pointer,
    count: int,
    stride: int,
    span: int,
    channels: int,
    tail: int,
    epilogue: Epilogue,
) -> None:
    """Add each image's `count` rows in float64, as the result for that image's only pixel.

    A job is `span` channels of one image.
    """
    image, piece = divmod(job.number, ceil_div(channels, span))
    rows += image * count * stride
    for channel, lanes in vectors(piece * span, minimum((piece + 1) * span, channels), tail):
        writer = Writer(epilogue, channel, lanes)
        writer.put(_total(rows + channel, count, stride, lanes).to("float"), Pixel(image, 0, 0))
        writer.close(image)


def add_rows_exactly(job: Job, rows: Pointer, count: int, stride: int, totals: Pointer) -> None:
    """Add `count` rows into one of float64. A job is a whole vector."""
    at = job.number * target.lanes()
    (totals.of("double") + at).store(_total(rows + at, count, stride, target.lanes()))
