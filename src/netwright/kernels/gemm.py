"""The micro-kernel of all matrix products, which keeps a tile of the result in registers.

The right matrix is packed into panels of a few vectors' width, each stored row by row. The left
matrix is only read one broadcast scalar at a time, so it needs no packing and can be a strided
view, such as the windows of an image.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from netwright.kernels.jit import target
from netwright.kernels.jit.ir import Variable, loop, minimum, when
from netwright.kernels.jit.vectors import Pointer, Vector, multiply_add, splat


@dataclass(frozen=True)
class Tile:
    """The shape of the register tile, for which a kernel is specialised."""

    rows: int
    width: int
    """The number of columns in a panel, which is whole vectors."""
    rest: int
    """The number of columns in the last panel if that is not full, and else 0."""

    def panels(self, first: int, stop: int, columns: int) -> Iterator[tuple[int, int]]:
        """Loop over some of the panels of a matrix, giving the number and the columns of each."""
        whole = columns // self.width
        for panel in loop(first, minimum(stop, whole) if self.rest else stop):
            yield panel, self.width
        if self.rest:
            with when(whole < stop):
                yield whole, self.rest


def pieces(columns: int) -> list[tuple[int, int]]:
    """Return the start and the lanes of each vector in a panel with this many columns."""
    lanes = target.lanes()
    return [(at, min(lanes, columns - at)) for at in range(0, columns, lanes)]


def multiply(
    rows: Sequence[Pointer],
    steps: Iterable[int],
    panel: Pointer,
    columns: int,
    width: int,
    prefetch: tuple[Pointer, int] | None = None,
) -> list[list[Vector]]:
    """Return the products of some rows with a panel, as whole vectors for each row.

    `steps` is a loop that gives each element's offset within a row. The panel has a row of `width`
    floats for each. `prefetch` is an address, and the bytes that it advances at each step.
    """
    lanes = target.lanes()
    sums = [[Variable(splat(0, lanes)) for _ in pieces(columns)] for _ in rows]
    cursor = Variable(panel)
    ahead = prefetch and Variable(prefetch[0].of("i8"))
    for offset in steps:
        weights = [(cursor.value + at).load(lanes) for at, _ in pieces(columns)]
        cursor.value += width
        if prefetch and ahead:
            ahead.value.prefetch()
            ahead.value += prefetch[1]
        for row, totals in zip(rows, sums, strict=True):
            x = splat((row + offset).load(), lanes)
            for total, weight in zip(totals, weights, strict=True):
                total.value = multiply_add(x, weight, total.value)
    return [[total.value for total in totals] for totals in sums]


def run_of(length: int, stride: int = 1, unroll: int = 1) -> Iterator[int]:
    """Loop over the offsets of `length` elements, which has to be a multiple of `unroll`."""
    for first in loop(0, length * stride, unroll * stride):
        for step in range(unroll):
            yield first + step * stride


def accumulate(
    products: list[list[Vector]], corner: Pointer, stride: int, rows: int, columns: int, turn: int
) -> None:
    """Add at most `rows` rows of a tile to a matrix. At a `turn` of 0, overwrite them instead."""
    for adds in (True, False):
        with when(turn > 0 if adds else turn == 0):
            for index, results in enumerate(products):
                with when(index == 0 or index < rows):
                    for (at, lanes), result in zip(pieces(columns), results, strict=True):
                        place = corner + (index * stride + at)
                        value = result.resized(lanes)
                        place.store(value + place.load(lanes) if adds else value)
