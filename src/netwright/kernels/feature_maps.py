"""Strided views of channels-last feature maps, and the windows that slide over them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from netwright.kernels.jit.ir import Variable, loop, select, word
from netwright.kernels.jit.memory import allocate
from netwright.kernels.jit.vectors import Pointer


class Pixel(NamedTuple):
    """A position in a batch of feature maps."""

    image: int
    row: int
    column: int


class Grid(NamedTuple):
    """The pixels of a batch of feature maps, which are numbered row by row."""

    images: int
    height: int
    width: int

    @property
    def size(self) -> int:
        return self.images * self.height * self.width

    @property
    def is_one_row(self) -> bool:
        """Whether a kernel's code can rely on there being one row."""
        return all(isinstance(size, int) and size == 1 for size in (self.images, self.height))

    def pixel(self, number: int) -> Pixel:
        if self.is_one_row:
            return Pixel(0, 0, number)
        line, column = divmod(word(number), self.width)
        return Pixel(*divmod(line, self.height), column)

    def after(self, pixel: Pixel) -> Pixel:
        """Return the next pixel."""
        wraps = pixel.column + 1 == self.width
        row = pixel.row + select(wraps, 1, 0)
        turns = row == self.height
        column = select(wraps, 0, pixel.column + 1)
        return Pixel(pixel.image + select(turns, 1, 0), select(turns, 0, row), column)

    def pixels(self, first: int, count: int) -> Iterator[tuple[int, Pixel]]:
        """Loop over `count` pixels from the number `first` on, counting them from 0."""
        if self.is_one_row:
            yield from ((index, Pixel(0, 0, first + index)) for index in loop(count))
            return
        position = [Variable(x) for x in self.pixel(first)]
        for index in loop(count):
            pixel = Pixel(*(x.value for x in position))
            yield index, pixel
            for variable, value in zip(position, self.after(pixel), strict=True):
                variable.value = value


class FeatureMap(NamedTuple):
    """A strided NHWC view, whose channel stride is 1.

    As an operand of an expression, it is repeated along any axis of length 1.
    """

    data: Pointer
    images: int
    height: int
    width: int
    channels: int
    image_stride: int
    row_stride: int
    pixel_stride: int

    @classmethod
    def dense(cls, data: Pointer, grid: Sequence[int], channels: int) -> "FeatureMap":
        images, height, width = grid
        row = width * channels
        return cls(data, images, height, width, channels, height * row, row, channels)

    @classmethod
    def new(cls, grid: Grid, channels: int) -> "FeatureMap":
        """Return a feature map in a new buffer of the arena."""
        return cls.dense(allocate(grid.size * channels), grid, channels)

    @classmethod
    def vector(cls, data: Pointer, channels: int) -> "FeatureMap":
        """Return a view of one value for each channel."""
        return cls.dense(data, (1, 1, 1), channels)

    @property
    def grid(self) -> Grid:
        return Grid(self.images, self.height, self.width)

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return (*self.grid, self.channels)

    @property
    def strides(self) -> tuple[int, int, int]:
        return self.image_stride, self.row_stride, self.pixel_stride

    def at(self, image: int, row: int, column: int) -> Pointer:
        """Return the address of a pixel's first channel."""
        offset = image * self.image_stride + row * self.row_stride + column * self.pixel_stride
        return self.data + offset

    def channel_slice(self, first: int, count: int) -> "FeatureMap":
        return self._replace(data=self.data + first, channels=count)

    def image(self, index: int) -> "FeatureMap":
        return self._replace(data=self.at(index, 0, 0), images=1)

    def sliced(self, rows: range, columns: range) -> "FeatureMap":
        """Return a view of some rows and columns."""
        return self._replace(
            data=self.at(0, rows.start, columns.start),
            height=len(rows),
            width=len(columns),
            row_stride=self.row_stride * rows.step,
            pixel_stride=self.pixel_stride * columns.step,
        )

    def broadcast(self, grid: Grid) -> "FeatureMap":
        """Return the view on a larger grid, with a stride of 0 along the axes of length 1."""
        strides = (
            stride * (size > 1) for size, stride in zip(self.grid, self.strides, strict=True)
        )
        return FeatureMap(self.data, *grid, self.channels, *strides)

    def merged(self, axes: int) -> "FeatureMap | None":
        """Return the view with its last two or three axes as one row, if the strides allow it."""
        kept = 3 - axes
        moving = [
            (n, x) for n, x in zip(self.grid[kept:], self.strides[kept:], strict=True) if n > 1
        ]
        stride, length = moving[-1][1] if moving else 0, 1
        for size, step in reversed(moving):
            if step != stride * length:
                return None
            length *= size
        images = self.images if kept else 1
        return FeatureMap(self.data, images, 1, length, self.channels, self.image_stride, 0, stride)


class Window(NamedTuple):
    """A sliding window: its size, strides and dilations, and the padding above and to the left."""

    height: int
    width: int
    stride_y: int = 1
    stride_x: int = 1
    pad_top: int = 0
    pad_left: int = 0
    dilation_y: int = 1
    dilation_x: int = 1

    @property
    def taps(self) -> int:
        return self.height * self.width

    def reach(self, grid: Grid) -> tuple[int, int]:
        """Return the rows and the columns, padding included, that these outputs read."""
        return (
            (grid.height - 1) * self.stride_y + (self.height - 1) * self.dilation_y + 1,
            (grid.width - 1) * self.stride_x + (self.width - 1) * self.dilation_x + 1,
        )
