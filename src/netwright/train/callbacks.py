"""What a run tells whoever shows it."""

from netwright.infer.evaluation import Measurement
from netwright.spec.types import Phase


class Observer:
    """Hears of each event and does nothing. Steps count the updates that have been made."""

    def started(self, step: int, stop: int) -> None: ...

    def stepped(self, step: int, loss: float) -> None: ...

    def logged(self, step: int, loss: float, rate: float) -> None:
        """`loss` is the mean since the last time."""

    def measuring(self, phase: Phase, done: int, records: int) -> None: ...

    def measured(self, step: int, phase: Phase, result: Measurement) -> None: ...

    def saved(self, step: int) -> None: ...
