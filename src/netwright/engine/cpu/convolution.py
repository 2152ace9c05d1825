"""Convolution on our own kernels, with a bias and a leaky ReLU."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from netwright.engine.cache import Cache
from netwright.engine.cpu.activation import back_through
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
from netwright.kernels.filters import Filters, Panels
from netwright.kernels.maps import Finish, Map, Window
from netwright.spec.layers.linear import Conv
from netwright.spec.types import Shape

LEAST_MULTIPLY_ADDS = 2_000_000
"""Less work does not make up for arranging the weights."""
LEAST_FILTERS = 12
"""Of a group. Fewer leave a vector mostly empty."""
_LAYOUTS_KEPT = 3
"""Inputs of different sizes take different methods, each with its own copy of the weights."""


class Geometry(NamedTuple):
    window: Window
    groups: int
    filters: int

    @classmethod
    def of(cls, layer: Conv, shape: Shape) -> "Geometry | None":
        """None where the library's convolution is the better one."""
        (kernel, stride, pad, dilation), groups = layer.geometry(shape), layer.groups_of(shape[1])
        is_large = layer.multiply_adds([shape]) >= LEAST_MULTIPLY_ADDS
        if dilation != (1, 1) or layer.filters // groups < LEAST_FILTERS or not is_large:
            return None
        return cls(Window(*kernel, *stride, *pad), groups, layer.filters)

    def result(self, shape: Shape) -> tuple[int, int, int, int]:
        (batch, _, height, width), (tall, wide, down, across, top, left) = shape, self.window
        rows, columns = (height + 2 * top - tall) // down, (width + 2 * left - wide) // across
        return batch, self.filters, rows + 1, columns + 1

    def method(self, shape: Shape, *, packed: bool) -> Method:
        batch, filters, height, width = self.result(shape)
        sizes = batch, height, width, shape[1] // self.groups, filters // self.groups
        return choose(Problem(*sizes, self.window), 1, packed=packed)

    def maps(self, x: Tensor, y: Tensor) -> Iterator[tuple[Map, Map]]:
        """Those of each group. To a 1x1 kernel, a batch is one long column of pixels."""
        maps = as_map(x), as_map(y)
        if self.window == (1, 1, 1, 1, 0, 0) and all(map(is_even, maps)):
            maps = _as_column(maps[0]), _as_column(maps[1])
        if self.groups == 1:
            return iter([maps])
        return zip(*(_channel_groups(each, self.groups) for each in maps), strict=True)


def _as_column(x: Map) -> Map:
    return Map(x.floats, 1, math.prod(x[1:4]), 1, x.channels, 0, x.pixel_step, x.channels)


def _channel_groups(x: Map, groups: int) -> list[Map]:
    each = x.channels // groups
    return [x._replace(floats=x.floats + 4 * each * i, channels=each) for i in range(groups)]


def _filter_groups(weight: Tensor, groups: int) -> list[Filters]:
    return [as_filters(weight)] if groups == 1 else list(map(as_filters, weight.chunk(groups)))


def _finish(bias: Tensor | None, added: Tensor | None, slope: float, first: int) -> Finish:
    to_bias, to_added = (0 if x is None else address(x) + 4 * first for x in (bias, added))
    return Finish(to_bias, to_added, slope)


def convolve(
    geometry: Geometry, x: Tensor, weight: Tensor, bias: Tensor | None, slope: float = 1.0
) -> Tensor:
    y: Tensor = _Convolution.apply(x, weight, bias, geometry, slope)  # type: ignore[no-untyped-call]
    return y


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, slope: float
    ) -> Tensor:
        x, y = channels_last(x), new_map(*geometry.result(x.shape))
        groups = zip(geometry.maps(x, y), _filter_groups(weight, geometry.groups), strict=True)
        for group, ((source, target), filters) in enumerate(groups):
            method = method_for(source, target, geometry.window)
            finish = _finish(bias, None, slope, group * target.channels)
            method.convolve(source, target, method.arrange(filters), finish)
        ctx.save_for_backward(x, weight, None if slope == 1 else y)
        ctx.geometry, ctx.slope = geometry, slope
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, y), geometry, wanted = ctx.saved_tensors, ctx.geometry, ctx.needs_input_grad
        dy, d_bias = back_through(dy, y, ctx.slope, has_bias=wanted[2])
        dx, d_weight = None, torch.empty_like(weight) if wanted[1] else None
        if d_weight is not None:
            gradients = _filter_groups(d_weight, geometry.groups)
            for (source, given), own in zip(geometry.maps(x, dy), gradients, strict=True):
                method_for(source, given, geometry.window).weight_gradient(source, given, own)
        if wanted[0]:
            dx, window = new_map(*x.shape), geometry.window
            if window.down > window.height or window.across > window.width:
                dx.zero_()
            groups = zip(
                geometry.maps(dx, dy), _filter_groups(weight, geometry.groups), strict=True
            )
            for (target, given), filters in groups:
                _input_gradient(given, filters, window, target)
        return dx, d_weight, d_bias, None, None


def _input_gradient(dy: Map, filters: Filters, window: Window, dx: Map) -> None:
    """With a stride, each residue of the rows and columns is a convolution of its own taps."""
    rows = _residues(window.height, window.down, window.top, dx.height)
    columns = _residues(window.width, window.across, window.left, dx.width)
    for row, column in itertools.product(rows, columns):
        start = dx.floats + 4 * (row.first * dx.row_step + column.first * dx.pixel_step)
        steps = dx.image_step, dx.row_step * window.down, dx.pixel_step * window.across
        target = Map(start, dx.images, row.length, column.length, dx.channels, *steps)
        last = row.last_tap * filters.row_step + column.last_tap * filters.column_step
        turned = Filters(
            *(filters.floats + 4 * last, filters.channels, row.taps, column.taps, filters.number),
            *(filters.channel_step, -filters.row_step * window.down),
            *(-filters.column_step * window.across, filters.filter_step),
        )
        method = method_for(dy, target, Window(row.taps, column.taps, 1, 1, row.pad, column.pad))
        method.convolve(dy, target, method.arrange(turned), Finish())


class _Residue(NamedTuple):
    """Every stride-th place along an axis of the input, and the taps that reach those."""

    first: int
    length: int
    last_tap: int
    taps: int
    pad: int


def _residues(kernel: int, stride: int, pad: int, length: int) -> Iterator[_Residue]:
    for first in range(min(stride, length)):
        if taps := range((first + pad) % stride, kernel, stride):
            count = len(range(first, length, stride))
            yield _Residue(first, count, taps[-1], len(taps), (taps[-1] - first - pad) // stride)


class FrozenConv:
    """For inference: the weights are arranged once, and a shortcut can be added before the ReLU."""

    def __init__(
        self, geometry: Geometry, weight: Tensor, bias: Tensor | None, slope: float
    ) -> None:
        self._geometry, self._weight, self._bias, self._slope = geometry, weight, bias, slope
        self._arranged: Cache[tuple[Panels, Tensor]] = Cache(_LAYOUTS_KEPT * geometry.groups)

    def __call__(self, x: Tensor, added: Tensor | None = None) -> Tensor:
        geometry, x = self._geometry, channels_last(x)
        y, added = new_map(*geometry.result(x.shape)), None if added is None else dense(added)
        for group, (source, target) in enumerate(geometry.maps(x, y)):
            method = method_for(source, target, geometry.window, packed=True)
            finish = _finish(self._bias, added, self._slope, group * target.channels)
            panels, _kept = self._arranged.get((group, method.layout), self._arrange, method, group)
            method.convolve(source, target, panels, finish)
        return y

    def _arrange(self, method: Method, group: int) -> tuple[Panels, Tensor]:
        """Return a group's packed weights, and the tensor that holds them."""
        room = torch.empty(floats_in(method.layout), dtype=torch.float32)
        filters = _filter_groups(self._weight, self._geometry.groups)[group]
        return method.arrange(filters, address(room)), room
