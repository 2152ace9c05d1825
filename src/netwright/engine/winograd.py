"""Winograd convolution on 6x6 tiles: F(4x4, 3x3) and F(2x2, 5x5) (Lavin and Gray, 2016).

A tile of the output is `Aᵀ[(G w Gᵀ) ⊙ (Bᵀ x B)]A`. Summed over the channels, the 36 products
become 36 matrix products, with a quarter of a direct 3x3 convolution's multiplications. Each
two-sided transform is one product with a Kronecker square. Tensors here are N x H x W x C.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from netwright.engine.call import Call
from netwright.engine.ops import linear
from netwright.spec.layers.linear import Conv
from netwright.spec.types import Array, Shape

TILE = 6
_POINTS = (0, 1, -1, 0.5, -2)  # and infinity
_TILES_AT_ONCE = 256
_LEAST_MULTIPLY_ADDS = 50_000_000
_TRANSFORM_COST = 5.0
"""Of a multiply-add in a transform, with its share of the copying, beside one in a product."""


def pays(layer: Conv, shape: Shape) -> bool:
    """Decided from a count of the work and not by timing, so that every run decides alike."""
    kernel, stride, pad, dilation = layer.geometry(shape)
    size, channels, filters = kernel[0], shape[1], layer.filters
    plain = stride == dilation == (1, 1) and layer.groups_of(channels) == 1
    if not plain or kernel not in ((3, 3), (5, 5)) or max(pad) >= size:
        return False
    batch, _, height, width = layer.shapes([shape])[0]
    step, direct = TILE + 1 - size, layer.multiply_adds([shape])
    tiles = batch * math.ceil(height / step) * math.ceil(width / step)
    transforms = tiles * (TILE**2 * channels + step**2 * filters) + size**2 * channels * filters
    work = TILE**2 * (tiles * channels * filters + _TRANSFORM_COST * transforms)
    return direct > max(work, _LEAST_MULTIPLY_ADDS)


def conv(
    layer: Conv, call: Call, x: Tensor, *, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    """Direct, where the batch that is fed is too small for it."""
    if not pays(layer, tuple(x.shape)):
        return linear.conv(layer, call, x, weight=weight, bias=bias)
    arguments = x.permute(0, 2, 3, 1), weight, bias, layer.geometry(x.shape).pad
    y: Tensor = _Convolution.apply(*arguments)  # type: ignore[no-untyped-call]
    return y


class _Transforms(NamedTuple):
    inputs: Tensor
    filters: Tensor
    outputs: Tensor
    step: int
    """The side of an output tile."""


@functools.cache
def _transforms(size: int, dtype: torch.dtype) -> _Transforms:
    """Toom-Cook's matrices: evaluate polynomials at the points, multiply, and interpolate."""

    def evaluation(terms: int) -> Array:
        return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])

    step = TILE + 1 - size
    matrices = np.linalg.inv(evaluation(TILE)).T, evaluation(size), evaluation(step).T
    inputs, filters, outputs = (torch.tensor(np.kron(m, m), dtype=dtype) for m in matrices)
    return _Transforms(inputs, filters, outputs, step)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, pad: Shape) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.pad = pad
        return _correlate(x, weight.permute(2, 3, 1, 0), pad, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), dy, wanted = ctx.saved_tensors, dy.permute(0, 2, 3, 1), ctx.needs_input_grad
        size, dx = weight.shape[2], None
        if wanted[0]:
            rest = tuple(size - 1 - pad for pad in ctx.pad)
            dx = _correlate(dy, weight.permute(2, 3, 0, 1).flip(0, 1), rest).permute(0, 2, 3, 1)
        d_weight = _weight_gradient(x, dy, size, ctx.pad) if wanted[1] else None
        return dx, d_weight, dy.sum((0, 1, 2)) if wanted[2] else None, None


def _correlate(x: Tensor, weight: Tensor, pad: Shape, bias: Tensor | None = None) -> Tensor:
    """`weight` is height x width x channels x filters. The result is N x C x H x W."""
    size, _, channels, filters = weight.shape
    transforms = _transforms(size, x.dtype)
    step, (height, width) = (
        transforms.step,
        (x.shape[i + 1] + 2 * pad[i] - size + 1 for i in (0, 1)),
    )
    rows, columns = math.ceil(height / step), math.ceil(width / step)
    spread = (transforms.filters @ weight.reshape(size**2, -1)).view(-1, channels, filters)
    y = torch.empty(
        (len(x), filters, height, width), dtype=x.dtype, memory_format=torch.channels_last
    )
    for part in _parts(len(x), rows * columns):
        tiles = _spread(transforms.inputs, x[part], step, (rows, columns), pad)
        made = transforms.outputs @ torch.bmm(tiles, spread).flatten(1)
        made = made.view(step, step, -1, rows, columns, filters).permute(2, 3, 0, 4, 1, 5)
        pixels = made.reshape(-1, rows * step, columns * step, filters)[:, :height, :width]
        y[part] = (pixels if bias is None else pixels.add_(bias)).permute(0, 3, 1, 2)
    return y


def _weight_gradient(x: Tensor, dy: Tensor, size: int, pad: Shape) -> Tensor:
    transforms = _transforms(size, x.dtype)
    step, channels, filters = transforms.step, x.shape[3], dy.shape[3]
    grid = math.ceil(dy.shape[1] / step), math.ceil(dy.shape[2] / step)
    sums = x.new_zeros(TILE**2, filters, channels)
    for part in _parts(len(x), math.prod(grid)):
        tiles = _spread(transforms.inputs, x[part], step, grid, pad)
        sums.baddbmm_(_spread(transforms.outputs.T, dy[part], step, grid, (0, 0)).mT, tiles)
    gradient = transforms.filters.T @ sums.flatten(1)
    return gradient.view(size, size, filters, channels).permute(2, 3, 0, 1)


def _spread(matrix: Tensor, x: Tensor, step: int, grid: Shape, pad: Shape) -> Tensor:
    """A grid of tiles, `step` apart, each transformed: 36 x tiles x channels."""
    side = math.isqrt(matrix.shape[1])
    below, beside = ((grid[i] - 1) * step + side - x.shape[i + 1] - pad[i] for i in (0, 1))
    padded = F.pad(x, (0, 0, pad[1], beside, pad[0], below))
    tiles = padded.unfold(1, side, step).unfold(2, side, step).permute(4, 5, 0, 1, 2, 3)
    return (matrix @ tiles.reshape(side**2, -1)).view(TILE**2, -1, x.shape[3])


def _parts(pictures: int, tiles_each: int) -> Iterator[slice]:
    """A few pictures at a time, since the tiles take several times their room."""
    count = math.ceil(_TILES_AT_ONCE / tiles_each)
    return (slice(first, first + count) for first in range(0, pictures, count))
