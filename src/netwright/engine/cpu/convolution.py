"""Convolution on the CPU kernels, with a bias and a leaky ReLU as its epilogue."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from netwright.engine.cache import Cache
from netwright.engine.cpu.activation import epilogue_backward
from netwright.engine.cpu.methods import Method, Problem, choose, floats_in, method_for
from netwright.engine.cpu.tensors import (
    address,
    as_filters,
    as_map,
    channels_last,
    dense,
    is_even,
    new_map,
)
from netwright.kernels.feature_maps import Epilogue, FeatureMap, Window
from netwright.kernels.packing import Filters, PackedWeights
from netwright.spec.layers.linear import Conv
from netwright.spec.types import Shape

MIN_MULTIPLY_ADDS = 2_000_000
"""Less work than this does not make up for packing the weights."""
MIN_FILTERS = 12
"""With fewer filters in a group, a vector would be mostly empty."""
_LAYOUTS_KEPT = 3
"""Inputs of different sizes take different methods, each with its own packed weights."""


class Geometry(NamedTuple):
    """What the kernels need to know about a convolution layer, apart from its tensors."""

    window: Window
    groups: int
    filters: int

    @classmethod
    def of(cls, layer: Conv, shape: Shape) -> "Geometry | None":
        """Return the geometry for an input shape, or None if PyTorch's convolution is better."""
        kernel, stride, pad, dilation = layer.geometry(shape)
        groups = layer.groups_of(shape[1])
        is_large = layer.multiply_adds([shape]) >= MIN_MULTIPLY_ADDS
        if dilation != (1, 1) or layer.filters // groups < MIN_FILTERS or not is_large:
            return None
        return cls(Window(*kernel, *stride, *pad), groups, layer.filters)

    def output_shape(self, shape: Shape) -> tuple[int, int, int, int]:
        batch, _, height, width = shape
        window = self.window
        rows = (height + 2 * window.pad_top - window.height) // window.stride_y
        columns = (width + 2 * window.pad_left - window.width) // window.stride_x
        return batch, self.filters, rows + 1, columns + 1

    def method(self, shape: Shape, *, packed: bool) -> Method:
        """Return the method for an input shape. `packed` is as in `methods.choose`."""
        batch, filters, height, width = self.output_shape(shape)
        sizes = batch, height, width, shape[1] // self.groups, filters // self.groups
        return choose(Problem(*sizes, self.window), 1, packed=packed)

    def maps(self, x: Tensor, y: Tensor) -> Iterator[tuple[FeatureMap, FeatureMap]]:
        """Return each group's input and output. For a 1x1 kernel, a batch is one long column."""
        maps = as_map(x), as_map(y)
        if self.window == (1, 1, 1, 1, 0, 0) and all(map(is_even, maps)):
            maps = _as_column(maps[0]), _as_column(maps[1])
        if self.groups == 1:
            return iter([maps])
        return zip(*(_channel_groups(each, self.groups) for each in maps), strict=True)


def _as_column(x: FeatureMap) -> FeatureMap:
    return FeatureMap(x.data, 1, math.prod(x[1:4]), 1, x.channels, 0, x.pixel_stride, x.channels)


def _channel_groups(x: FeatureMap, groups: int) -> list[FeatureMap]:
    channels = x.channels // groups
    return [x._replace(data=x.data + 4 * channels * i, channels=channels) for i in range(groups)]


def _filter_groups(weight: Tensor, groups: int) -> list[Filters]:
    return [as_filters(weight)] if groups == 1 else list(map(as_filters, weight.chunk(groups)))


def _epilogue(bias: Tensor | None, shortcut: Tensor | None, slope: float, first: int) -> Epilogue:
    """Return the epilogue of the group whose channels start at `first`."""
    bias_at, shortcut_at = (0 if x is None else address(x) + 4 * first for x in (bias, shortcut))
    return Epilogue(bias_at, shortcut_at, slope)


def convolve(
    geometry: Geometry, x: Tensor, weight: Tensor, bias: Tensor | None, slope: float = 1.0
) -> Tensor:
    """Return `leaky_relu(conv(x, weight) + bias, slope)`, with autograd."""
    y: Tensor = _Convolution.apply(x, weight, bias, geometry, slope)  # type: ignore[no-untyped-call]
    return y


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, slope: float
    ) -> Tensor:
        x = channels_last(x)
        y = new_map(*geometry.output_shape(x.shape))
        groups = zip(geometry.maps(x, y), _filter_groups(weight, geometry.groups), strict=True)
        for group, ((source, target), filters) in enumerate(groups):
            method = method_for(source, target, geometry.window)
            epilogue = _epilogue(bias, None, slope, group * target.channels)
            method.convolve(source, target, method.pack(filters), epilogue)
        ctx.save_for_backward(x, weight, None if slope == 1 else y)
        ctx.geometry = geometry
        ctx.slope = slope
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, y = ctx.saved_tensors
        geometry = ctx.geometry
        needs_grad = ctx.needs_input_grad
        dy, d_bias = epilogue_backward(dy, y, ctx.slope, has_bias=needs_grad[2])
        dx = None
        d_weight = torch.empty_like(weight) if needs_grad[1] else None
        if d_weight is not None:
            gradients = _filter_groups(d_weight, geometry.groups)
            for (source, dy_map), gradient in zip(geometry.maps(x, dy), gradients, strict=True):
                method = method_for(source, dy_map, geometry.window)
                method.weight_gradient(source, dy_map, gradient)
        if needs_grad[0]:
            dx = new_map(*x.shape)
            window = geometry.window
            if window.stride_y > window.height or window.stride_x > window.width:
                dx.zero_()
            groups = zip(
                geometry.maps(dx, dy), _filter_groups(weight, geometry.groups), strict=True
            )
            for (target, dy_map), filters in groups:
                _input_gradient(dy_map, filters, window, target)
        return dx, d_weight, d_bias, None, None


def _input_gradient(dy: FeatureMap, filters: Filters, window: Window, dx: FeatureMap) -> None:
    """Write `dx`, which is `dy` convolved with the flipped and transposed filters.

    With a stride, each phase of the rows and columns is a stride-1 convolution with its own taps.
    """
    rows = _phases(window.height, window.stride_y, window.pad_top, dx.height)
    columns = _phases(window.width, window.stride_x, window.pad_left, dx.width)
    for row, column in itertools.product(rows, columns):
        start = dx.data + 4 * (row.first * dx.row_stride + column.first * dx.pixel_stride)
        strides = (
            dx.image_stride,
            dx.row_stride * window.stride_y,
            dx.pixel_stride * window.stride_x,
        )
        target = FeatureMap(start, dx.images, row.length, column.length, dx.channels, *strides)
        last = row.last_tap * filters.row_stride + column.last_tap * filters.column_stride
        flipped = Filters(
            data=filters.data + 4 * last,
            out_channels=filters.channels,
            height=row.taps,
            width=column.taps,
            channels=filters.out_channels,
            filter_stride=filters.channel_stride,
            row_stride=-filters.row_stride * window.stride_y,
            column_stride=-filters.column_stride * window.stride_x,
            channel_stride=filters.filter_stride,
        )
        method = method_for(dy, target, Window(row.taps, column.taps, 1, 1, row.pad, column.pad))
        method.convolve(dy, target, method.pack(flipped), Epilogue())


class _Phase(NamedTuple):
    """Every stride-th position along an axis of the input, and the taps that reach those."""

    first: int
    length: int
    last_tap: int
    taps: int
    pad: int


def _phases(kernel: int, stride: int, pad: int, length: int) -> Iterator[_Phase]:
    for first in range(min(stride, length)):
        if taps := range((first + pad) % stride, kernel, stride):
            count = len(range(first, length, stride))
            yield _Phase(first, count, taps[-1], len(taps), (taps[-1] - first - pad) // stride)


class FrozenConv:
    """A convolution for inference, which packs its weights once and can fuse a shortcut."""

    def __init__(
        self, geometry: Geometry, weight: Tensor, bias: Tensor | None, slope: float
    ) -> None:
        self._geometry = geometry
        self._weight = weight
        self._bias = bias
        self._slope = slope
        self._packed: Cache[tuple[PackedWeights, Tensor]] = Cache(_LAYOUTS_KEPT * geometry.groups)

    def __call__(self, x: Tensor, shortcut: Tensor | None = None) -> Tensor:
        geometry = self._geometry
        x = channels_last(x)
        y = new_map(*geometry.output_shape(x.shape))
        shortcut = None if shortcut is None else dense(shortcut)
        for group, (source, target) in enumerate(geometry.maps(x, y)):
            method = method_for(source, target, geometry.window, packed=True)
            epilogue = _epilogue(self._bias, shortcut, self._slope, group * target.channels)
            weights, _storage = self._packed.get((group, method.layout), self._pack, method, group)
            method.convolve(source, target, weights, epilogue)
        return y

    def _pack(self, method: Method, group: int) -> tuple[PackedWeights, Tensor]:
        """Return a group's packed weights, and the tensor that holds them."""
        storage = torch.empty(floats_in(method.layout), dtype=torch.float32)
        filters = _filter_groups(self._weight, self._geometry.groups)[group]
        return method.pack(filters, address(storage)), storage
