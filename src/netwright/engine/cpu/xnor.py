"""Binary layers on the XNOR kernels: packing their weights and inputs, and planning the launch."""

import math
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from netwright.kernels import feature_maps
from netwright.kernels import xnor as kernels
from netwright.kernels.feature_maps import FeatureMap
from netwright.kernels.jit.ir import ceil_div, round_up
from netwright.kernels.jit.kernel import Fixed
from netwright.kernels.jit.memory import aligned, constant
from netwright.kernels.jit.program import Recorder
from netwright.kernels.jit.vectors import Pointer
from netwright.kernels.xnor import BASE, GAIN, LIMIT, SCALE, SLOPE, TERMS, WORD
from netwright.kernels.xnor_counts import BLOCK, MAX_TERMS, TABLES, Runs, methods, pack_weights
from netwright.spec.layers.linear import Window
from netwright.spec.types import Array, Shape

_MIN_BAND, _MAX_BAND = 300, 450
"""The sizes of a band, in pixels. Below the minimum, threads split the filters and not the rows."""
_MIN_CHANNELS = 16
_MIN_USES = 64


def pays(weight: Shape, uses: float = math.inf) -> bool:
    """Return whether the XNOR kernels can run weights of this shape, and are worth it.

    Few channels leave a word mostly empty. Weights that are packed for a single pass must be used
    often enough, and `uses` is the number of output pixels in that pass.
    """
    _, channels, *kernel = weight
    terms = math.prod(weight[1:])
    return (
        len(kernel) in (0, 2)
        and channels >= _MIN_CHANNELS
        and terms <= MAX_TERMS
        and uses >= _MIN_USES
    )


class Signs:
    """A binarisation with a threshold for each channel: +1 where `(x >= limit) != flip`."""

    def __init__(self, limits: Array, flips: Array) -> None:
        """Take the thresholds as floats, and the flips as packed bits."""
        self.limits = limits
        self.flips = flips
        self._padded_limits = np.pad(limits, (0, -len(limits) % WORD), constant_values=np.inf)

    @classmethod
    def plain(cls, channels: int, zero_sign: int = 1) -> "Signs":
        """Return the ordinary sign function, which gives 0 the sign `zero_sign`."""
        least = 0 if zero_sign > 0 else np.finfo(np.float32).smallest_subnormal
        flips = kernels.pack_bits(np.zeros(channels, bool))
        return cls(np.full(channels, least, np.float32), flips)

    @classmethod
    def after(cls, function: Callable[[Tensor], Tensor], channels: int) -> "Signs | None":
        """Return the signs of a function that is monotonic per channel, or None if it gives NaN.

        Bisection on the function itself finds the thresholds, so no rounding can differ from it.
        """
        largest = np.finfo(np.float32).max.view(np.int32).item()

        def number(ranks: Array) -> Array:  # float32 values are ordered as their bits are
            floats: Array = np.abs(ranks).astype(np.int32).view(np.float32)
            return np.where(ranks < 0, -floats, floats)

        def results(ranks: Array) -> Array:
            return np.asarray(function(torch.from_numpy(number(ranks))[None])[0])

        low, high = np.full(channels, -largest), np.full(channels, largest + 1)
        if np.isnan([results(low), results(high - 1)]).any():
            return None
        flips = results(low) >= 0
        while (high - low > 1).any():
            middle = (low + high) // 2
            turned = (results(middle) >= 0) != flips
            low, high = np.where(turned, low, middle), np.where(turned, middle, high)
        return cls(number(high), kernels.pack_bits(flips))

    def for_kernels(self, non_finite: Pointer) -> kernels.Signs:
        """Return the kernels' form, given the flag that they set at a value that is not finite."""
        tail = Fixed(len(self.limits) % WORD)
        return kernels.Signs(constant(self._padded_limits), constant(self.flips), tail, non_finite)


def unpacked(words: Array, channels: int) -> Tensor:
    """Unpack N x H x W x words into an N x C x H x W tensor of +1 and -1."""
    bits = np.unpackbits(words.view(np.uint8), axis=-1, count=channels, bitorder="little")
    return torch.from_numpy(2 * bits.astype(np.float32) - 1).permute(0, 3, 1, 2)


class BinaryFilters:
    """One group's binary weights, packed for the kernels.

    The output is `(product * scale + bias) * gain`, where `terms` holds the scale, the bias and the
    gain of each filter. With `count`, the product is the number of matching signs.
    """

    def __init__(
        self,
        weight: Tensor,
        window: Window,
        pad_value: int,
        *,
        count: bool = False,
        terms: tuple[Tensor | None, Tensor | None, Tensor | None] = (None, None, None),
    ) -> None:
        signs = (weight.detach() >= 0).permute(0, 2, 3, 1).numpy()
        method = methods()[0]
        self.filters, rows, _, self.channels = signs.shape
        self._window = window
        slope = -1 if count else -2
        self._depth = round_up(self.channels, 8 if method == "avx2" else WORD) // 8
        self._runs_per_row = 1 if window.dilation[1] == 1 else window.kernel[1]
        pixels = kernels.pack_bits(signs).view(np.uint8)[..., : self._depth]
        runs = np.ascontiguousarray(pixels).reshape(self.filters, rows * self._runs_per_row, -1)
        blocks, excess = pack_weights(runs, method)
        self._weights = aligned(blocks.nbytes // 4).view(blocks.dtype).reshape(blocks.shape)
        self._weights[:] = blocks
        self._border = kernels.pack_bits(np.full(self.channels, pad_value > 0))

        self._terms = np.zeros((len(TERMS), round_up(self.filters, BLOCK)), np.float32)
        self._terms[LIMIT] = math.inf
        table = self._terms[:, : self.filters]
        table[BASE] = signs[0].size - slope * excess
        table[SLOPE] = slope
        table[SCALE] = 1
        table[GAIN] = 1
        for row, term in enumerate(terms, SCALE):
            table[row] = table[row] if term is None else term.detach().numpy()
        self._layer = kernels.Layer(
            method=method,
            weights=constant(self._weights),
            block_size=self._weights[0].nbytes,
            filters=self.filters,
            tail=Fixed(self.filters % WORD),
            terms=constant(self._terms),
            is_scaled=any(term is not None for term in terms),
            flips=None,
            border=constant(self._border),
            tables=constant(TABLES),
        )
        # The kernel pads with -1 where 0 is wanted; these sums of each tap's weights undo that.
        has_zeros = pad_value == 0 and any(window.pad)
        self._taps = (
            (2 * signs.sum(3, np.float32) - self.channels) / (1 + count) if has_zeros else None
        )

    def pack_output(self, signs: Signs) -> None:
        """Have the kernel binarise its output by `signs`, and store it packed."""
        self._terms[LIMIT, : self.filters] = signs.limits
        self._layer = self._layer._replace(flips=constant(signs.flips))

    def convolve(
        self,
        recorder: Recorder,
        x: FeatureMap,
        signs: kernels.Signs | None,
        y: FeatureMap,
        shortcut: FeatureMap | None = None,
    ) -> None:
        """Record the convolution of floats that `signs` binarises, or else of packed signs."""
        window, depth, threads = self._window, self._depth, recorder.threads
        batch, rows, columns = y.grid
        line = (round_up(columns, 2) - 1) * window.stride[1] + window.extent[1]
        parts = ceil_div(rows * columns, _MAX_BAND)
        if batch * parts < threads and rows * columns >= _MIN_BAND:
            parts = ceil_div(threads, batch)
        band = ceil_div(rows, parts if parts == 1 else round_up(parts, threads))
        jobs = batch * ceil_div(rows, band)
        groups = min(ceil_div(threads, jobs), len(self._weights))

        down, across = window.dilation
        copy = line, depth, window.extent[0], down, across
        bands = kernels.Bands(rows, columns, band, groups, *copy, self._offsets(x.height, x.width))
        per_row = Fixed(1) if self._runs_per_row == 1 else self._runs_per_row
        length = window.kernel[1] // self._runs_per_row * depth
        runs = Runs(window.kernel[0], down * line * depth, per_row, across * depth, length)
        sliding = feature_maps.Window(*window.kernel, *window.stride, *window.pad)
        launch = recorder.launch(
            kernels.convolve, jobs * groups, kernels.scratch_size(bands, sliding)
        )
        launch(x, signs, sliding, self._layer, bands, runs, shortcut, y)

    def _offsets(self, height: int, width: int) -> Pointer | None:
        """Return the corrections for zero padding, as output pixels x filters, if any are
        needed."""
        if self._taps is None:
            return None
        above, beside = self._window.pad
        window = self._window
        border = F.pad(torch.zeros(1, 1, height, width), (beside, beside, above, above), value=1)
        sums = F.conv2d(
            border, torch.from_numpy(self._taps[:, None]), None, window.stride, 0, window.dilation
        )
        table = F.pad(sums[0].flatten(1).T, (0, self._terms.shape[1] - self.filters))
        return constant(table.contiguous().numpy())


def product(
    x: Tensor, weight: Tensor, window: Window, groups: int, pad_value: int
) -> Tensor | None:
    """Return the convolution of the signs of `x` and `weight`, or None if a value is not finite."""
    if x.dtype != torch.float32 or weight.sum().isnan():
        return None
    pixels = x.detach().permute(0, 2, 3, 1).contiguous().numpy()
    axes = zip(x.shape[2:], window.pad, window.extent, window.stride, strict=True)
    size = ((length + 2 * pad - extent) // step + 1 for length, pad, extent, step in axes)
    y = np.empty((len(x), *size, len(weight)), np.float32)
    non_finite = np.zeros(1, np.float32)
    source, target = (FeatureMap.dense(constant(a), a.shape[:3], a.shape[3]) for a in (pixels, y))
    channels = x.shape[1] // groups
    signs = Signs.plain(channels).for_kernels(constant(non_finite))
    recorder = Recorder()
    for group, filters in enumerate(weight.chunk(groups)):
        inputs = source.channel_slice(group * channels, channels)
        outputs = target.channel_slice(group * len(filters), len(filters))
        BinaryFilters(filters, window, pad_value).convolve(recorder, inputs, signs, outputs)
    recorder.finish().run()
    return None if non_finite[0] else torch.from_numpy(y).permute(0, 3, 1, 2)
