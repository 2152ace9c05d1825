"""A binary layer on the XNOR kernels: its weights arranged for them, and its inputs packed."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from netwright.kernels import xnor as kernels
from netwright.kernels.xnor_counts import BLOCK, MOST_TERMS, Method, arranged, cell_type, methods
from netwright.spec.layers.linear import Window
from netwright.spec.layers.pooling import MaxPool
from netwright.spec.types import Array, Shape

_NO_FLOATS, _NO_WORDS = np.empty((0, 0), np.float32), np.empty((0, 0), np.uint32)
_LEAST_CHANNELS = 16
_LEAST_USES = 64


def pays(weight: Shape, uses: float = math.inf) -> bool:
    """Few channels leave a word mostly empty, and weights arranged for one pass need uses."""
    (_, channels, *kernel), terms = weight, math.prod(weight[1:])
    return (
        len(kernel) in (0, 2)
        and channels >= _LEAST_CHANNELS
        and terms <= MOST_TERMS
        and uses >= _LEAST_USES
    )


@dataclass(frozen=True)
class Signs:
    """For each channel, the inputs that count as +1: `(x >= limit) != flip`."""

    limits: Array
    flips: Array
    """Packed."""

    @classmethod
    @functools.cache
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

    def pack(self, x: Tensor) -> Array | None:
        """N x C x H x W as N x H x W x words, or None if a value is not finite."""
        pixels = np.ascontiguousarray(x.numpy(force=True).transpose(0, 2, 3, 1))
        words = np.empty((*pixels.shape[:3], len(self.flips)), np.uint32)
        rows, packed = pixels.reshape(-1, pixels.shape[3]), words.reshape(-1, words.shape[3])
        return words if kernels.pack(rows, self.limits, self.flips, packed) else None


def unpacked(words: Array, channels: int) -> Tensor:
    bits = np.unpackbits(words.view(np.uint8), axis=-1, count=channels, bitorder="little")
    return torch.from_numpy(2 * bits.astype(np.float32) - 1).permute(0, 3, 1, 2)


def pooled(words: Array, layer: MaxPool) -> Array:
    """The largest sign of each window."""
    batch, height, width, depth = words.shape
    *_, rows, columns = layer.shapes([(batch, depth, height, width)])[0]
    (top, left), (down, across), (tall, wide) = layer.pad, layer.step, layer.kernel
    size = max(rows * down + tall, top + height), max(columns * across + wide, left + width)
    padded = np.zeros((batch, *size, depth), words.dtype)
    padded[:, top : top + height, left : left + width] = words
    result = np.zeros((batch, rows, columns, depth), words.dtype)
    for y, x in np.ndindex(tall, wide):
        result |= padded[:, y : y + rows * down : down, x : x + columns * across : across]
    return result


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
        method: Method | None = None,
    ) -> None:
        signs, method = (
            (weight.detach() >= 0).permute(0, 2, 3, 1).numpy(),
            method or methods()[0],
        )
        self.filters, *_, self.channels = signs.shape
        self._weights, excess = arranged(kernels.packed(signs).reshape(self.filters, -1), method)
        self._window, self._cell, slope = window, cell_type(method), -1 if count else -2
        self._border = kernels.packed(np.full(self.channels, pad_value > 0))
        rows = [0, signs[0].size - slope * excess, slope]
        if any(term is not None for term in terms):
            rows += [
                x if term is None else term.detach().numpy()
                for term, x in zip(terms, (1, 0, 1), strict=True)
            ]
        self._terms = np.zeros((len(rows), len(self._weights) * BLOCK), np.float32)
        self._terms[:, : self.filters] = [np.broadcast_to(row, self.filters) for row in rows]
        self._terms[0, self.filters :] = math.inf
        # The kernel pads with -1 where 0 is wanted; these sums of each tap's weights undo that.
        has_zeros = pad_value == 0 and any(window.pad)
        self._taps = (
            (2 * signs.sum(3, np.float32) - self.channels) / (1 + count) if has_zeros else None
        )
        self._flips: Array | None = None
        self._places: dict[tuple[int, ...], tuple[Array, Array, Array, tuple[int, ...]]] = {}

    def give_signs(self, signs: Signs) -> None:
        """Have the result packed."""
        self._terms[0, : self.filters], self._flips = signs.limits, signs.flips

    def __call__(self, words: Array, shortcut: Tensor | None = None) -> Tensor:
        (batch, height, width, depth), (above, beside) = words.shape, self._window.pad
        if words.shape not in self._places:
            self._places = {words.shape: self._geometry(*words.shape)}
        corners, taps, offsets, size = self._places[words.shape]
        cells = np.empty((batch, height + 2 * above, width + 2 * beside, depth), self._cell)
        room, added, y, bits = self._terms.shape[1], _NO_FLOATS, _NO_FLOATS, _NO_WORDS
        if shortcut is not None:
            pixels = shortcut.numpy().transpose(0, 2, 3, 1).reshape(-1, self.filters)
            spare = room - self.filters
            added = np.ascontiguousarray(np.pad(pixels, [(0, 0), (0, spare)]) if spare else pixels)
        if self._flips is None:
            y = np.empty((len(corners), room), np.float32)
        else:
            bits = np.empty((len(corners), len(self._flips)), np.uint32)
        flips = self._border if self._flips is None else self._flips
        kernels.convolve(
            words,
            self._border,
            cells,
            corners,
            taps,
            self._weights,
            self._terms,
            offsets,
            added,
            y,
            flips,
            bits,
        )
        if self._flips is not None:
            return torch.from_numpy(bits.reshape(batch, *size, -1))
        return torch.from_numpy(
            y.reshape(batch, *size, room)[..., : self.filters].transpose(0, 3, 1, 2)
        )

    def _geometry(
        self, batch: int, height: int, width: int, depth: int
    ) -> tuple[Array, Array, Array, tuple[int, ...]]:
        window = self._window
        rows, columns = (
            side + 2 * pad for side, pad in zip((height, width), window.pad, strict=True)
        )
        cells = np.arange(batch * rows * columns).reshape(batch, rows, columns) * depth
        (tall, wide), (down, across) = window.extent, window.stride
        corners = cells[:, : rows - tall + 1 : down, : columns - wide + 1 : across]
        taps = cells[0, : tall : window.dilation[0], : wide : window.dilation[1], None] + np.arange(
            depth
        )
        offsets = _NO_FLOATS
        if self._taps is not None:
            above, beside = window.pad
            border = F.pad(
                torch.zeros(1, 1, height, width), (beside, beside, above, above), value=1
            )
            sums = F.conv2d(
                border,
                torch.from_numpy(self._taps[:, None]),
                None,
                window.stride,
                0,
                window.dilation,
            )
            offsets = np.zeros((corners[0].size, self._terms.shape[1]), np.float32)
            offsets[:, : self.filters] = sums[0].flatten(1).T.numpy()
        return corners.ravel(), taps.ravel(), offsets, corners.shape[1:]


def product(
    x: Tensor,
    weight: Tensor,
    window: Window,
    groups: int,
    pad_value: int,
    method: Method | None = None,
) -> Tensor | None:
    """The convolution of the signs of both, or None if a value is not finite."""
    if x.dtype != torch.float32:
        return None
    parts = []
    for own, filters in zip(x.chunk(groups, 1), weight.chunk(groups), strict=True):
        if (words := Signs.plain(own.shape[1]).pack(own)) is None or filters.sum().isnan():
            return None
        parts.append(Filters(filters, window, pad_value, method=method)(words))
    return torch.cat(parts, 1) if groups > 1 else parts[0]
