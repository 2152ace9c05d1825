"""Direct convolution and its weight gradient, as an implicit GEMM.

The micro-kernel reads each window from the NHWC input through strides, so no im2col matrix is
built. The work is blocked into bands of output rows, which stay in the cache.
"""

from typing import NamedTuple

from netwright.kernels.feature_maps import (
    Epilogue,
    FeatureMap,
    Window,
    advanced,
    copy_padded,
    fill_zeros,
    offset_of,
)
from netwright.kernels.gemm import Panel, Reduction, Rows, gemm
from netwright.kernels.jit import ceil_div, inlined
from netwright.kernels.packing import PackedWeights, panel_size
from netwright.kernels.simd import LANES, FloatPtr, load_masked, store
from netwright.kernels.threads import Kernel

_MAX_PREFETCH_FLOATS = 50_000


class Args(NamedTuple):
    """The arguments of both kernels."""

    x: FeatureMap
    y: FeatureMap
    window: Window
    weights: PackedWeights
    epilogue: Epilogue
    band: int
    """The number of output rows in a band."""
    groups: int
    """The number of groups of panels, which is above 1 if the threads have too few bands."""
    chunks: int = 1
    """For the gradient: the number of chunks of bands. Each sums into its own copy of `weights`."""


@inlined
def _band_input(
    args: Args, image: int, row: int, rows: int, scratch: FloatPtr
) -> tuple[FloatPtr, int]:
    """Return the address and the row stride of the input that some output rows need.

    It is read in place if it is contiguous and needs no padding, and otherwise copied to `scratch`.
    """
    x, window = args.x, args.window
    top = row * window.stride_y - window.pad_top
    height = (rows - 1) * window.stride_y + window.height
    width = (args.y.width - 1) * window.stride_x + window.width
    is_inside = top >= 0 and top + height <= x.height and 0 <= -window.pad_left <= x.width - width
    if is_inside and x.pixel_stride == x.channels:
        return x.data + 4 * offset_of(x, image, top, -window.pad_left), x.row_stride
    copy_padded(x, image, top, -window.pad_left, height, width, scratch)
    return scratch, width * x.channels


@inlined
def _prefetch_count(weights: PackedWeights, panel: int) -> int:
    """Return the size of the next panel, or 0 if there is none or it would evict this one."""
    size = panel_size(weights)
    return size if panel + 1 < weights.panels and size <= _MAX_PREFETCH_FLOATS else 0


@Kernel
def convolve(args: Args, job: int, scratch: FloatPtr) -> None:
    """Compute `y = epilogue(conv(x, weights))`. A job is one group of panels on one band.

    The GEMM is (pixels x window) by (window x filters), where a window is taps x channels.
    `scratch` holds the band's padded input.
    """
    y, window, weights, epilogue = args.y, args.window, args.weights, args.epilogue
    bands = ceil_div(y.height, args.band)
    band = job // args.groups
    group = job % args.groups
    image, row = band // bands, band % bands * args.band
    rows = min(args.band, y.height - row)
    data, row_stride = _band_input(args, image, row, rows, scratch)
    pixels = Rows(data, y.width, window.stride_x * weights.channels, window.stride_y * row_stride)
    reduction = Reduction(window.height, window.width * weights.channels, 1, row_stride)
    start, stop = group * weights.panels // args.groups, (group + 1) * weights.panels // args.groups
    for panel in range(start, stop):
        first = panel * weights.width
        at = offset_of(y, image, row, 0) + first
        results = Rows(y.data + 4 * at, y.width, y.pixel_stride, y.row_stride)
        fused = Epilogue(
            advanced(epilogue.bias, first), advanced(epilogue.shortcut, at), epilogue.slope
        )
        data = weights.data + 4 * panel * panel_size(weights)
        prefetch_count = panel_size(weights) * (panel + 1 < weights.panels)
        operand = Panel(data, weights.width, data + 4 * panel_size(weights), prefetch_count)
        gemm(pixels, rows * y.width, reduction, operand, results, y.channels - first, fused)


@Kernel
def weight_gradient(args: Args, job: int, scratch: FloatPtr) -> None:
    """Compute the gradient of the weights, in their packed layout. `y` holds the output's gradient.

    The GEMM is (window x pixels) by (pixels x filters). A job is one group of panels on one chunk
    of the bands. `scratch` holds one panel of the output's gradient, and then the band's padded
    input.
    """
    dy, window, weights = args.y, args.window, args.weights
    chunk = job // args.groups
    group = job % args.groups
    bands = ceil_div(dy.height, args.band)
    start, stop = group * weights.panels // args.groups, (group + 1) * weights.panels // args.groups
    sums = weights.data + 4 * chunk * weights.panels * panel_size(weights)
    total = dy.images * bands
    fill_zeros(sums + 4 * start * panel_size(weights), (stop - start) * panel_size(weights))
    input_scratch = scratch + 4 * args.band * dy.width * weights.width
    count = weights.taps * weights.channels
    for band in range(chunk * total // args.chunks, (chunk + 1) * total // args.chunks):
        image, row = band // bands, band % bands * args.band
        rows = min(args.band, dy.height - row)
        data, row_stride = _band_input(args, image, row, rows, input_scratch)
        taps = Rows(data, window.width * weights.channels, 1, row_stride)
        pixels = Reduction(
            rows, dy.width, window.stride_x * weights.channels, window.stride_y * row_stride
        )
        for panel in range(start, stop):
            band_start = offset_of(dy, image, row, 0)
            _pack_gradient(dy, band_start, rows, panel * weights.width, weights.width, scratch)
            panel_sums = sums + 4 * panel * panel_size(weights)
            results = Rows(panel_sums, 1, weights.width, weights.width)
            accumulate = Epilogue(0, panel_sums, 1.0)
            next_sums = panel_sums + 4 * panel_size(weights)
            gradient = Panel(scratch, weights.width, next_sums, _prefetch_count(weights, panel))
            gemm(taps, count, pixels, gradient, results, weights.width, accumulate)


@inlined
def _pack_gradient(
    dy: FeatureMap, start: int, rows: int, first: int, width: int, panel: FloatPtr
) -> None:
    """Pack `width` channels of some rows of `dy`, from channel `first` on, as pixels x `width`."""
    for row in range(rows):
        for column in range(dy.width):
            source = start + row * dy.row_stride + column * dy.pixel_stride + first
            for i in range(0, width, LANES):
                value = load_masked(dy.data, source + i, LANES, dy.channels - first - i)
                store(panel, (row * dy.width + column) * width + i, value)
