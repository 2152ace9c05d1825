"""The squared norms of many tensors, in one call and one pass over memory."""

import functools
import operator
from array import array
from collections.abc import Sequence

import numpy as np

from netwright.kernels.jit import target, thread_pool
from netwright.kernels.jit.ir import Variable, loop
from netwright.kernels.jit.kernel import Job
from netwright.kernels.jit.memory import Address, Slot, constant
from netwright.kernels.jit.program import Program, Recorder
from netwright.kernels.jit.vectors import Pointer, multiply_add, splat

_FLOATS_PER_JOB = 32_768
_STREAMS = 4
"""A core fetches several streams side by side from memory faster than one."""


def _sum_of_squares(job: Job, pieces: Pointer, addresses: Pointer, sums: Pointer) -> None:
    """Store a piece's sum in float64. A piece is the index of a tensor, a start and a length."""
    lanes = target.lanes()
    tensor, start, count = ((pieces.of("i64") + 3 * job.number + i).load_word() for i in range(3))
    data = (addresses.of("i64") + tensor).load_pointer() + start
    length = count // (_STREAMS * lanes) * lanes
    totals = [Variable(splat(0, lanes)) for _ in range(_STREAMS)]
    for at in loop(length, step=lanes):
        for stream, total in enumerate(totals):
            x = (data + (stream * length + at)).load(lanes)
            total.value = multiply_add(x, x, total.value)
    for at in loop(_STREAMS * length, count):
        x = (data + at).load().resized(lanes)
        totals[0].value = multiply_add(x, x, totals[0].value)
    first, *others = (total.value.to("double") for total in totals)
    (sums.of("double") + job.number).store(sum(others, first).reduce(operator.add))


@functools.lru_cache(16)
def _program(sizes: tuple[int, ...], threads: int) -> tuple[Program, list[int]]:
    """Return the program, and the tensor that each of its partial sums belongs to."""
    pieces = [
        (tensor, start, min(_FLOATS_PER_JOB, size - start))
        for tensor, size in enumerate(sizes)
        for start in range(0, size, _FLOATS_PER_JOB)
    ]
    recorder = Recorder(threads)
    table = constant(np.array(pieces, np.int64))
    recorder.launch(_sum_of_squares, len(pieces))(table, Address(Slot(0)), Address(Slot(1)))
    return recorder.finish(), [tensor for tensor, _, _ in pieces]


def squared_norms(addresses: Sequence[int], sizes: tuple[int, ...]) -> list[float]:
    """Return the sum of squares of each float32 tensor, given by its address and its size."""
    program, owners = _program(sizes, thread_pool.num_threads())
    table, sums = array("q", addresses), array("d", bytes(8 * len(owners)))
    program.run((table.buffer_info()[0], sums.buffer_info()[0]))
    totals = [0.0] * len(sizes)
    for tensor, partial in zip(owners, sums, strict=True):
        totals[tensor] += partial
    return totals
