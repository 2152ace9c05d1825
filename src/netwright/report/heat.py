"""The monitor's values as heat maps: a row for each tensor, a column for each step."""

import math
from array import array
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from netwright.report.curves import Tick, number
from netwright.report.logs import MonitorEntry, tensor_label

ROWS, COLUMNS = 64, 40
"""The largest size of a map. Beyond it, neighbours share a cell."""
SHADES = 16
"""The number of shades that page.css defines."""
_TITLES = {
    "output": "Outputs",
    "output_gradient": "Gradients of the outputs",
    "weight": "Weights",
    "gradient": "Gradients of the weights",
    "update": "Updates",
}
_MEASURES = {
    "mean_abs": "mean magnitude",
    "ratio": "ratio to the weights",
    "value": "own statistic",
}


class Cell(NamedTuple):
    shade: str
    """The name of a class in page.css."""
    text: str


class Band(NamedTuple):
    """One row of a heat map. A cell is None where nothing was recorded."""

    label: str
    cells: list[Cell | None]


@dataclass(frozen=True)
class HeatMap:
    """One measure of one kind of tensor, over the layers and the steps."""

    title: str
    measure: str
    bands: list[Band]
    steps: tuple[int, int]
    legend: list[Tick]
    shades: set[str]
    is_pooled: bool


class _Values:
    """The values of one map, held compactly because a log may have millions."""

    def __init__(self) -> None:
        self.tensors: dict[tuple[str, str], int] = {}
        self.rows, self.steps, self.values = array("q"), array("q"), array("d")

    def add(self, entry: MonitorEntry, value: float) -> None:
        self.rows.append(self.tensors.setdefault((entry.layer, entry.name), len(self.tensors)))
        self.steps.append(entry.step)
        self.values.append(value)


def heat_maps(entries: Iterable[MonitorEntry], order: Mapping[str, int]) -> list[HeatMap]:
    """Return a map for each kind of tensor and each measure. `order` has each layer's index."""
    gathered: dict[tuple[str, str], _Values] = defaultdict(_Values)
    for entry in entries:
        for measure, value in _measures(entry).items():
            if value is not None:
                gathered[entry.kind, measure].add(entry, value)
    rank = {kind: index for index, kind in enumerate(_TITLES)}
    keys = sorted(gathered, key=lambda key: (key[1] == "value", rank.get(key[0], len(rank))))
    return [_heat_map(*key, gathered[key], order) for key in keys]


def _measures(entry: MonitorEntry) -> dict[str, float | None]:
    size = entry.number("mean_abs")
    statistic = entry.number("value")
    if entry.kind != "update":
        return {"mean_abs": size, "value": statistic}
    # A finite update has no ratio to weights that are all zero, as a new bias is.
    has_none = entry.fields.get("ratio") is None and size is not None and math.isfinite(size)
    return {"ratio": None if has_none else entry.number("ratio"), "value": statistic}


def _heat_map(kind: str, measure: str, recorded: _Values, order: Mapping[str, int]) -> HeatMap:
    tensors = sorted(recorded.tensors, key=lambda tensor: order.get(tensor[0], len(order)))
    labels = [tensor_label(*tensor) for tensor in tensors]
    rows = np.argsort([recorded.tensors[tensor] for tensor in tensors])[np.asarray(recorded.rows)]
    steps, columns = np.unique(recorded.steps, return_inverse=True)
    height, width = min(len(tensors), ROWS), min(len(steps), COLUMNS)
    cells = rows * height // len(tensors) * width + columns * width // len(steps)

    # NaN sorts last, so each cell shows what is not finite, or else the largest.
    sizes = np.abs(recorded.values)
    ranked = np.lexsort((sizes, cells))
    shown = ranked[np.diff(cells[ranked], append=-1) != 0]
    low, high = _decades(sizes[shown].tolist())

    firsts = [math.ceil(band * len(tensors) / height) for band in range(height + 1)]
    bands = [Band(_label(labels[a:b]), [None] * width) for a, b in pairwise(firsts)]
    for index in shown.tolist():
        band, column = divmod(int(cells[index]), width)
        value = recorded.values[index]
        text = f"{labels[rows[index]]}, step {recorded.steps[index]:,}: {number(value, 3)}"
        bands[band].cells[column] = Cell(_shade(abs(value), low, high), text)
    return HeatMap(
        _TITLES.get(kind, kind),
        _MEASURES[measure],
        bands,
        (int(steps[0]), int(steps[-1])),
        _legend(low, high),
        {cell.shade for band in bands for cell in band.cells if cell},
        is_pooled=(height, width) != (len(tensors), len(steps)),
    )


def _label(labels: list[str]) -> str:
    return labels[0] + (f" +{len(labels) - 1}" if labels[1:] else "")


def _decades(sizes: list[float]) -> tuple[int, int]:
    """Return the exponents of the powers of ten between which these sizes lie."""
    powers = [math.log10(size) for size in sizes if size > 0] or [0]
    low = math.floor(min(powers))
    return low, max(math.ceil(max(powers)), low + 1)


def _shade(size: float, low: int, high: int) -> str:
    if not size > 0:
        return "zero" if size == 0 else "nan"
    return f"s{min(int(SHADES * (math.log10(size) - low) / (high - low)), SHADES - 1)}"


def _power(power: int) -> str:
    return number(10**power) if abs(power) < 3 else f"1e{power}"


def _legend(low: int, high: int) -> list[Tick]:
    powers = range(low, high + 1, math.ceil((high - low) / 4))
    return [Tick(round(100 * (power - low) / (high - low), 1), _power(power)) for power in powers]
