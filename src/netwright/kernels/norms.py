"""The squared norms of many tensors, in one call and one pass over memory."""

import functools
import itertools
import operator
from array import array
from collections.abc import Sequence

from netwright.kernels.jit import target, thread_pool
from netwright.kernels.jit.ir import Variable, ceil_div, loop, minimum
from netwright.kernels.jit.kernel import Job
from netwright.kernels.jit.memory import Address, Slot
from netwright.kernels.jit.program import Program, Recorder
from netwright.kernels.jit.vectors import Pointer, multiply_add, splat

_FLOATS_PER_JOB = 32_768
_STREAMS = 4
"""A core fetches several streams side by side from memory faster than one."""


def _sum_of_squares(job: Job, data: Pointer, size: int, sums: Pointer) -> None:
    """Store each job's sum in float64."""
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
    first, *others = (total.value.to("double") for total in totals)
    (sums.of("double") + job.number).store(sum(others, first).reduce(operator.add))


@functools.lru_cache(16)
def _program(sizes: tuple[int, ...], threads: int) -> tuple[Program, list[int]]:
    """Return the program, and where each tensor's partial sums start. The last entry is the end."""
    jobs = [max(ceil_div(size, _FLOATS_PER_JOB), 1) for size in sizes]
    starts = list(itertools.accumulate(jobs, initial=0))
    recorder = Recorder(threads)
    for index, size in enumerate(sizes):
        places = Address(Slot(1 + index)), size, Address(Slot(0), 2 * starts[index])
        recorder.launch(_sum_of_squares, jobs[index])(*places)
    return recorder.finish(), starts


def squared_norms(addresses: Sequence[int], sizes: tuple[int, ...]) -> list[float]:
    """Return the sum of squares of each float32 tensor, given by its address and its size."""
    program, starts = _program(sizes, thread_pool.num_threads())
    sums = array("d", bytes(8 * starts[-1]))
    program.run([sums.buffer_info()[0], *addresses])
    return [sum(sums[start:stop]) for start, stop in itertools.pairwise(starts)]
