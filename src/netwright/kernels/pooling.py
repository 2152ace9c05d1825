"""Max and average pooling, and their gradients."""

from typing import NamedTuple

import numpy as np

from netwright.kernels.jit import inner
from netwright.kernels.maps import Finish, Map, Window, clear, leaky, location
from netwright.kernels.threads import Kernel
from netwright.kernels.vectors import LANES, Floats, element, load_first, splat, store_first, where


class Pooling(NamedTuple):
    x: Map
    y: Map
    window: Window
    shares: Floats
    """For an average: the factor on the sum of each window of an image."""
    winners: Floats
    """For a maximum, if wanted: the tap that each value came from, laid out as a dense `y`."""
    finish: Finish


@inner
def _span(index: int, stride: int, pad: int, size: int, length: int) -> tuple[int, int, int]:
    """Where a window starts along one axis, and its first tap and the end of its taps inside."""
    start = index * stride - pad
    return start, max(-start, 0), min(size, length - start)


@Kernel
def pool(task: Pooling, line: int, room: Floats) -> None:
    """A job is one row of the result."""
    x, y, window, finish = task.x, task.y, task.window, task.finish
    image, row = line // y.height, line % y.height
    top, first_row, end_row = _span(row, window.down, window.top, window.height, x.height)
    zeros, slope = splat(np.float32(0), LANES), splat(np.float32(finish.slope), LANES)
    for column in range(y.width):
        left, first, end = _span(column, window.across, window.left, window.width, x.width)
        for i in range(0, y.channels, LANES):
            lanes, corner = y.channels - i, location(x, image, top, left) + i
            result = zeros if task.shares else splat(np.float32(-np.inf), LANES)
            winner = splat(np.float32(first_row * window.width + first), LANES)
            for down in range(first_row, end_row):
                for across in range(first, end):
                    at = corner + down * x.row_step + across * x.pixel_step
                    value = load_first(x.floats, at, LANES, lanes)
                    if task.shares:
                        result += value
                    else:
                        tap = splat(np.float32(down * window.width + across), LANES)
                        winner = where(value, ">", result, tap, winner)
                        result = where(
                            value, "!=", value, value, where(value, ">", result, value, result)
                        )
            if task.shares:
                result = result * splat(element(task.shares, row * y.width + column), LANES)
            if finish.bias:
                result += load_first(finish.bias, i, LANES, lanes)
            if finish.slope != 1:
                result = leaky(result, slope, zeros)
            at = (line * y.width + column) * y.channels + i
            store_first(y.floats, at, result, lanes)
            if task.winners:
                store_first(task.winners, at, winner, lanes)


@Kernel
def unpool(task: Pooling, line: int, room: Floats) -> None:
    """`y` is the gradient of the result, and `x` gets that of the input. A job is one row of it."""
    dx, dy, window = task.x, task.y, task.window
    image, own_row, zeros = line // dx.height, line % dx.height, splat(np.float32(0), LANES)
    start, reach = location(dx, image, own_row, 0), own_row + window.top
    first_row = max((reach - window.height) // window.down + 1, 0)
    end_row = min(reach // window.down + 1, dy.height)
    is_tiled = window.across == window.width and dy.width * window.width >= dx.width + window.left
    if first_row >= end_row or not is_tiled:
        clear(dx.floats + 4 * start, dx.width * dx.channels)
    for row in range(first_row, end_row):
        down = reach - row * window.down
        for column in range(dy.width):
            left, first, end = _span(column, window.across, window.left, window.width, dx.width)
            pixel = (image * dy.height + row) * dy.width + column
            for i in range(0, dy.channels, LANES):
                lanes, winner = dy.channels - i, zeros
                g = load_first(dy.floats, location(dy, image, row, column) + i, LANES, lanes)
                if task.shares:
                    g = g * splat(element(task.shares, row * dy.width + column), LANES)
                else:
                    winner = load_first(task.winners, pixel * dy.channels + i, LANES, lanes)
                for across in range(first, end):
                    tap = (
                        zeros
                        if task.shares
                        else splat(np.float32(down * window.width + across), LANES)
                    )
                    at, value = (
                        start + (left + across) * dx.pixel_step + i,
                        where(winner, "==", tap, g, zeros),
                    )
                    if first_row < row or window.across < window.width:
                        value += load_first(dx.floats, at, LANES, lanes)
                    store_first(dx.floats, at, value, lanes)
