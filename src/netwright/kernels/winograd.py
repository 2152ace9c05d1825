"""Winograd convolution and its weight gradient, blocked into runs of tiles that stay in the cache.

At each position of a transformed tile, the products summed over the channels are one GEMM: (tiles x
channels) by (channels x filters). The packed weights have a tap for each position.
"""

from typing import NamedTuple

import numpy as np

from netwright.kernels.feature_maps import Epilogue, FeatureMap, Window, leaky_relu, offset_of
from netwright.kernels.gemm import Panel, Reduction, Rows, gemm
from netwright.kernels.jit import ceil_div, inlined, outlined
from netwright.kernels.packing import PackedWeights, panel_size
from netwright.kernels.simd import LANES, FloatPtr, load, load_masked, splat, store, store_masked
from netwright.kernels.threads import Kernel, call
from netwright.kernels.transforms import LARGEST_TILE

PATCH_FLOATS = LARGEST_TILE**2 * LANES
"""The space for one tile's patch, at the start of the scratch buffer."""
_STAGGER = LANES
"""Padding between the planes of the positions, so that they fall in different cache sets."""


class Tiling(NamedTuple):
    """How each image is cut into a grid of `rows` x `columns` tiles."""

    side: int
    """The side of an input tile."""
    step: int
    """The distance from tile to tile, which is also the side of an output tile."""
    rows: int
    columns: int
    run: int
    """The number of tiles that are transformed before they are multiplied."""
    pitch: int
    """The stride between transformed tiles: the number of channels, with padding."""


class Args(NamedTuple):
    """The arguments of both convolution kernels. The transforms are addresses of functions."""

    x: FeatureMap
    y: FeatureMap
    window: Window
    weights: PackedWeights
    epilogue: Epilogue
    tiling: Tiling
    x_transform: int
    y_transform: int
    groups: int
    """The number of groups of panels, which is above 1 if the threads have too few runs."""
    chunks: int = 1
    """For the gradient: the number of chunks of tiles. Each sums into its own copy of `weights`."""


class WeightTransform(NamedTuple):
    """The arguments of `transform_weights`. Each side is that of a square of taps."""

    source: PackedWeights
    target: PackedWeights
    source_side: int
    target_side: int
    transform: int


@Kernel
def transform_weights(args: WeightTransform, job: int, scratch: FloatPtr) -> None:
    """Transform one panel of weights to the Winograd domain, or one of gradients back."""
    tap = args.source.channels * args.source.width
    source = args.source.data + 4 * job * panel_size(args.source)
    target = args.target.data + 4 * job * panel_size(args.target)
    source_row = args.source_side * tap
    target_row = args.target_side * tap
    for at in range(0, 4 * tap, 4 * LANES):
        call(args.transform, (source + at, source_row, tap, target + at, target_row, tap))


class _Patches(NamedTuple):
    """The square patches of a feature map that are to be transformed, and the result's layout."""

    side: int
    top: int
    left: int
    transform: int
    first: int
    stop: int
    """The channels from `first` to `stop` are stored in blocks of `width` (0 for one block)."""
    width: int
    pitch: int
    """The stride between tiles within a block."""
    plane: int
    """The stride between positions."""


@inlined
def _corner(tiling: Tiling, tile: int) -> tuple[int, int, int]:
    """Return the image of a tile, and the first row and column of its output."""
    line = tile // tiling.columns
    top = line % tiling.rows * tiling.step
    left = tile % tiling.columns * tiling.step
    return line // tiling.rows, top, left


@outlined
def _transform_tiles(
    x: FeatureMap,
    tiling: Tiling,
    patches: _Patches,
    start: int,
    count: int,
    patch: FloatPtr,
    target: FloatPtr,
) -> None:
    """Transform `count` tiles into `target`, as positions x blocks x tiles x channels.

    A tile that crosses the border, or has a partial vector of channels, is padded in `patch` first.
    """
    side = patches.side
    zeros = splat(np.float32(0), LANES)
    for tile in range(count):
        image, top, left = _corner(tiling, start + tile)
        top, left = top - patches.top, left - patches.left
        is_inside = 0 <= top <= x.height - side and 0 <= left <= x.width - side
        block = target + 4 * tile * patches.pitch
        within = 0
        for channel in range(patches.first, patches.stop, LANES):
            at = offset_of(x, image, top, left) + channel
            lanes = x.channels - channel
            source = x.data + 4 * at, x.row_stride, x.pixel_stride
            if not is_inside or lanes < LANES:
                source = patch, side * LANES, LANES
                for row in range(side):
                    for column in range(side):
                        value = zeros
                        pixel_at = at + row * x.row_stride + column * x.pixel_stride
                        if 0 <= top + row < x.height and 0 <= left + column < x.width:
                            value = load_masked(x.data, pixel_at, LANES, lanes)
                        store(patch, (row * side + column) * LANES, value)
            result = block + 4 * within, tiling.side * patches.plane, patches.plane
            call(patches.transform, (*source, *result))
            within += LANES
            if within == patches.width:
                block += 4 * tiling.run * patches.pitch
                within = 0


@inlined
def _transform_inputs(
    args: Args, start: int, count: int, plane: int, patch: FloatPtr, target: FloatPtr
) -> None:
    """Transform `count` input tiles into `target`, as positions x tiles x channels."""
    tiling = args.tiling
    window = args.window
    channels = args.x.channels
    patches = _Patches(
        side=tiling.side,
        top=window.pad_top,
        left=window.pad_left,
        transform=args.x_transform,
        first=0,
        stop=channels,
        width=0,
        pitch=tiling.pitch,
        plane=plane,
    )
    _transform_tiles(args.x, tiling, patches, start, count, patch, target)


@inlined
def _tap_and_next(
    weights: PackedWeights, first: int, stop: int, panel: int, tap: int
) -> tuple[FloatPtr, FloatPtr]:
    """Return the address of one tap of a panel, and that of the tap to prefetch.

    A job goes through its panels, from `first` to `stop`, for each tap in turn.
    """
    following = (
        (panel + 1) * weights.taps + tap if panel + 1 < stop else first * weights.taps + tap + 1
    )
    tap_bytes = 4 * weights.channels * weights.width
    current = panel * weights.taps + tap
    return weights.data + current * tap_bytes, weights.data + following * tap_bytes


@Kernel
def convolve(args: Args, job: int, scratch: FloatPtr) -> None:
    """Compute `y = epilogue(conv(x, weights))`. A job is one group of panels on one run of tiles.

    `scratch` holds a patch, a spare plane, and a plane of transformed inputs for each position. The
    products of each position overwrite the inputs of the one before, which are still in the cache.
    """
    tiling = args.tiling
    weights = args.weights
    group = job % args.groups
    start = job // args.groups * tiling.run
    count = min(tiling.run, args.x.images * tiling.rows * tiling.columns - start)
    first, stop = group * weights.panels // args.groups, (group + 1) * weights.panels // args.groups
    products = scratch + 4 * PATCH_FLOATS
    block = tiling.run * weights.width
    plane = max(tiling.run * tiling.pitch, (stop - first) * block) + _STAGGER
    _transform_inputs(args, start, count, plane, scratch, products + 4 * plane)

    reduction = Reduction(1, weights.channels, 1, 0)
    no_epilogue = Epilogue(0, 0, 1.0)
    for tap in range(weights.taps):
        tiles = Rows(products + 4 * (tap + 1) * plane, 1, tiling.pitch, tiling.pitch)
        for panel in range(first, stop):
            data, next_tap = _tap_and_next(weights, first, stop, panel, tap)
            operand = Panel(data, weights.width, next_tap, weights.channels * weights.width)
            target = products + 4 * (tap * plane + (panel - first) * block)
            results = Rows(target, 1, weights.width, weights.width)
            gemm(tiles, count, reduction, operand, results, weights.width, no_epilogue)

    for tile in range(count):
        corner = _corner(tiling, start + tile)
        for panel in range(first, stop):
            data = products + 4 * ((panel - first) * block + tile * weights.width)
            for i in range(0, min(weights.width, args.y.channels - panel * weights.width), LANES):
                source = data + 4 * i, tiling.side * plane, plane
                call(args.y_transform, (*source, scratch, tiling.step * LANES, LANES))
                _store_tile(args, corner, panel * weights.width + i, scratch)


@inlined
def _store_tile(args: Args, corner: tuple[int, int, int], channel: int, patch: FloatPtr) -> None:
    """Apply the epilogue to one vector of channels of an output tile, and store it in `y`."""
    y = args.y
    epilogue = args.epilogue
    step = args.tiling.step
    image, top, left = corner
    zeros = splat(np.float32(0), LANES)
    slope = splat(np.float32(epilogue.slope), LANES)
    lanes = y.channels - channel
    bias = load_masked(epilogue.bias, channel, LANES, lanes) if epilogue.bias else zeros
    for row in range(min(step, y.height - top)):
        for column in range(min(step, y.width - left)):
            at = offset_of(y, image, top + row, left + column) + channel
            value = load(patch, (row * step + column) * LANES, LANES) + bias
            if epilogue.shortcut:
                value += load_masked(epilogue.shortcut, at, LANES, lanes)
            if epilogue.slope != 1:
                value = leaky_relu(value, slope, zeros)
            store_masked(y.data, at, value, lanes)


@Kernel
def weight_gradient(args: Args, job: int, scratch: FloatPtr) -> None:
    """Compute the gradient of the transformed, packed weights. `y` holds the output's gradient.

    Each position is a GEMM of (channels x tiles) by (tiles x filters). A job is one group of panels
    on one chunk of the tiles. `scratch` holds a patch, the planes of the transformed inputs, and
    those of the transformed gradients.
    """
    tiling = args.tiling
    weights = args.weights
    chunk = job // args.groups
    group = job % args.groups
    first, stop = group * weights.panels // args.groups, (group + 1) * weights.panels // args.groups
    total = args.x.images * tiling.rows * tiling.columns
    width = weights.width
    begin, end = chunk * total // args.chunks, (chunk + 1) * total // args.chunks
    block = tiling.run * width
    x_plane = tiling.run * tiling.pitch + _STAGGER
    plane = (stop - first) * block + _STAGGER
    patches = _Patches(
        tiling.step, 0, 0, args.y_transform, first * width, stop * width, width, width, plane
    )

    data = weights.data + 4 * chunk * weights.panels * panel_size(weights)
    sums = PackedWeights(data, weights.panels, weights.taps, weights.channels, width)
    run = ceil_div(end - begin, ceil_div(end - begin, tiling.run))
    for start in range(begin, end, run):
        count = min(run, end - start)
        _transform_inputs(args, start, count, x_plane, scratch, scratch + 4 * PATCH_FLOATS)
        gradients = scratch + 4 * (PATCH_FLOATS + weights.taps * x_plane)
        reduction = Reduction(1, count, tiling.pitch, 0)
        _transform_tiles(args.y, tiling, patches, start, count, scratch, gradients)
        for tap in range(weights.taps):
            channels = Rows(scratch + 4 * (PATCH_FLOATS + tap * x_plane), 1, 1, 1)
            for panel in range(first, stop):
                panel_sums, next_tap = _tap_and_next(sums, first, stop, panel, tap)
                data = gradients + 4 * (tap * plane + (panel - first) * block)
                gradient = Panel(data, width, next_tap, weights.channels * width)
                results = Rows(panel_sums, 1, width, width)
                accumulate = Epilogue(0, panel_sums * (start > begin), 1.0)
                gemm(channels, weights.channels, reduction, gradient, results, width, accumulate)
