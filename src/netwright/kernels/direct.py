"""Direct convolution, and the gradient of its weights, in bands of rows that stay in the cache."""

from typing import NamedTuple

from netwright.kernels.filters import Panels, size
from netwright.kernels.jit import inner, parts_of
from netwright.kernels.maps import Finish, Map, Window, clear, location, moved, stage
from netwright.kernels.products import Panel, Rows, Terms, multiply
from netwright.kernels.threads import Kernel
from netwright.kernels.vectors import LANES, Floats, load_first, store

_MOST_AHEAD = 50_000


class Direct(NamedTuple):
    x: Map
    y: Map
    window: Window
    panels: Panels
    finish: Finish
    band: int
    """Rows of the result that are made from one copy of the input."""
    groups: int
    """Into which the panels are divided, where there are too few bands for the threads."""
    parts: int = 1
    """For the gradient: into which the bands are divided. Each sums into panels of its own."""


@inner
def _band(task: Direct, image: int, row: int, rows: int, room: Floats) -> tuple[Floats, int]:
    """The input of some rows of the result, and the step from each row of it to the next."""
    x, window = task.x, task.window
    top, height = row * window.down - window.top, (rows - 1) * window.down + window.height
    width = (task.y.width - 1) * window.across + window.width
    is_inside = top >= 0 and top + height <= x.height and 0 <= -window.left <= x.width - width
    if is_inside and x.pixel_step == x.channels:
        return x.floats + 4 * location(x, image, top, -window.left), x.row_step
    stage(x, image, top, -window.left, height, width, room)
    return room, width * x.channels


@inner
def _ahead(panels: Panels, panel: int) -> int:
    """The floats of the next panel, unless they would push this one out of the cache."""
    return size(panels) if panel + 1 < panels.number and size(panels) <= _MOST_AHEAD else 0


@Kernel
def convolve(task: Direct, job: int, room: Floats) -> None:
    """A job is one group of panels on one band."""
    y, window, panels, finish = task.y, task.window, task.panels, task.finish
    bands, band, group = parts_of(y.height, task.band), job // task.groups, job % task.groups
    image, row = band // bands, band % bands * task.band
    rows = min(task.band, y.height - row)
    floats, row_step = _band(task, image, row, rows, room)
    pixels = Rows(floats, y.width, window.across * panels.channels, window.down * row_step)
    terms = Terms(window.height, window.width * panels.channels, 1, row_step)
    for panel in range(
        group * panels.number // task.groups, (group + 1) * panels.number // task.groups
    ):
        first = panel * panels.width
        at = location(y, image, row, 0) + first
        results = Rows(y.floats + 4 * at, y.width, y.pixel_step, y.row_step)
        own = Finish(moved(finish.bias, first), moved(finish.added, at), finish.slope)
        floats = panels.floats + 4 * panel * size(panels)
        weights = Panel(
            floats,
            panels.width,
            floats + 4 * size(panels),
            size(panels) * (panel + 1 < panels.number),
        )
        multiply(pixels, rows * y.width, terms, weights, results, y.channels - first, own)


@Kernel
def weight_gradient(task: Direct, job: int, room: Floats) -> None:
    """`y` is the gradient of the result. A job is one group of panels on one part of the bands."""
    dy, window, panels = task.y, task.window, task.panels
    part, group, bands = job // task.groups, job % task.groups, parts_of(dy.height, task.band)
    start, stop = group * panels.number // task.groups, (group + 1) * panels.number // task.groups
    sums, total = panels.floats + 4 * part * panels.number * size(panels), dy.images * bands
    clear(sums + 4 * start * size(panels), (stop - start) * size(panels))
    staged, count = room + 4 * task.band * dy.width * panels.width, panels.taps * panels.channels
    for band in range(part * total // task.parts, (part + 1) * total // task.parts):
        image, row = band // bands, band % bands * task.band
        rows = min(task.band, dy.height - row)
        floats, row_step = _band(task, image, row, rows, staged)
        taps = Rows(floats, window.width * panels.channels, 1, row_step)
        pixels = Terms(rows, dy.width, window.across * panels.channels, window.down * row_step)
        for panel in range(start, stop):
            _as_panel(
                dy, location(dy, image, row, 0), rows, panel * panels.width, panels.width, room
            )
            own = sums + 4 * panel * size(panels)
            results, adding = Rows(own, 1, panels.width, panels.width), Finish(0, own, 1.0)
            gradient = Panel(room, panels.width, own + 4 * size(panels), _ahead(panels, panel))
            multiply(taps, count, pixels, gradient, results, panels.width, adding)


@inner
def _as_panel(dy: Map, start: int, rows: int, first: int, width: int, panel: Floats) -> None:
    for row in range(rows):
        for column in range(dy.width):
            source = start + row * dy.row_step + column * dy.pixel_step + first
            for i in range(0, width, LANES):
                value = load_first(dy.floats, source + i, LANES, dy.channels - first - i)
                store(panel, (row * dy.width + column) * width + i, value)
