"""A binary layer on the XNOR kernels: its weights arranged for them, and its inputs packed."""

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
from netwright.kernels import maps, pool
from netwright.kernels import xnor as kernels
from netwright.kernels.jit import parts_of, round_up
from netwright.kernels.threads import LATER
from netwright.kernels.xnor import BASE, GAIN, LIMIT, SCALE, SLOPE, TERMS, WORD
from netwright.kernels.xnor_counts import BLOCK, MOST_TERMS, TABLES, Runs, arranged, methods
from netwright.spec.layers.linear import Window
from netwright.spec.layers.pooling import MaxPool
from netwright.spec.types import Array, Shape

_LEAST_BAND, _LARGEST_BAND = 300, 450
"""In pixels. Below the first, threads share the filters and not the rows."""
_LEAST_CHANNELS = 16
_LEAST_USES = 64
_SIZES_KEPT = 16
_PLANS_KEPT = 4
"""A plan can have a table as large as one sample's result."""


def pays(weight: Shape, uses: float = math.inf) -> bool:
    """Few channels leave a word mostly empty, and weights arranged for one pass need uses."""
    (_, channels, *kernel), terms = weight, math.prod(weight[1:])
    return (
        len(kernel) in (0, 2)
        and channels >= _LEAST_CHANNELS
        and terms <= MOST_TERMS
        and uses >= _LEAST_USES
    )


class Signs:
    """For each channel, the inputs that count as +1: `(x >= limit) != flip`."""

    def __init__(self, limits: Array, flips: Array) -> None:
        """`flips` are packed."""
        self.limits, self.flips = limits, flips
        self._padded_limits = np.pad(limits, (0, -len(limits) % WORD), constant_values=np.inf)
        self._packers: Cache[Callable[..., None]] = Cache(_SIZES_KEPT)

    @classmethod
    @functools.lru_cache(64)
    def plain(cls, channels: int, zero_sign: int = 1) -> "Signs":
        least = 0 if zero_sign > 0 else np.finfo(np.float32).smallest_subnormal
        return cls(np.full(channels, least, np.float32), kernels.packed(np.zeros(channels, bool)))

    @classmethod
    def after(cls, function: Callable[[Tensor], Tensor], channels: int) -> "Signs | None":
        """The signs of a function that is monotonic in each channel, or None if it gives a NaN.

        It is found by bisection on the function itself, so that no rounding can differ from it.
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
        return cls(number(high), kernels.packed(flips))

    def _packer(self, x: Tensor) -> Callable[..., None]:
        task = kernels.Packing(map_at(LATER, x.shape, x.stride()), self.for_kernels(), LATER)
        return kernels.pack.bound(task, x.shape[0] * x.shape[2])

    def for_kernels(self) -> kernels.Signs:
        return kernels.Signs(self._padded_limits.ctypes.data, self.flips.ctypes.data, LATER)

    def pack(self, x: Tensor) -> Tensor | None:
        """N x C x H x W as N x H x W x words, or None if a value is not finite."""
        x, spoilt = channels_last(x), ctypes.c_float()
        batch, _, height, width = shape = x.shape
        words = torch.empty((batch, height, width, len(self.flips)), dtype=torch.uint32)
        pack = self._packers.get((shape, x.stride()), self._packer, x)
        pack(x.data_ptr(), ctypes.addressof(spoilt), words.data_ptr())
        return None if spoilt.value else words


def unpacked(words: Array, channels: int) -> Tensor:
    bits = np.unpackbits(words.view(np.uint8), axis=-1, count=channels, bitorder="little")
    return torch.from_numpy(2 * bits.astype(np.float32) - 1).permute(0, 3, 1, 2)


def pooled(words: Array, layer: MaxPool) -> Array:
    """The largest sign of each window."""
    size = layer.shapes([(1, 1, *words.shape[1:3])])[0][2:]
    for axis, (count, kernel, step, pad) in enumerate(
        zip(size, layer.kernel, layer.step, layer.pad, strict=True), 1
    ):
        lines = words.swapaxes(0, axis)
        words = np.zeros((*words.shape[:axis], count, *words.shape[axis + 1 :]), words.dtype)
        for tap in range(-pad, kernel - pad):
            first = max(-(tap // step), 0)
            own = lines[first * step + tap :: step][: max(count - first, 0)]
            words.swapaxes(0, axis)[first : first + len(own)] |= own
    return words


class Filters:
    """One group's weights. The result is `(product * scale + bias) * gain`, each per filter."""

    def __init__(
        self,
        weight: Tensor,
        window: Window,
        pad_value: int,
        *,
        count: bool = False,
        terms: tuple[Tensor | None, Tensor | None, Tensor | None] = (None, None, None),
    ) -> None:
        signs, method = (weight.detach() >= 0).permute(0, 2, 3, 1).numpy(), methods()[0]
        (self.filters, rows, _, self.channels), self._window = signs.shape, window
        self._kernel, slope = kernels.CONVOLUTIONS[method], -1 if count else -2
        self._depth = round_up(self.channels, 8 if method == "avx2" else WORD) // 8
        self._runs_per_row = 1 if window.dilation[1] == 1 else window.kernel[1]
        pixels = kernels.packed(signs).view(np.uint8)[..., : self._depth]
        runs = np.ascontiguousarray(pixels).reshape(self.filters, rows * self._runs_per_row, -1)
        blocks, excess = arranged(runs, method)
        self._weights = torch.from_numpy(blocks).clone().numpy()  # PyTorch aligns what it allocates
        self._border = kernels.packed(np.full(self.channels, pad_value > 0))

        self._terms = np.zeros((len(TERMS), round_up(self.filters, BLOCK)), np.float32)
        self._terms[LIMIT], own = math.inf, self._terms[:, : self.filters]
        own[BASE], own[SLOPE], own[SCALE], own[GAIN] = signs[0].size - slope * excess, slope, 1, 1
        for row, term in enumerate(terms, SCALE):
            own[row] = own[row] if term is None else term.detach().numpy()
        self._layer = kernels.Layer(
            *(self._weights.ctypes.data, self._weights[0].nbytes, self.filters),
            *(self._terms.ctypes.data, any(term is not None for term in terms), 0),
            *(self._border.ctypes.data, TABLES.ctypes.data),
        )
        # The kernel pads with -1 where 0 is wanted; these sums of each tap's weights undo that.
        has_zeros = pad_value == 0 and any(window.pad)
        self._taps = (
            (2 * signs.sum(3, np.float32) - self.channels) / (1 + count) if has_zeros else None
        )
        self._plans: Cache[_Plan] = Cache(_PLANS_KEPT)

    def give_signs(self, signs: Signs) -> None:
        """Have the result packed."""
        self._terms[LIMIT, : self.filters], self._flips = signs.limits, signs.flips
        self._layer = self._layer._replace(flips=signs.flips.ctypes.data)

    def __call__(self, x: Tensor, signs: Signs, shortcut: Tensor | None = None) -> Tensor | None:
        """`x` is packed, or floats that count by `signs`. None if one of those is not finite."""
        floats = signs if x.dtype is torch.float32 else None
        x, spoilt = channels_last(x) if floats else x, ctypes.c_float()
        key = x.shape, x.stride(), floats, pool.size()
        plan = self._plans.get(key, self._planned, x, floats)
        y, shortcut = plan.new_result(), None if shortcut is None else dense(shortcut)
        plan.launch(x.data_ptr(), ctypes.addressof(spoilt), address(shortcut), y.data_ptr())
        return None if spoilt.value else y

    def _planned(self, x: Tensor, signs: Signs | None) -> "_Plan":
        if signs:
            source, how = map_at(LATER, x.shape, x.stride()), signs.for_kernels()
        else:
            source = maps.Map(LATER, len(x), x.shape[1], x.shape[2], self.channels, *x.stride()[:3])
            how = kernels.Signs(0, 0, LATER)
        batch, height, width = source[1:4]
        window, depth, threads = self._window, self._depth, pool.size()
        axes = zip((height, width), window.pad, window.extent, window.stride, strict=True)
        rows, columns = ((size + 2 * pad - extent) // step + 1 for size, pad, extent, step in axes)
        line = (round_up(columns, 2) - 1) * window.stride[1] + window.extent[1]
        parts = parts_of(rows * columns, _LARGEST_BAND)
        if batch * parts < threads and rows * columns >= _LEAST_BAND:
            parts = parts_of(threads, batch)
        band = parts_of(rows, parts if parts == 1 else round_up(parts, threads))
        jobs = batch * parts_of(rows, band)
        groups = min(parts_of(threads, jobs), len(self._weights))

        offsets, (down, across) = self._offsets(height, width), window.dilation
        copy = line, depth, window.extent[0], down, across
        bands = kernels.Bands(rows, columns, band, groups, *copy, address(offsets))
        length = window.kernel[1] // self._runs_per_row * depth
        runs = Runs(
            window.kernel[0], down * line * depth, self._runs_per_row, across * depth, length
        )
        own = maps.Window(*window.kernel, *window.stride, *window.pad)
        task = kernels.Xnor(source, how, own, self._layer, bands, runs, LATER, LATER)
        launch = self._kernel.bound(task, jobs * groups, kernels.room_size(bands, own))
        if self._layer.flips:
            size = batch, rows, columns, len(self._flips)
            new_result = functools.partial(torch.empty, size, dtype=torch.uint32)
        else:
            new_result = functools.partial(new_map, batch, self.filters, rows, columns)
        return _Plan(launch, new_result, offsets)

    def _offsets(self, height: int, width: int) -> Tensor | None:
        if self._taps is None:
            return None
        (above, beside), window = self._window.pad, self._window
        border = F.pad(torch.zeros(1, 1, height, width), (beside, beside, above, above), value=1)
        sums = F.conv2d(
            border, torch.from_numpy(self._taps[:, None]), None, window.stride, 0, window.dilation
        )
        return F.pad(sums[0].flatten(1).T, (0, self._terms.shape[1] - self.filters)).contiguous()


class _Plan(NamedTuple):
    """What follows from the size of the input."""

    launch: Callable[..., None]
    new_result: Callable[[], Tensor]
    offsets: Tensor | None
    """Kept for the kernel, which has only their address."""


def product(
    x: Tensor, weight: Tensor, window: Window, groups: int, pad_value: int
) -> Tensor | None:
    """The convolution of the signs of both, or None if a value is not finite."""
    if x.dtype != torch.float32 or weight.sum().isnan():
        return None
    parts = []
    for own, filters in zip(x.detach().chunk(groups, 1), weight.chunk(groups), strict=True):
        if (y := Filters(filters, window, pad_value)(own, Signs.plain(own.shape[1]))) is None:
            return None
        parts.append(y)
    return torch.cat(parts, 1) if groups > 1 else parts[0]
