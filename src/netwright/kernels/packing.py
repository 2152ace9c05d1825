"""Packing a convolution's weights for the GEMM micro-kernel, and unpacking their gradients."""

from typing import NamedTuple

import numpy as np

from netwright.kernels.jit import inlined
from netwright.kernels.simd import LANES, FloatPtr, load, load_masked, load_scalar, splat, store
from netwright.kernels.threads import Kernel


class Filters(NamedTuple):
    """A strided view of a convolution's weights. Negative strides flip the filters."""

    data: FloatPtr
    out_channels: int
    height: int
    width: int
    channels: int
    filter_stride: int
    row_stride: int
    column_stride: int
    channel_stride: int


class PackedWeights(NamedTuple):
    """Weights in the micro-kernel's layout: panels x taps x channels x `width`.

    A panel holds `width` filters, and the last one is padded with zeros. A tap is one position of
    the window.
    """

    data: FloatPtr
    panels: int
    taps: int
    channels: int
    width: int


class Packing(NamedTuple):
    """The arguments of `pack` and `unpack`."""

    filters: Filters
    packed: PackedWeights
    chunks: int = 1
    """For `unpack`: the number of consecutive copies of `packed` that are to be summed."""


@inlined
def panel_size(packed: PackedWeights) -> int:
    """Return the number of floats in one panel."""
    return packed.taps * packed.channels * packed.width


@inlined
def _locate_tap(
    filters: Filters, packed: PackedWeights, job: int
) -> tuple[FloatPtr, FloatPtr, int]:
    """Return the unpacked and the packed address of a job's tap, and the number of filters left."""
    first = job // packed.taps * packed.width
    tap = job % packed.taps
    at = tap // filters.width * filters.row_stride + tap % filters.width * filters.column_stride
    unpacked_tap = filters.data + 4 * (first * filters.filter_stride + at)
    packed_tap = packed.data + 4 * job * packed.channels * packed.width
    return unpacked_tap, packed_tap, filters.out_channels - first


@Kernel
def pack(args: Packing, job: int, scratch: FloatPtr) -> None:
    """Copy `filters` into `packed`. A job is one tap of one panel."""
    filters, packed = args.filters, args.packed
    source, target, count = _locate_tap(filters, packed, job)
    for channel in range(packed.channels):
        start = channel * filters.channel_stride
        at = channel * packed.width
        if filters.filter_stride == 1:
            for i in range(0, packed.width, LANES):
                store(target, at + i, load_masked(source, start + i, LANES, count - i))
        else:
            for i in range(packed.width):
                value = load_scalar(source, start + i * filters.filter_stride) if i < count else 0
                store(target, at + i, splat(np.float32(value), 1))


@Kernel
def unpack(args: Packing, job: int, scratch: FloatPtr) -> None:
    """Sum the copies of `packed` in place, and write the sum to `filters`. A job is one tap."""
    filters, packed = args.filters, args.packed
    target, source, count = _locate_tap(filters, packed, job)
    for chunk in range(1, args.chunks):
        other = source + 4 * chunk * packed.panels * panel_size(packed)
        for at in range(0, packed.channels * packed.width, LANES):
            store(source, at, load(source, at, LANES) + load(other, at, LANES))
    for i in range(min(count, packed.width)):
        for channel in range(packed.channels):
            at = i * filters.filter_stride + channel * filters.channel_stride
            store(target, at, load(source, channel * packed.width + i, 1))
