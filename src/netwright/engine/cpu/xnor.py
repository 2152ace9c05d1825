"""Binary layers on the XNOR kernels: packing their weights and inputs, and planning the launch."""

import ctypes
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from netwright.engine.cache import Cache
from netwright.engine.cpu.tensors import address, channels_last, dense, map_at, new_map
from netwright.kernels import feature_maps, thread_pool
from netwright.kernels import xnor as kernels
from netwright.kernels.jit import ceil_div, round_up
from netwright.kernels.threads import UNBOUND
from netwright.kernels.xnor import BASE, GAIN, LIMIT, SCALE, SLOPE, TERMS, WORD
from netwright.kernels.xnor_counts import BLOCK, MAX_TERMS, TABLES, Runs, methods, pack_weights
from netwright.spec.layers.linear import Window
from netwright.spec.layers.pooling import MaxPool
from netwright.spec.types import Array, Shape

_MIN_BAND, _MAX_BAND = 300, 450
"""The sizes of a band, in pixels. Below the minimum, threads split the filters and not the rows."""
_MIN_CHANNELS = 16
_MIN_USES = 64
_SIZES_KEPT = 16
_PLANS_KEPT = 4
"""Few plans are kept, since each can hold a table as large as one sample's output."""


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
        self._packers: Cache[Callable[..., None]] = Cache(_SIZES_KEPT)

    @classmethod
    @functools.lru_cache(64)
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

    def _packer(self, x: Tensor) -> Callable[..., None]:
        args = kernels.Packing(map_at(UNBOUND, x.shape, x.stride()), self.for_kernels(), UNBOUND)
        return kernels.pack.bound(args, x.shape[0] * x.shape[2])

    def for_kernels(self) -> kernels.Signs:
        """Return the kernels' form, with the address of the non-finite flag left unbound."""
        return kernels.Signs(self._padded_limits.ctypes.data, self.flips.ctypes.data, UNBOUND)

    def pack(self, x: Tensor) -> Tensor | None:
        """Pack NCHW floats as N x H x W x words, or return None if a value is not finite."""
        x = channels_last(x)
        non_finite = ctypes.c_float()
        batch, _, height, width = shape = x.shape
        words = torch.empty((batch, height, width, len(self.flips)), dtype=torch.uint32)
        pack = self._packers.get((shape, x.stride()), self._packer, x)
        pack(x.data_ptr(), ctypes.addressof(non_finite), words.data_ptr())
        return None if non_finite.value else words


def unpacked(words: Array, channels: int) -> Tensor:
    """Unpack N x H x W x words into an N x C x H x W tensor of +1 and -1."""
    bits = np.unpackbits(words.view(np.uint8), axis=-1, count=channels, bitorder="little")
    return torch.from_numpy(2 * bits.astype(np.float32) - 1).permute(0, 3, 1, 2)


def pooled(words: Array, layer: MaxPool) -> Array:
    """Max-pool packed signs, which is the bitwise OR over each window."""
    size = layer.shapes([(1, 1, *words.shape[1:3])])[0][2:]
    axes = zip(size, layer.kernel, layer.step, layer.pad, strict=True)
    for axis, (count, kernel, step, pad) in enumerate(axes, 1):
        lines = words.swapaxes(0, axis)
        words = np.zeros((*words.shape[:axis], count, *words.shape[axis + 1 :]), words.dtype)
        for tap in range(-pad, kernel - pad):
            first = max(-(tap // step), 0)
            taps = lines[first * step + tap :: step][: max(count - first, 0)]
            words.swapaxes(0, axis)[first : first + len(taps)] |= taps
    return words


class Filters:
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
        self._kernel = kernels.CONVOLUTIONS[method]
        slope = -1 if count else -2
        self._depth = round_up(self.channels, 8 if method == "avx2" else WORD) // 8
        self._runs_per_row = 1 if window.dilation[1] == 1 else window.kernel[1]
        pixels = kernels.pack_bits(signs).view(np.uint8)[..., : self._depth]
        runs = np.ascontiguousarray(pixels).reshape(self.filters, rows * self._runs_per_row, -1)
        blocks, excess = pack_weights(runs, method)
        self._weights = torch.from_numpy(blocks).clone().numpy()  # PyTorch aligns what it allocates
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
            weights=self._weights.ctypes.data,
            block_size=self._weights[0].nbytes,
            filters=self.filters,
            terms=self._terms.ctypes.data,
            is_scaled=any(term is not None for term in terms),
            flips=0,
            border=self._border.ctypes.data,
            tables=TABLES.ctypes.data,
        )
        # The kernel pads with -1 where 0 is wanted; these sums of each tap's weights undo that.
        has_zeros = pad_value == 0 and any(window.pad)
        self._taps = (
            (2 * signs.sum(3, np.float32) - self.channels) / (1 + count) if has_zeros else None
        )
        self._plans: Cache[_Plan] = Cache(_PLANS_KEPT)

    def pack_output(self, signs: Signs) -> None:
        """Have the kernel binarise its output by `signs`, and store it packed."""
        self._terms[LIMIT, : self.filters] = signs.limits
        self._flips = signs.flips
        self._layer = self._layer._replace(flips=signs.flips.ctypes.data)

    def __call__(self, x: Tensor, signs: Signs, shortcut: Tensor | None = None) -> Tensor | None:
        """Convolve packed signs, or floats binarised by `signs`. Non-finite floats give None."""
        floats = signs if x.dtype is torch.float32 else None
        x = channels_last(x) if floats else x
        non_finite = ctypes.c_float()
        key = x.shape, x.stride(), floats, thread_pool.num_threads()
        plan = self._plans.get(key, self._make_plan, x, floats)
        y = plan.new_output()
        shortcut = None if shortcut is None else dense(shortcut)
        plan.launch(x.data_ptr(), ctypes.addressof(non_finite), address(shortcut), y.data_ptr())
        return None if non_finite.value else y

    def _make_plan(self, x: Tensor, signs: Signs | None) -> "_Plan":
        if signs:
            source = map_at(UNBOUND, x.shape, x.stride())
            binarisation = signs.for_kernels()
        else:
            source = feature_maps.FeatureMap(
                UNBOUND, len(x), x.shape[1], x.shape[2], self.channels, *x.stride()[:3]
            )
            binarisation = kernels.Signs(0, 0, UNBOUND)
        batch, height, width = source[1:4]
        window = self._window
        depth = self._depth
        threads = thread_pool.num_threads()
        axes = zip((height, width), window.pad, window.extent, window.stride, strict=True)
        rows, columns = ((size + 2 * pad - extent) // step + 1 for size, pad, extent, step in axes)
        line = (round_up(columns, 2) - 1) * window.stride[1] + window.extent[1]
        parts = ceil_div(rows * columns, _MAX_BAND)
        if batch * parts < threads and rows * columns >= _MIN_BAND:
            parts = ceil_div(threads, batch)
        band = ceil_div(rows, parts if parts == 1 else round_up(parts, threads))
        jobs = batch * ceil_div(rows, band)
        groups = min(ceil_div(threads, jobs), len(self._weights))

        offsets = self._offsets(height, width)
        down, across = window.dilation
        copy = line, depth, window.extent[0], down, across
        bands = kernels.Bands(rows, columns, band, groups, *copy, address(offsets))
        length = window.kernel[1] // self._runs_per_row * depth
        runs = Runs(
            window.kernel[0], down * line * depth, self._runs_per_row, across * depth, length
        )
        kernel_window = feature_maps.Window(*window.kernel, *window.stride, *window.pad)
        args = kernels.Args(
            source, binarisation, kernel_window, self._layer, bands, runs, UNBOUND, UNBOUND
        )
        launch = self._kernel.bound(args, jobs * groups, kernels.scratch_size(bands, kernel_window))
        if self._layer.flips:
            size = batch, rows, columns, len(self._flips)
            new_output = functools.partial(torch.empty, size, dtype=torch.uint32)
        else:
            new_output = functools.partial(new_map, batch, self.filters, rows, columns)
        return _Plan(launch, new_output, offsets)

    def _offsets(self, height: int, width: int) -> Tensor | None:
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
        return F.pad(sums[0].flatten(1).T, (0, self._terms.shape[1] - self.filters)).contiguous()


class _Plan(NamedTuple):
    """The launch for one size of input."""

    launch: Callable[..., None]
    new_output: Callable[[], Tensor]
    offsets: Tensor | None
    """Keeps the tensor alive, since the kernel has only its address."""


def product(
    x: Tensor, weight: Tensor, window: Window, groups: int, pad_value: int
) -> Tensor | None:
    """Return the convolution of the signs of `x` and `weight`, or None if a value is not finite."""
    if x.dtype != torch.float32 or weight.sum().isnan():
        return None
    outputs = []
    for group, filters in zip(x.detach().chunk(groups, 1), weight.chunk(groups), strict=True):
        if (y := Filters(filters, window, pad_value)(group, Signs.plain(group.shape[1]))) is None:
            return None
        outputs.append(y)
    return torch.cat(outputs, 1) if groups > 1 else outputs[0]
