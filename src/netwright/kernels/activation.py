"""The backward pass of a bias and a leaky ReLU, fused into one pass over memory."""

from typing import NamedTuple

import numpy as np

from netwright.kernels.feature_maps import FeatureMap, fill_zeros, leaky_select, offset_of
from netwright.kernels.simd import LANES, FloatPtr, load, load_masked, splat, store, store_masked
from netwright.kernels.threads import Kernel

CHUNKS = 16
"""Sums are split into this many chunks, so that they do not depend on the number of threads."""


class Backward(NamedTuple):
    """The arguments of `backward`."""

    dy: FeatureMap
    y: FeatureMap
    slope: float
    dx: FloatPtr
    """Receives the gradient before the ReLU, in the layout of `y`, unless the slope is 1."""
    sums: FloatPtr
    """Receives each chunk's sums of that gradient over its pixels, as chunks x `pitch`."""
    pitch: int
    """The number of channels, rounded up to whole vectors."""


@Kernel
def backward(args: Backward, chunk: int, scratch: FloatPtr) -> None:
    """Compute `dx = dy * (slope if y <= 0 else 1)`, and the partial sums of the bias gradient.

    A job is one chunk of the rows of all images.
    """
    dy = args.dy
    y = args.y
    sums = args.sums + 4 * chunk * args.pitch
    zeros = splat(np.float32(0), LANES)
    slope = splat(np.float32(args.slope), LANES)
    lines = y.images * y.height
    fill_zeros(sums, args.pitch)
    for line in range(chunk * lines // CHUNKS, (chunk + 1) * lines // CHUNKS):
        image, row = line // y.height, line % y.height
        for column in range(y.width):
            dy_at = offset_of(dy, image, row, column)
            at = offset_of(y, image, row, column)
            for i in range(0, y.channels, LANES):
                g = load_masked(dy.data, dy_at + i, LANES, y.channels - i)
                if args.slope != 1:
                    output = load_masked(y.data, at + i, LANES, y.channels - i)
                    g = leaky_select(g, output, slope, zeros)
                    store_masked(args.dx, at + i, g, y.channels - i)
                store(sums, i, load(sums, i, LANES) + g)
