"""The memory that a program's kernels work on, before its addresses are known."""

from dataclasses import dataclass

import numpy as np

from netwright.kernels.jit.ir import round_up
from netwright.kernels.jit.vectors import Pointer
from netwright.spec.types import Array

CACHE_LINE = 16
"""The number of floats in a cache line."""


@dataclass(eq=False)
class Buffer:
    """Floats in the arena, which live from the first launch that is given them to the last."""

    size: int


@dataclass(frozen=True)
class Slot:
    """Memory that the caller supplies for each replay."""

    index: int


@dataclass(frozen=True, eq=False)
class Constant:
    """An array that a program keeps, and that all its replays share."""

    array: Array


class Address(Pointer):
    """A place within some memory. The kernel that is launched with it gets a `Pointer`."""

    def __init__(self, memory: Buffer | Slot | Constant, offset: int = 0) -> None:
        self.memory = memory
        self.offset = offset

    def __add__(self, offset: int) -> "Address":
        return Address(self.memory, self.offset + offset)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Address) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self.memory, self.offset))


def allocate(size: int) -> Address:
    """Return the start of a new buffer of `size` floats in the arena."""
    return Address(Buffer(size))


def constant(array: Array) -> Address:
    """Return the start of an array, which the program keeps alive."""
    return Address(Constant(array))


def address_of(array: Array) -> int:
    """Return the address of an array's first element, faster than its `ctypes` does."""
    address: int = array.__array_interface__["data"][0]
    return address


def aligned(size: int) -> Array:
    """Return `size` uninitialised floats that start at a cache line."""
    array = np.empty(size + CACHE_LINE, np.float32)
    return array[-array.ctypes.data // 4 % CACHE_LINE :][:size]


def plan_arena(lifetimes: dict[Buffer, tuple[int, int]]) -> tuple[dict[Buffer, int], int]:
    """Return each buffer's offset and the arena's size, given each one's first and last launch.

    The largest buffer goes first, and each into the lowest gap that is free for all its life.
    """
    buffers = sorted(lifetimes, key=lambda buffer: -buffer.size)
    births, deaths = np.array([lifetimes[each] for each in buffers], int).reshape(-1, 2).T
    starts, ends = np.zeros((2, len(buffers)), int)
    for i, buffer in enumerate(buffers):
        size = round_up(buffer.size, CACHE_LINE)
        rivals = np.flatnonzero((births[:i] <= deaths[i]) & (deaths[:i] >= births[i]))
        rivals = rivals[np.argsort(starts[rivals])]
        gaps = np.maximum.accumulate(np.append(0, ends[rivals]))
        starts[i] = gaps[np.argmax(np.append(starts[rivals] - gaps[:-1] >= size, True))]
        ends[i] = starts[i] + size
    return dict(zip(buffers, starts.tolist(), strict=True)), int(ends.max(initial=0))
