"""Images with their channels last, and what can be done to a result as it is stored."""

from typing import Any, NamedTuple

import numpy as np

from netwright.kernels.jit import inner, outlined
from netwright.kernels.vectors import LANES, Floats, load_first, splat, store, store_first, where


class Map(NamedTuple):
    """Its three steps count floats, so it may be a part of a larger one."""

    floats: Floats
    images: int
    height: int
    width: int
    channels: int
    image_step: int
    row_step: int
    pixel_step: int


class Window(NamedTuple):
    """A kernel's size, its strides, and the padding before the first row and column."""

    height: int
    width: int
    down: int
    across: int
    top: int
    left: int


class Finish(NamedTuple):
    """A sum becomes `leaky_relu(sum + bias + added)`. An address of 0 is none."""

    bias: Floats = 0
    added: Floats = 0
    """Laid out as the result."""
    slope: float = 1.0


@inner
def location(x: Map, image: int, row: int, column: int) -> int:
    return image * x.image_step + row * x.row_step + column * x.pixel_step


@inner
def moved(floats: Floats, count: int) -> Floats:
    return floats + 4 * count if floats else 0


@inner
def sloped(value: Any, sign: Any, slope: Any, zeros: Any) -> Any:
    """`value`, times `slope` where `sign` is not above 0. A slope of 0 leaves not even a NaN."""
    return where(sign, "<=", zeros, where(slope, "==", zeros, zeros, value * slope), value)


@inner
def leaky(value: Any, slope: Any, zeros: Any) -> Any:
    return sloped(value, value, slope, zeros)


@outlined
def clear(floats: Floats, count: int) -> None:
    for at in range(0, count, LANES):
        store_first(floats, at, splat(np.float32(0), LANES), count - at)


@outlined
def stage(x: Map, image: int, top: int, left: int, rows: int, columns: int, room: Floats) -> None:
    """Copy a part of an image, with zeros for what lies outside. It writes a vector too many."""
    first, last = min(max(-left, 0), columns), max(min(x.width - left, columns), 0)
    is_dense, zeros = x.pixel_step == x.channels, splat(np.float32(0), LANES)
    length = (last - first) * x.channels if is_dense else x.channels
    for row in range(rows):
        at, end = row * columns * x.channels, (row + 1) * columns * x.channels
        if 0 <= top + row < x.height and first < last:
            for i in range(0, first * x.channels, LANES):
                store(room, at + i, zeros)
            at, start = at + first * x.channels, location(x, image, top + row, left + first)
            for _ in range(1 if is_dense else last - first):
                for i in range(0, length, LANES):
                    store(room, at + i, load_first(x.floats, start + i, LANES, length - i))
                at, start = at + length, start + x.pixel_step
        for i in range(at, end, LANES):
            store(room, i, zeros)
