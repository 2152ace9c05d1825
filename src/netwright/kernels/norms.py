"""The squared norms of many tensors, in one call and one pass over memory."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np

from netwright.kernels.jit import target, thread_pool
from netwright.kernels.jit.ir import Variable, ceil_div, loop, minimum
from netwright.kernels.jit.kernel import Job
from netwright.kernels.jit.memory import Address, Array, Slot
from netwright.kernels.jit.program import Program, Recorder
from netwright.kernels.jit.vectors import Pointer, multiply_add, splat

_FLOATS_PER_JOB = 32_768
_STREAMS = 4
"""A core fetches several streams side by side from memory faster than one."""


def _sum_of_squares(job: Job, data: Pointer, size: int, sums: Pointer) -> None:
    """Store one vector of partial sums for each job."""
    lanes = target.lanes()
    start = job.number * _FLOATS_PER_JOB
    count = minimum(_FLOATS_PER_JOB, size - start)
    length = count // (_STREAMS * lanes) * lanes
    totals = [Variable(splat(0, lanes)) for _ in range(_STREAMS)]
    for at in loop(length, step=lanes):
        for stream, total in enumerate(totals):
            x = (data + (start + stream * length + at)).load(lanes)
            total.value = multiply_add(x, x, total.value)
    for at in loop(_STREAMS * length, count):
        x = (data + (start + at)).load().resized(lanes)
        totals[0].value = multiply_add(x, x, totals[0].value)
    (sums + job.number * lanes).store(sum(total.value for total in totals[1:]) + totals[0].value)


@functools.lru_cache(16)
def _program(sizes: tuple[int, ...], threads: int, lanes: int) -> tuple[Program, list[int]]:
    """Return the program, and where each tensor's partial sums start. The last entry is the end."""
    jobs = [max(ceil_div(size, _FLOATS_PER_JOB), 1) for size in sizes]
    starts = list(itertools.accumulate((count * lanes for count in jobs), initial=0))
    recorder = Recorder(threads)
    for index, size in enumerate(sizes):
        places = Address(Slot(1 + index)), size, Address(Slot(0), starts[index])
        recorder.launch(_sum_of_squares, jobs[index])(*places)
    return recorder.finish(), starts


def squared_norms(addresses: Sequence[int], sizes: tuple[int, ...]) -> Array:
    """Return the sum of squares of each float32 tensor, given by its address and its size."""
    program, starts = _program(sizes, thread_pool.num_threads(), target.lanes())
    sums = np.empty(starts[-1], np.float32)
    program.run([sums.ctypes.data, *addresses])
    totals: Array = np.add.reduceat(sums, starts[:-1], dtype=np.float64) if sizes else sums
    return totals
