"""The native loop in which each thread works through a list of launches.

Jobs are numbered through all the launches. Each thread starts on a share of its own, which tends to
be the part of a feature map that it has just written, and then helps with the others' shares. It
goes on to the next launch once every job is counted as done. So no thread waits for another to
arrive, and the list also completes if the pool runs its threads one after the other.
"""

import ctypes
import functools
import sys
from array import array
from collections.abc import Sequence
from typing import NamedTuple

from netwright.kernels.jit import compiler, target, thread_pool
from netwright.kernels.jit.ir import (
    Condition,
    Label,
    Variable,
    Word,
    emit,
    intrinsic,
    loop,
    maximum,
    perform,
    select,
    share_bounds,
    tracing,
    when,
    word,
)
from netwright.kernels.jit.kernel import BASES, Job
from netwright.kernels.jit.vectors import Pointer

LAUNCH_WORDS = 3
"""A launch is the address of its kernel, that of its arguments, and its number of jobs."""
_LINE = 16
"""The words from one counter to the next, which keeps them in separate pairs of cache lines."""
_SPINS = 2000
"""A thread that has waited this many turns offers its core to others."""


def replay(
    launches: int, count: int, bases: Sequence[int], threads: int, scratch: int, scratch_bytes: int
) -> None:
    """Run `count` launches from an address. Each thread has `scratch_bytes`, from `scratch` on.

    NumPy is avoided here, since it is slow once the kernels have swept the caches.
    """
    table = array("q", bases)
    header = launches, count, table.buffer_info()[0], threads, scratch, scratch_bytes
    context = array("q", (*header, _yield_address()))
    context.frombytes(bytes(8 * _LINE * (threads + 2)))
    thread_pool.parallel_for(_worker(), threads, context.buffer_info()[0])


@functools.cache
def _yield_address() -> int:
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@functools.cache
def _worker() -> int:
    return compiler.load(worker_text(), "replay")


def worker_text() -> str:
    """Return the LLVM module of the function that each thread runs."""
    with tracing() as function:
        _work(Word("%thread"), Pointer("%context", "i64"))
    return compiler.module_text(function, "i64 %thread, i64 %stop, ptr %context")


class _Launch(NamedTuple):
    kernel: Pointer
    arguments: Pointer
    jobs: int

    @classmethod
    def at(cls, launches: Pointer, index: int) -> "_Launch":
        row = launches.of("i64") + index * LAUNCH_WORDS
        return cls(row.load_pointer(), (row + 1).load_pointer(), (row + 2).load_word())

    def run(self, job: int, bases: Pointer, scratch: Pointer) -> None:
        perform(f"call void {self.kernel.name}({self.arguments}, {bases}, {word(job)}, {scratch})")


def _work(thread: int, context: Pointer) -> None:
    launches, bases, scratch, give_way = ((context + i).load_pointer() for i in (0, 2, 4, 6))
    count, threads, scratch_bytes = ((context + i).load_word() for i in (1, 3, 5))
    scratch = scratch.of("i8") + thread * scratch_bytes
    done = context + _LINE
    cursors = context + 2 * _LINE
    first_job = Variable(0)
    for index in loop(count):
        launch = _Launch.at(launches, index)
        first, jobs = first_job.value, launch.jobs
        finished = Variable(0)
        for turn in loop(thread, thread + threads):
            owner = select(turn < threads, turn, turn - threads)
            start, stop = (first + end for end in share_bounds(owner, threads, jobs))
            again, exhausted = Label().place(), Label()
            job = _claim(cursors + owner * _LINE, start, stop, exhausted)
            launch.run(job - first, bases, scratch)
            finished.value += 1
            again.jump()
            exhausted.place()
        with when(finished.value > 0):
            emit(f"atomicrmw add {done}, {word(finished.value)} release")
        first_job.value = first + jobs
        _wait(done, first + jobs, give_way)


def _claim(cursor: Pointer, start: int, stop: int, exhausted: Label) -> int:
    """Take the next job of a share, or jump to `exhausted`. A cursor only ever grows."""
    again = Label().place()
    seen = Word(emit(f"load atomic i64, {cursor} monotonic, align 8"))
    job = maximum(seen, start)
    exhausted.jump_unless(job < stop)
    outcome = emit(f"cmpxchg {cursor}, {seen}, {word(job + 1)} monotonic monotonic")
    again.jump_unless(Condition(emit(f"extractvalue {{ i64, i1 }} {outcome}, 1")))  # type: ignore[arg-type]
    return job


def _wait(done: Pointer, jobs: int, give_way: Pointer) -> None:
    """Spin until this many jobs are done."""
    turns = Variable(0)
    again, end = Label().place(), Label()
    end.jump_unless(Word(emit(f"load atomic i64, {done} acquire, align 8")) < jobs)
    if target.host().is_x86:
        intrinsic("x86.sse2.pause", "void")
    turns.value += 1
    with when(turns.value > _SPINS):
        emit(f"call i32 {give_way.name}()")
    again.jump()
    end.place()


def run_task(job: Job, launches: Pointer, starts: Pointer) -> None:
    """The kernel whose job is to run some launches from beginning to end."""
    first = starts.of("i64") + job.number
    for index in loop(first.load_word(), (first + 1).load_word()):
        launch = _Launch.at(launches, index)
        for number in loop(launch.jobs):
            launch.run(number, BASES, job.scratch)
