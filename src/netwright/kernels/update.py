"""Fused optimizer steps, each in one pass over memory.

A weight, its gradient and its state share one dense layout, and are treated as flat arrays.
"""

from typing import Any, NamedTuple

import numpy as np

from netwright.kernels.jit import inlined
from netwright.kernels.simd import (
    LANES,
    FloatPtr,
    load_masked,
    multiply_add,
    splat,
    square_root,
    store_masked,
)
from netwright.kernels.threads import Kernel

FLOATS_PER_JOB = 16_384
"""The number of floats that one job updates."""


class Momentum(NamedTuple):
    """The arguments of `momentum`."""

    count: int  # type: ignore[assignment]
    weights: FloatPtr
    gradient: FloatPtr
    velocity: FloatPtr
    weight_decay: float
    momentum: float
    inner_lr: float
    outer_lr: float
    """The learning rate is applied before the momentum (`inner_lr`) or after it (`outer_lr`)."""
    nesterov: int


class Adam(NamedTuple):
    """The arguments of `adam`."""

    count: int  # type: ignore[assignment]
    weights: FloatPtr
    gradient: FloatPtr
    exp_avg: FloatPtr
    exp_avg_sq: FloatPtr
    weight_decay: float
    shrink: float
    lr: float
    one_minus_beta1: float
    one_minus_beta2: float
    bias_correction: float
    inner_epsilon: float
    outer_epsilon: float


@inlined
def _splat(number: float) -> Any:
    return splat(np.float32(number), LANES)


@Kernel
def momentum(args: Momentum, job: int, scratch: FloatPtr) -> None:
    """Take a step of SGD with momentum, in place.

    g = (gradient + weight_decay * w) * inner_lr
    v = momentum * v + g
    w -= outer_lr * (momentum * v + g if nesterov else v)
    """
    for at in range(
        job * FLOATS_PER_JOB, min(job * FLOATS_PER_JOB + FLOATS_PER_JOB, args.count), LANES
    ):
        lanes = args.count - at
        w = load_masked(args.weights, at, LANES, lanes)
        g = load_masked(args.gradient, at, LANES, lanes)
        g = multiply_add(_splat(args.weight_decay), w, g) * _splat(args.inner_lr)
        v = multiply_add(_splat(args.momentum), load_masked(args.velocity, at, LANES, lanes), g)
        step = multiply_add(_splat(args.momentum), v, g) if args.nesterov else v
        store_masked(args.velocity, at, v, lanes)
        store_masked(args.weights, at, multiply_add(_splat(-args.outer_lr), step, w), lanes)


@Kernel
def adam(args: Adam, job: int, scratch: FloatPtr) -> None:
    """Take a step of Adam or AdamW, in place.

    g = gradient + weight_decay * w
    m += one_minus_beta1 * (g - m)
    v += one_minus_beta2 * (g * g - v)
    w = shrink * w - lr * m / (sqrt(v * bias_correction + inner_epsilon) + outer_epsilon)
    """
    for at in range(
        job * FLOATS_PER_JOB, min(job * FLOATS_PER_JOB + FLOATS_PER_JOB, args.count), LANES
    ):
        lanes = args.count - at
        w = load_masked(args.weights, at, LANES, lanes)
        g = load_masked(args.gradient, at, LANES, lanes)
        m = load_masked(args.exp_avg, at, LANES, lanes)
        v = load_masked(args.exp_avg_sq, at, LANES, lanes)
        g = multiply_add(_splat(args.weight_decay), w, g)
        m = multiply_add(_splat(args.one_minus_beta1), g - m, m)
        v = multiply_add(_splat(args.one_minus_beta2), g * g - v, v)
        variance = multiply_add(v, _splat(args.bias_correction), _splat(args.inner_epsilon))
        denominator = square_root(variance) + _splat(args.outer_epsilon)
        store_masked(args.exp_avg, at, m, lanes)
        store_masked(args.exp_avg_sq, at, v, lanes)
        w = _splat(args.shrink) * w - _splat(args.lr) * m / denominator
        store_masked(args.weights, at, w, lanes)
