"""Batch normalisation, fused with the addition of a shortcut and with a leaky ReLU.

Values are shifted by an origin near each channel's mean, so that a large mean cancels no digits.
"""

from typing import Any, NamedTuple

import numpy as np

from netwright.kernels.feature_maps import fill_zeros, leaky_relu, leaky_select
from netwright.kernels.jit import inlined
from netwright.kernels.simd import (
    LANES,
    FloatPtr,
    load,
    load_masked,
    multiply_add,
    splat,
    store,
    store_masked,
)
from netwright.kernels.threads import Kernel

CHUNKS = 32
"""Sums are split into this many chunks, so that they do not depend on the number of threads."""
TERMS = ORIGIN, GAIN, BIAS, SLOPE, OFFSET = range(5)
"""The rows of the table of per-channel coefficients. Forward, `y = (x - origin) * gain + bias`.
Backward, `dx = g * gain + (x - origin) * slope + offset`, where `g` is the gradient before the
ReLU."""
_BLOCK_FLOATS = 2048
"""The size of a block of pixels, which stays in the cache while its channels are summed."""


class Args(NamedTuple):
    """The arguments of both kernels.

    Feature maps are contiguous, as pixels x channels, except that `dy` has a pixel stride of its
    own. An address of 0 means that the operand is absent.
    """

    pixels: int
    channels: int
    pitch: int
    """The row stride of `terms` and `sums`."""
    terms: FloatPtr
    leak: float
    """The negative slope of the ReLU, or 1 for no ReLU."""
    x: FloatPtr
    y: FloatPtr
    """The output. The backward pass needs it only if a shortcut was added."""
    shortcut: FloatPtr = 0
    """Holds the shortcut in the forward pass, and receives its gradient in the backward pass."""
    sums: FloatPtr = 0
    """Receives the partial sums, as chunks x 2 x `pitch`."""
    dy: FloatPtr = 0
    dy_stride: int = 0
    dx: FloatPtr = 0


@inlined
def _chunk_bounds(args: Args, chunk: int) -> tuple[int, int, int]:
    """Return a chunk's first pixel, the end of its pixels, and the number of pixels in a block."""
    first, end = chunk * args.pixels // CHUNKS, (chunk + 1) * args.pixels // CHUNKS
    return first, end, max(_BLOCK_FLOATS // args.channels, 4)


@inlined
def _term(args: Args, row: int, channel: int) -> Any:
    return load(args.terms, row * args.pitch + channel, LANES)


@inlined
def _read(args: Args, data: FloatPtr, pixel: int, channel: int) -> Any:
    return load_masked(data, pixel * args.channels + channel, LANES, args.channels - channel)


@inlined
def _write(args: Args, data: FloatPtr, pixel: int, channel: int, value: Any) -> None:
    store_masked(data, pixel * args.channels + channel, value, args.channels - channel)


@inlined
def _relu_gradient(args: Args, pixel: int, channel: int, normalised: Any) -> Any:
    """Return `g`, the gradient before the ReLU, for one vector of channels."""
    g = load_masked(args.dy, pixel * args.dy_stride + channel, LANES, args.channels - channel)
    if args.leak == 1:
        return g
    y = _read(args, args.y, pixel, channel) if args.y else normalised
    return leaky_select(g, y, splat(np.float32(args.leak), LANES), splat(np.float32(0), LANES))


@Kernel
def partial_sums(args: Args, chunk: int, scratch: FloatPtr) -> None:
    """Sum `g` and `g * (x - origin)` for each channel, over one chunk of the pixels.

    Without a `dy`, `g` is `x - origin` too, which gives the first two moments of the batch.
    """
    first, end, block = _chunk_bounds(args, chunk)
    partial = args.sums + 8 * chunk * args.pitch
    fill_zeros(partial, 2 * args.pitch)
    for start in range(first, end, block):
        for i in range(0, args.channels, LANES):
            origin = _term(args, ORIGIN, i)
            gain = _term(args, GAIN, i)
            bias = _term(args, BIAS, i)
            total = products = splat(np.float32(0), LANES)
            for pixel in range(start, min(start + block, end)):
                g = x = _read(args, args.x, pixel, i) - origin
                if args.dy:
                    g = _relu_gradient(args, pixel, i, multiply_add(x, gain, bias))
                    if args.shortcut:
                        _write(args, args.shortcut, pixel, i, g)
                total += g
                products = multiply_add(g, x, products)
            store(partial, i, load(partial, i, LANES) + total)
            store(partial, args.pitch + i, load(partial, args.pitch + i, LANES) + products)


@Kernel
def normalise(args: Args, chunk: int, scratch: FloatPtr) -> None:
    """Write `y` for one chunk of the pixels, or `dx` if there is a `dy`."""
    first, end, _ = _chunk_bounds(args, chunk)
    zeros = splat(np.float32(0), LANES)
    leak = splat(np.float32(args.leak), LANES)
    for pixel in range(first, end):
        for i in range(0, args.channels, LANES):
            x = _read(args, args.x, pixel, i) - _term(args, ORIGIN, i)
            gain = _term(args, GAIN, i)
            y = multiply_add(x, gain, _term(args, BIAS, i))
            if args.dy:
                rest = multiply_add(x, _term(args, SLOPE, i), _term(args, OFFSET, i))
                g = _relu_gradient(args, pixel, i, y)
                _write(args, args.dx, pixel, i, multiply_add(g, gain, rest))
            else:
                y = y + _read(args, args.shortcut, pixel, i) if args.shortcut else y
                _write(args, args.y, pixel, i, y if args.leak == 1 else leaky_relu(y, leak, zeros))
