"""Copies between strided arrays, which pack weights, pad, shuffle and change layouts."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from netwright.kernels.jit.ir import loop, minimum
from netwright.kernels.jit.kernel import Job
from netwright.kernels.jit.memory import CACHE_LINE
from netwright.kernels.jit.vectors import Pointer, Vector, splat, vectors

SIDE = 4
"""The side of the squares that are transposed in registers."""


class Axis(NamedTuple):
    """An axis of a copy, with its strides in the source and in the target."""

    size: int
    source: int
    target: int


class Batch(NamedTuple):
    """The outer axes of a copy. A job is `span` steps along the last, at one step of the others."""

    axes: tuple[Axis, ...]
    span: int
    pieces: int
    """The number of spans in the last axis."""


def _offsets(job: Job, batch: Batch) -> Iterator[tuple[int, int]]:
    """Loop over a job's offsets in the source and in the target."""
    *outer, last = batch.axes
    rest, piece = divmod(job.number, batch.pieces)
    source = target = 0
    for axis in reversed(outer):
        rest, step = divmod(rest, axis.size)
        source += step * axis.source
        target += step * axis.target
    for step in loop(piece * batch.span, minimum((piece + 1) * batch.span, last.size)):
        yield source + step * last.source, target + step * last.target


def copy(
    job: Job, source: Pointer | None, target: Pointer, batch: Batch, length: int, tail: int
) -> None:
    """Copy runs of `length` floats, or without a source fill them with zeros."""
    for source_at, target_at in _offsets(job, batch):
        for at, lanes in vectors(0, length, tail):
            value = splat(0, lanes) if source is None else (source + (source_at + at)).load(lanes)
            (target + (target_at + at)).store(value)


def transpose(
    job: Job,
    source: Pointer,
    target: Pointer,
    batch: Batch,
    rows: Axis,
    columns: Axis,
    tails: tuple[int, int],
) -> None:
    """Transpose matrices. `columns` is contiguous in the source, and `rows` in the target."""
    for source_at, target_at in _offsets(job, batch):
        # A cache line's worth of rows at a time, so that each line of the target is written whole.
        for first in loop(0, rows.size, CACHE_LINE):
            stop = minimum(first + CACHE_LINE, rows.size)
            for column, width in vectors(0, columns.size, tails[1], SIDE):
                for row, height in vectors(first, stop, tails[0], SIDE):
                    start = source + (source_at + row * rows.source + column)
                    square = [(start + i * rows.source).load(width) for i in range(height)]
                    start = target + (target_at + column * columns.target + row)
                    for i, vector in enumerate(_transposed(square)[:width]):
                        (start + i * columns.target).store(vector.resized(height))


def _transposed(rows: Sequence[Vector]) -> list[Vector]:
    a, b, c, d = (rows[min(i, len(rows) - 1)].resized(SIDE) for i in range(SIDE))
    halves = ((a.shuffle(picks, b), c.shuffle(picks, d)) for picks in ((0, 4, 1, 5), (2, 6, 3, 7)))
    return [x.shuffle(picks, y) for x, y in halves for picks in ((0, 1, 4, 5), (2, 3, 6, 7))]
