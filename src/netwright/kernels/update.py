"""EpiloguePlan optimizer steps, each in one pass over memory, and one call for all tensors.

A weight, its gradient and its state share one dense layout, and are treated as flat arrays.
"""

import functools
from array import array
from collections.abc import Callable, Sequence

from netwright.kernels.jit import thread_pool
from netwright.kernels.jit.ir import ceil_div, minimum
from netwright.kernels.jit.kernel import Job
from netwright.kernels.jit.memory import Address, Slot
from netwright.kernels.jit.program import Program, Recorder
from netwright.kernels.jit.vectors import Pointer, Vector, multiply_add, splat, vectors_then_scalars

Rule = Callable[..., Sequence[Vector]]
"""Takes the gradient, the weights, their state and the settings, and gives the new weights and
state."""
_FLOATS_PER_JOB = 16_384


def momentum(
    g: Vector, w: Vector, v: Vector, decay: Vector, keep: Vector, inner: Vector, outer: Vector
) -> Sequence[Vector]:
    """SGD with momentum. The learning rate applies before it (`inner`) or after it (`outer`)."""
    v = multiply_add(keep, v, multiply_add(decay, w, g) * inner)
    return multiply_add(-outer, v, w), v


def nesterov(
    g: Vector, w: Vector, v: Vector, decay: Vector, keep: Vector, inner: Vector, outer: Vector
) -> Sequence[Vector]:
    """SGD with Nesterov's momentum, and the settings of `momentum`."""
    g = multiply_add(decay, w, g) * inner
    v = multiply_add(keep, v, g)
    return multiply_add(-outer, multiply_add(keep, v, g), w), v


def adam(g: Vector, w: Vector, m: Vector, v: Vector, *settings: Vector) -> Sequence[Vector]:
    """Adam, or with a `shrink` below 1 AdamW."""
    decay, shrink, lr, rate1, rate2, correction, inner_epsilon, outer_epsilon = settings
    g = multiply_add(decay, w, g)
    m = multiply_add(rate1, g - m, m)
    v = multiply_add(rate2, g * g - v, v)
    denominator = multiply_add(v, correction, inner_epsilon).apply("sqrt") + outer_epsilon
    return shrink * w - lr * m / denominator, m, v


def _step(
    job: Job, rule: Rule, size: int, tensors: tuple[Pointer, ...], settings: tuple[Pointer, ...]
) -> None:
    numbers = [each.load() for each in settings]
    start = job.number * _FLOATS_PER_JOB
    for at, lanes in vectors_then_scalars(start, minimum(start + _FLOATS_PER_JOB, size)):
        operands = [(x + at).load(lanes) for x in tensors] + [splat(x, lanes) for x in numbers]
        for x, value in zip(tensors[1:], rule(*operands), strict=True):
            (x + at).store(value)


@functools.lru_cache(64)
def _program(
    rule: Rule, sizes: tuple[int, ...], roles: int, settings: int, threads: int
) -> Program:
    recorder = Recorder(threads)
    numbers = tuple(Address(Slot(0), index) for index in range(settings))
    for index, size in enumerate(sizes):
        tensors = tuple(Address(Slot(1 + role * len(sizes) + index)) for role in range(roles))
        recorder.launch(_step, ceil_div(size, _FLOATS_PER_JOB))(rule, size, tensors, numbers)
    return recorder.finish()


def apply(
    rule: Rule, sizes: tuple[int, ...], addresses: Sequence[int], settings: Sequence[float]
) -> None:
    """Update some tensors in place. The addresses are of all gradients, all weights, and so on."""
    numbers = array("f", settings)
    roles = len(addresses) // len(sizes)
    program = _program(rule, sizes, roles, len(numbers), thread_pool.num_threads())
    program.run([numbers.buffer_info()[0], *addresses])
