"""Tensors in the layouts that the kernels take. An address is valid only while its tensor lives."""

import numpy as np
import torch
from torch import Tensor

from netwright.kernels.feature_maps import FeatureMap
from netwright.kernels.packing import Filters
from netwright.spec.types import Array

MIN_VALUES = 30_000
"""A smaller input is not worth a kernel launch."""
_LARGE_MAP = 2**20
_CACHE_LINE = 64


def is_for_kernels(x: Tensor) -> bool:
    """Return whether `x` is a float32 feature map that is large enough for the kernels."""
    return x.dtype == torch.float32 and x.ndim == 4 and x.numel() >= MIN_VALUES


def channels_last(x: Tensor) -> Tensor:
    """Return `x` with a channel stride of 1. A slice of a channels-last tensor is not copied."""
    is_channels_last = x.stride(1) == 1 or x.shape[1] == 1
    return x if is_channels_last else x.contiguous(memory_format=torch.channels_last)


def dense(x: Tensor) -> Tensor:
    """Return `x` as a contiguous channels-last tensor."""
    return x.contiguous(memory_format=torch.channels_last)


def aligned(count: int) -> Array:
    """Return `count` uninitialised floats that start at a cache line.

    PyTorch has glibc align its blocks, which then cannot be reused for their own size. With large
    ones the heap grows for many steps.
    """
    array = np.empty(count + _CACHE_LINE // 4, np.float32)
    return array[-array.ctypes.data % _CACHE_LINE // 4 :][:count]


def new_map(batch: int, channels: int, height: int, width: int) -> Tensor:
    """Return an uninitialised float32 tensor with an NCHW shape, stored channels-last."""
    if (count := batch * channels * height * width) >= _LARGE_MAP:
        pixels = aligned(count).reshape(batch, height, width, channels)
        return torch.from_numpy(pixels.transpose(0, 3, 1, 2))
    strides = height * width * channels, 1, width * channels, channels
    return torch.empty_strided((batch, channels, height, width), strides, dtype=torch.float32)


def as_map(x: Tensor) -> FeatureMap:
    """Return the kernels' view of a tensor whose channel stride is 1."""
    return map_at(x.data_ptr(), x.shape, x.stride())


def map_at(data: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> FeatureMap:
    """Return the kernels' view of an address, given an NCHW shape and its strides."""
    batch, channels, height, width = shape
    image, _, row, pixel = strides
    pixel = pixel if width > 1 else channels  # the stride of an axis of length 1 can be anything
    row = row if height > 1 else width * pixel
    image = image if batch > 1 else height * row
    return FeatureMap(data, batch, height, width, channels, image, row, pixel)


def is_even(x: FeatureMap) -> bool:
    """Return whether one stride leads from each pixel to the next, all through the batch."""
    return x.row_stride == x.width * x.pixel_stride and x.image_stride == x.height * x.row_stride


def as_filters(weight: Tensor) -> Filters:
    """Return the kernels' view of a convolution's weight."""
    count, channels, height, width = weight.shape
    filter_stride, channel, row, column = weight.stride()
    return Filters(
        weight.data_ptr(), count, height, width, channels, filter_stride, row, column, channel
    )


def address(x: Tensor | None) -> int:
    """Return the address of a tensor's data, or 0 for None."""
    return 0 if x is None else x.data_ptr()
