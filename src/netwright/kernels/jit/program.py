"""Programs: recorded lists of kernel launches over one arena, which are replayed natively."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Concatenate, NamedTuple, ParamSpec

import numpy as np

from netwright.kernels.jit import thread_pool
from netwright.kernels.jit.ir import round_up
from netwright.kernels.jit.kernel import Job, entry_point, signature_of
from netwright.kernels.jit.memory import (
    CACHE_LINE,
    Address,
    Buffer,
    Constant,
    Slot,
    address_of,
    aligned,
    constant,
    plan_arena,
)
from netwright.kernels.jit.replay import LAUNCH_WORDS, replay, run_task
from netwright.spec.types import Array

P = ParamSpec("P")
_ABSOLUTE, _ARENA, _FIRST_SLOT = range(3)
"""Positions in the table of base addresses."""


class _Launch(NamedTuple):
    function: int
    jobs: int
    values: list[int | Address]
    tasks: "_Table | None" = None


class _Table(NamedTuple):
    """Launches, and the array that is to describe them to the native loop."""

    launches: list[_Launch]
    rows: Array

    @classmethod
    def of(cls, entries: Iterable[object]) -> "_Table":
        launches = [entry for entry in entries if isinstance(entry, _Launch)]
        return cls(launches, np.zeros((len(launches), LAUNCH_WORDS), np.int64))


class _Pause(NamedTuple):
    signal: Any
    values: list[Address]


class Stop(NamedTuple):
    """A pause in a finished program."""

    launches: int
    """The number of launches before it."""
    signal: Any
    spans: list[slice]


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
            function = entry_point(kernel, signature_of(arguments, values))
            self._entries.append(_Launch(function, jobs, values))
            self._scratch = max(self._scratch, round_up(scratch, CACHE_LINE))

        return record  # type: ignore[return-value]

    def launch_tasks(self, tasks: Sequence["Recorder"]) -> None:
        """Record one launch whose jobs are other recordings, each for one thread to run alone."""
        table = _Table.of(entry for task in tasks for entry in task._entries)
        starts = np.cumsum([0, *(len(task._entries) for task in tasks)], dtype=np.int64)
        values: list[int | Address] = []
        function = entry_point(
            run_task, signature_of((constant(table.rows), constant(starts)), values)
        )
        self._entries.append(_Launch(function, len(tasks), values, table))
        self._scratch = max(self._scratch, *(task._scratch for task in tasks))

    def pause(self, signal: Any, *shown: Address) -> None:
        """Have the replay return to Python here, with a signal and some buffers of the arena."""
        self._entries.append(_Pause(signal, list(shown)))

    def finish(self) -> "Program":
        """Place the buffers in an arena, and return the program."""
        lifetimes: dict[Buffer, tuple[int, int]] = {}
        constants = set()
        tables = [_Table.of(self._entries)]
        for time, entry in enumerate(self._entries):
            values: list[int | Address] = list(entry.values)
            if isinstance(entry, _Launch) and entry.tasks:
                tables.append(entry.tasks)
                values += (x for launch in entry.tasks.launches for x in launch.values)
            for memory in (x.memory for x in values if isinstance(x, Address)):
                if isinstance(memory, Buffer):
                    lifetimes[memory] = lifetimes.get(memory, (time,))[0], time
                elif isinstance(memory, Constant):
                    constants.add(memory)
        offsets, size = plan_arena(lifetimes)

        pauses: list[Stop] = []
        for position, entry in enumerate(self._entries):
            if isinstance(entry, _Pause):
                spans = [_span(address, offsets) for address in entry.values]
                pauses.append(Stop(position - len(pauses), entry.signal, spans))
        kept = [(table.rows, _fill(table, offsets)) for table in tables], constants
        launches = address_of(tables[0].rows), len(tables[0].rows)
        return Program(*launches, pauses, self.threads, size, self._scratch, kept)


def _fill(table: _Table, offsets: dict[Buffer, int]) -> Array:
    """Write a table's rows, and return the array of arguments that they point into."""
    words: list[int] = []
    for row, launch in zip(table.rows, table.launches, strict=True):
        row[:] = launch.function, 8 * len(words), launch.jobs
        for value in launch.values:
            words += _resolved(value, offsets) if isinstance(value, Address) else (value,)
    arguments = np.array(words, np.int64)
    table.rows[:, 1] += arguments.ctypes.data
    return arguments


def _span(address: Address, offsets: dict[Buffer, int]) -> slice:
    assert isinstance(address.memory, Buffer)
    start = offsets[address.memory]
    return slice(start + address.offset, start + address.memory.size)


def _resolved(address: Address, offsets: dict[Buffer, int]) -> tuple[int, int]:
    """Return an address as a position in the table of bases, and an offset in bytes."""
    memory = address.memory
    if isinstance(memory, Buffer):
        return _ARENA, 4 * (offsets[memory] + address.offset)
    if isinstance(memory, Slot):
        return _FIRST_SLOT + memory.index, 4 * address.offset
    return _ABSOLUTE, memory.array.ctypes.data + 4 * address.offset


@dataclass(frozen=True)
class Program:
    """A list of launches. It never changes, so threads can replay it at once, each in its arena."""

    launches: int
    """The address of their table."""
    count: int
    pauses: list[Stop]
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
        start, base = 0, address_of(arena)
        for stop, signal, spans in self.pauses:
            self._run(start, stop, base, slots)
            yield signal, [arena[span] for span in spans]
            start = stop
        self._run(start, self.count, base, slots)

    def run(self, slots: Sequence[int] = ()) -> None:
        """Run a program that has no pauses, in a new arena if it needs one."""
        arena = aligned(self.arena_size) if self.arena_size else None
        self._run(0, self.count, 0 if arena is None else address_of(arena), slots)

    def _run(self, start: int, stop: int, arena: int, slots: Sequence[int]) -> None:
        if start < stop:
            launches = self.launches + 8 * LAUNCH_WORDS * start
            scratch = arena + 4 * self.buffers_size, 4 * self.scratch_size
            replay(launches, stop - start, (0, arena, *slots), self.threads, *scratch)
