"""Update rules in one pass over memory. `options` has the type of the weights."""

import numpy as np
from numba import prange

from netwright.kernels.jit import Array, parallel


@parallel
def momentum(w: Array, gradient: Array, velocity: Array, options: Array, nesterov: bool) -> None:
    """`options` holds the decay, the momentum, and the rates before and after the momentum."""
    decay, keep, inner_rate, outer_rate = options[0], options[1], options[2], options[3]
    for i in prange(len(w)):
        g = (gradient[i] + decay * w[i]) * inner_rate
        v = keep * velocity[i] + g
        velocity[i] = v
        w[i] -= outer_rate * (g + keep * v if nesterov else v)


@parallel
def adam(w: Array, gradient: Array, average: Array, square: Array, options: Array) -> None:
    """w = shrink * w - rate * average / (sqrt(square * unbias + inside) + outside)."""
    decay, shrink, rate = options[0], options[1], options[2]
    fresh1, fresh2 = options[3], options[4]
    unbias, inside, outside = options[5], options[6], options[7]
    for i in prange(len(w)):
        g = gradient[i] + decay * w[i]
        a = average[i] + fresh1 * (g - average[i])
        s = square[i] + fresh2 * (g * g - square[i])
        average[i], square[i] = a, s
        w[i] = shrink * w[i] - rate * a / (np.sqrt(s * unbias + inside) + outside)
