"""Programs: recorded lists of kernel launches over one arena, which are replayed natively."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Concatenate, NamedTuple, ParamSpec

import numpy as np

from netwright.kernels.jit import thread_pool
from netwright.kernels.jit.ir import round_up
from netwright.kernels.jit.kernel import Job, entry_point, flatten
from netwright.kernels.jit.memory import (
    CACHE_LINE,
    Address,
    Array,
    Buffer,
    Constant,
    Slot,
    aligned,
    plan_arena,
)
from netwright.kernels.jit.replay import LAUNCH_WORDS, replay

P = ParamSpec("P")
_ABSOLUTE, _ARENA, _FIRST_SLOT = range(3)
"""Positions in the table of base addresses."""


class _Launch(NamedTuple):
    function: int
    jobs: int
    values: list[int | Address]


class _Pause(NamedTuple):
    signal: Any
    values: list[Address]


class Recorder:
    """Collects launches, for `threads` threads, into a program."""

    def __init__(self, threads: int | None = None) -> None:
        self.threads = threads or thread_pool.num_threads()
        self._entries: list[_Launch | _Pause] = []
        self._scratch = 0

    def launch(
        self, kernel: Callable[Concatenate[Job, P], None], jobs: int, scratch: int = 0
    ) -> Callable[P, None]:
        """Return a function that records a launch with the arguments that it is given.

        `scratch` is the number of floats that a job needs for itself.
        """

        def record(*arguments: Any) -> None:
            values: list[int | Address] = []
            function = entry_point(kernel, flatten(arguments, values))
            self._entries.append(_Launch(function, jobs, values))
            self._scratch = max(self._scratch, round_up(scratch, CACHE_LINE))

        return record  # type: ignore[return-value]

    def pause(self, signal: Any, *shown: Address) -> None:
        """Have the replay return to Python here, with a signal and some buffers of the arena."""
        self._entries.append(_Pause(signal, list(shown)))

    def finish(self) -> "Program":
        """Place the buffers in an arena, and return the program."""
        lifetimes: dict[Buffer, tuple[int, int]] = {}
        constants = set()
        for time, entry in enumerate(self._entries):
            for memory in (x.memory for x in entry.values if isinstance(x, Address)):
                if isinstance(memory, Buffer):
                    lifetimes[memory] = lifetimes.get(memory, (time,))[0], time
                elif isinstance(memory, Constant):
                    constants.add(memory)
        offsets, size = plan_arena(lifetimes)

        words: list[int] = []
        rows: list[tuple[int, int, int]] = []
        pauses = []
        for entry in self._entries:
            if isinstance(entry, _Pause):
                spans = [(_in_arena(x, offsets), x.memory.size) for x in entry.values]  # type: ignore[union-attr]
                pauses.append((len(rows), entry.signal, spans))
                continue
            rows.append((entry.function, 8 * len(words), entry.jobs))
            for value in entry.values:
                words += _resolved(value, offsets) if isinstance(value, Address) else (value,)
        arguments = np.array(words, np.int64)
        launches = np.array(rows, np.int64).reshape(-1, LAUNCH_WORDS)
        launches[:, 1] += arguments.ctypes.data
        kept = arguments, constants
        return Program(launches, pauses, self.threads, size, self._scratch, kept)


def _in_arena(address: Address, offsets: dict[Buffer, int]) -> int:
    assert isinstance(address.memory, Buffer)
    return offsets[address.memory] + address.offset


def _resolved(address: Address, offsets: dict[Buffer, int]) -> tuple[int, int]:
    """Return an address as a position in the table of bases, and an offset in bytes."""
    memory = address.memory
    if isinstance(memory, Buffer):
        return _ARENA, 4 * _in_arena(address, offsets)
    if isinstance(memory, Slot):
        return _FIRST_SLOT + memory.index, 4 * address.offset
    return _ABSOLUTE, memory.array.ctypes.data + 4 * address.offset


@dataclass(frozen=True)
class Program:
    """A list of launches. It never changes, so threads can replay it at once, each in its arena."""

    launches: Array
    pauses: list[tuple[int, Any, list[tuple[int, int]]]]
    """Each has the number of launches before it, its signal, and the spans that it shows."""
    threads: int
    buffers_size: int
    scratch_size: int
    kept: object
    """What the launches have addresses in."""

    @property
    def arena_size(self) -> int:
        """The number of floats that a replay needs."""
        return self.buffers_size + self.threads * self.scratch_size

    def replay(self, arena: Array, slots: Sequence[int]) -> Iterator[tuple[Any, list[Array]]]:
        """Run the launches, and yield the signal and the buffers of each pause.

        `slots` has the address of each `Slot`. It is read again after a pause.
        """
        start = 0
        for stop, signal, spans in self.pauses:
            self._run(start, stop, arena, slots)
            yield signal, [arena[offset : offset + size] for offset, size in spans]
            start = stop
        self._run(start, len(self.launches), arena, slots)

    def run(self, slots: Sequence[int] = ()) -> None:
        """Run a program that has no pauses, in a new arena."""
        self._run(0, len(self.launches), aligned(self.arena_size), slots)

    def _run(self, start: int, stop: int, arena: Array, slots: Sequence[int]) -> None:
        if start < stop:
            base = arena.__array_interface__["data"][0]
            bases = np.array([0, base, *slots], np.int64)
            scratch = base + 4 * self.buffers_size, 4 * self.scratch_size
            replay(self.launches[start:stop], bases, self.threads, *scratch)
