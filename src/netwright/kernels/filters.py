"""A convolution's weights as panels, and panels of gradients as weights again."""

from typing import NamedTuple

import numpy as np

from netwright.kernels.jit import inner
from netwright.kernels.threads import Kernel
from netwright.kernels.vectors import LANES, Floats, element, load, load_first, splat, store


class Filters(NamedTuple):
    """Weights where they lie. A step may be negative, which turns the kernel round."""

    floats: Floats
    number: int
    height: int
    width: int
    channels: int
    filter_step: int
    row_step: int
    column_step: int
    channel_step: int


class Panels(NamedTuple):
    """Panels x taps x channels x `width` filters."""

    floats: Floats
    number: int
    taps: int
    channels: int
    width: int


class Packing(NamedTuple):
    filters: Filters
    panels: Panels
    parts: int = 1
    """For `unpack`: the sets of panels, one after the other, that are to be summed."""


@inner
def size(panels: Panels) -> int:
    """The floats of one."""
    return panels.taps * panels.channels * panels.width


@inner
def _tap(filters: Filters, panels: Panels, job: int) -> tuple[Floats, Floats, int]:
    """A job is one tap of one panel: where it is on both sides, and how many filters it has."""
    first, tap = job // panels.taps * panels.width, job % panels.taps
    at = tap // filters.width * filters.row_step + tap % filters.width * filters.column_step
    own = panels.floats + 4 * job * panels.channels * panels.width
    return filters.floats + 4 * (first * filters.filter_step + at), own, filters.number - first


@Kernel
def pack(packing: Packing, job: int, room: Floats) -> None:
    filters, panels = packing.filters, packing.panels
    source, target, count = _tap(filters, panels, job)
    for channel in range(panels.channels):
        start, at = channel * filters.channel_step, channel * panels.width
        if filters.filter_step == 1:
            for i in range(0, panels.width, LANES):
                store(target, at + i, load_first(source, start + i, LANES, count - i))
        else:
            for i in range(panels.width):
                value = element(source, start + i * filters.filter_step) if i < count else 0
                store(target, at + i, splat(np.float32(value), 1))


@Kernel
def unpack(packing: Packing, job: int, room: Floats) -> None:
    filters, panels = packing.filters, packing.panels
    target, source, count = _tap(filters, panels, job)
    for part in range(1, packing.parts):
        other = source + 4 * part * panels.number * size(panels)
        for at in range(0, panels.channels * panels.width, LANES):
            store(source, at, load(source, at, LANES) + load(other, at, LANES))
    for i in range(min(count, panels.width)):
        for channel in range(panels.channels):
            at = i * filters.filter_step + channel * filters.channel_step
            store(target, at, load(source, channel * panels.width + i, 1))
