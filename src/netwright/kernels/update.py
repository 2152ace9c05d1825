"""Update rules in one pass over memory."""

from typing import Any, NamedTuple

import numpy as np

from netwright.kernels.jit import inner
from netwright.kernels.threads import Kernel
from netwright.kernels.vectors import (
    LANES,
    Floats,
    load_first,
    multiply_add,
    splat,
    square_root,
    store_first,
)

JOB = 16_384
"""Floats."""


class Momentum(NamedTuple):
    count: int  # type: ignore[assignment]
    weights: Floats
    gradient: Floats
    velocity: Floats
    decay: float
    momentum: float
    inner_rate: float
    outer_rate: float
    """The factors before and after the momentum."""
    nesterov: int


class Adam(NamedTuple):
    """w = shrink * w - rate * average / (sqrt(square * unbias + inside) + outside)."""

    count: int  # type: ignore[assignment]
    weights: Floats
    gradient: Floats
    average: Floats
    square: Floats
    decay: float
    shrink: float
    rate: float
    fresh_average: float
    fresh_square: float
    unbias: float
    inside: float
    outside: float


@inner
def _all(number: float) -> Any:
    return splat(np.float32(number), LANES)


@Kernel
def momentum(task: Momentum, job: int, room: Floats) -> None:
    for at in range(job * JOB, min(job * JOB + JOB, task.count), LANES):
        lanes = task.count - at
        w, g = (
            load_first(task.weights, at, LANES, lanes),
            load_first(task.gradient, at, LANES, lanes),
        )
        g = multiply_add(_all(task.decay), w, g) * _all(task.inner_rate)
        v = multiply_add(_all(task.momentum), load_first(task.velocity, at, LANES, lanes), g)
        step = multiply_add(_all(task.momentum), v, g) if task.nesterov else v
        store_first(task.velocity, at, v, lanes)
        store_first(task.weights, at, multiply_add(_all(-task.outer_rate), step, w), lanes)


@Kernel
def adam(task: Adam, job: int, room: Floats) -> None:
    for at in range(job * JOB, min(job * JOB + JOB, task.count), LANES):
        lanes = task.count - at
        w, g = (
            load_first(task.weights, at, LANES, lanes),
            load_first(task.gradient, at, LANES, lanes),
        )
        a, s = load_first(task.average, at, LANES, lanes), load_first(task.square, at, LANES, lanes)
        g = multiply_add(_all(task.decay), w, g)
        a = multiply_add(_all(task.fresh_average), g - a, a)
        s = multiply_add(_all(task.fresh_square), g * g - s, s)
        root = square_root(multiply_add(s, _all(task.unbias), _all(task.inside))) + _all(
            task.outside
        )
        store_first(task.average, at, a, lanes)
        store_first(task.square, at, s, lanes)
        store_first(task.weights, at, _all(task.shrink) * w - _all(task.rate) * a / root, lanes)
