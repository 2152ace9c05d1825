"""What a run tells whoever shows it."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from torch import Tensor

from netwright.spec.graph import Value
from netwright.spec.types import Phase
from netwright.tasks.mean_average_precision import Precision


class Measurement(NamedTuple):
    scores: dict[str, float]
    """`loss`, `accuracy` and the like."""
    outputs: dict[str, float]
    """The net's own single-number outputs, by their names."""
    records: int = 0
    precision: Precision | None = None
    """A detector's figures in full."""


class Observer:
    """Hears of each event and does nothing. Steps count the updates that have been made."""

    def started(self, step: int, stop: int) -> None: ...

    def stepped(self, step: int, loss: float) -> None: ...

    def logged(self, step: int, loss: float, rate: float) -> None:
        """`loss` is the mean since the last time."""

    def measuring(self, phase: Phase, done: int, records: int) -> None: ...

    def measured(self, step: int, phase: Phase, result: Measurement) -> None: ...

    def saved(self, step: int) -> None: ...


def named_numbers(wanted: Iterable[Value], values: Mapping[Value, Tensor]) -> dict[str, float]:
    """The elements of a value that has several are `name[0]`, `name[1]` and so on."""
    return {
        f"{value.name}[{index}]" if value.shape else value.name: number
        for value in wanted
        for index, number in enumerate(values[value].detach().flatten().tolist())
    }
