"""Tensors as the kernels take them. An address is good only while its tensor is kept."""

import numpy as np
import torch
from torch import Tensor

from netwright.kernels.filters import Filters
from netwright.kernels.maps import Map
from netwright.spec.types import Array

LEAST_VALUES = 30_000
"""Of an input that is worth a kernel."""
_LARGE_MAP, _LINE = 2**20, 64


def is_for_kernels(x: Tensor) -> bool:
    return x.dtype == torch.float32 and x.ndim == 4 and x.numel() >= LEAST_VALUES


def channels_last(x: Tensor) -> Tensor:
    """With each pixel's channels side by side, as they are in a slice of such a tensor too."""
    is_fit = x.stride(1) == 1 or x.shape[1] == 1
    return x if is_fit else x.contiguous(memory_format=torch.channels_last)


def dense(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def aligned(count: int) -> Array:
    """Floats from the start of a cache line.

    PyTorch has glibc align its blocks, which then cannot be reused for their own size. With large
    ones the heap grows for many steps.
    """
    room = np.empty(count + _LINE // 4, np.float32)
    return room[-room.ctypes.data % _LINE // 4 :][:count]


def new_map(batch: int, channels: int, height: int, width: int) -> Tensor:
    if (count := batch * channels * height * width) >= _LARGE_MAP:
        pixels = aligned(count).reshape(batch, height, width, channels)
        return torch.from_numpy(pixels.transpose(0, 3, 1, 2))
    steps = height * width * channels, 1, width * channels, channels
    return torch.empty_strided((batch, channels, height, width), steps, dtype=torch.float32)


def as_map(x: Tensor) -> Map:
    return map_at(x.data_ptr(), x.shape, x.stride())


def map_at(floats: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Map:
    (batch, channels, height, width), (image, _, row, pixel) = shape, strides
    pixel = pixel if width > 1 else channels  # the step of an axis of length 1 can be anything
    row = row if height > 1 else width * pixel
    image = image if batch > 1 else height * row
    return Map(floats, batch, height, width, channels, image, row, pixel)


def is_even(x: Map) -> bool:
    """Whether one step leads from each pixel to the next, all through the batch."""
    return x.row_step == x.width * x.pixel_step and x.image_step == x.height * x.row_step


def as_filters(weight: Tensor) -> Filters:
    (count, channels, height, width), (own, channel, row, column) = weight.shape, weight.stride()
    return Filters(weight.data_ptr(), count, height, width, channels, own, row, column, channel)


def address(x: Tensor | None) -> int:
    return 0 if x is None else x.data_ptr()
