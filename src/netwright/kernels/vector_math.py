"""Elementary functions on vectors of floats, to within a few units in the last place.

Each passes a NaN on.
"""

import math
from collections.abc import Sequence

from netwright.kernels.jit.vectors import Vector, multiply_add, where

_LN2_HIGH = 355 / 512
"""The first bits of log(2), whose product with any exponent is exact."""
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDER = 1.5 * 2**23
"""Adding this rounds a float to an integer, which is then in the lowest bits."""
_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127


def _clamp(x: Vector, low: float, high: float) -> Vector:
    x = where(x < low, low, x)
    return where(x > high, high, x)


def _polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    """Evaluate a polynomial whose coefficients start at the constant term."""
    total = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = multiply_add(total, x, coefficient)
    return total


def relu(x: Vector, slope: float) -> Vector:
    """Return `x` where it is positive, and `slope * x` elsewhere. The slope is not negative."""
    if slope > 1:
        return where(x > 0, x, x * slope)
    other = x * slope if slope else x.like(0)
    return where(other > x, other, x)


def _reduced(x: Vector) -> tuple[Vector, Vector]:
    """Return the integer `n` and the float `q` for which `exp(x) = 2**n * (1 + q)`.

    `n` is in the lowest bits of its lanes, whose highest bits are not meaningful.
    """
    rounded = multiply_add(x, 1 / math.log(2), _ROUNDER)
    n = rounded - _ROUNDER
    r = multiply_add(n, -_LN2_LOW, multiply_add(n, -_LN2_HIGH, x))
    series = _polynomial(r, [1 / math.factorial(k) for k in range(2, 7)])
    return rounded.bits_as("i32"), multiply_add(r * r, series, r)


def _power_of_two(n: Vector) -> Vector:
    return ((n + _EXPONENT_BIAS) << _MANTISSA_BITS).bits_as("float")


def bounded_exp(x: Vector, highest: float = 80) -> Vector:
    """Return `exp(x)` of an `x` that is clamped, so that no slow denormal number follows."""
    n, q = _reduced(_clamp(x, -80, highest))
    scale = _power_of_two(n)
    return multiply_add(q, scale, scale)


def exp(x: Vector) -> Vector:
    """Return `exp(x)`. Its power of two is applied in halves, to overflow and underflow rightly."""
    n, q = _reduced(_clamp(x, -110, 90))
    half = n >> 1
    return (q + 1) * _power_of_two(half) * _power_of_two(n - half)


def expm1(x: Vector) -> Vector:
    """Return `exp(x) - 1`, for an `x` up to 80."""
    n, q = _reduced(_clamp(x, -80, 80))
    scale = _power_of_two(n)
    return multiply_add(q, scale, scale - 1)


def sigmoid(x: Vector) -> Vector:
    return where(x < -80, 0, 1 / (1 + bounded_exp(-x)))


def tanh(x: Vector) -> Vector:
    grown = expm1(x + x)
    return grown / (grown + 2)


def _log_of_ratio(s: Vector, terms: int) -> Vector:
    """Return `log((1 + s) / (1 - s))` for a small `s`, by its series."""
    return s * _polynomial(s * s, [2 / (2 * k + 1) for k in range(terms)])


def log(x: Vector) -> Vector:
    is_denormal = x < 2.0**-126
    bits = where(is_denormal, x * 2.0**_MANTISSA_BITS, x).bits_as("i32")
    # The exponent is rounded so that the mantissa is between sqrt(1/2) and sqrt(2).
    biased = (bits + round((2 - math.sqrt(2)) * 2**_MANTISSA_BITS)) >> _MANTISSA_BITS
    mantissa = (bits - ((biased - _EXPONENT_BIAS) << _MANTISSA_BITS)).bits_as("float")
    exponent = biased.to("float") - _EXPONENT_BIAS - where(is_denormal, _MANTISSA_BITS, 0)
    y = multiply_add(exponent, math.log(2), _log_of_ratio((mantissa - 1) / (mantissa + 1), 5))
    y = where(x < math.inf, y, x)
    return where(x <= 0, where(x < 0, math.nan, -math.inf), y)


def softplus(x: Vector) -> Vector:
    """Return `log(1 + exp(x))`."""
    small = exp(-abs(x))
    return relu(x, 0) + _log_of_ratio(small / (small + 2), 7)


def tanh_softplus(x: Vector) -> Vector:
    """Return `tanh(log(1 + exp(x)))`, which is a rational function of `exp(x)`."""
    grown = bounded_exp(x, 20)
    numerator = grown * (grown + 2)
    return where(x < -80, 0, numerator / (numerator + 2))


def normal_cdf(x: Vector) -> Vector:
    """Return the normal distribution function to within 2e-7 (Abramowitz and Stegun, 26.2.17)."""
    t = 1 / multiply_add(abs(x), 0.2316419, 1)
    series = _polynomial(t, [0.319381530, -0.356563782, 1.781477937, -1.821255978, 1.330274429])
    tail = bounded_exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi)) * t * series
    return where(x < -12, 0, where(x < 0, tail, 1 - tail))


def uniform(*operands: Vector) -> Vector:
    """Return the random numbers of `LayerContext.uniform`, from the bits of six integers.

    The first two add up to the sample's index, the next two to the element's, and the last two are
    the halves of the key.
    """
    first, image, channel, pixel, low, high = (x.bits_as("i32") for x in operands)
    bits = _avalanche(_avalanche((first + image) ^ low) + _avalanche((channel + pixel) ^ high))
    return (bits & 0xFFFFFF).to("float") * 2.0**-24


def _avalanche(x: Vector) -> Vector:
    x = (x ^ x >> 16) * 0x85EBCA6B
    x = (x ^ x >> 13) * 0xC2B2AE35
    return x ^ x >> 16
