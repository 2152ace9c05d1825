"""What a step keeps of each batch's values, for the `write` layers and for the monitor."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from netwright.diagnose.monitor import Gather, StepStatistics
from netwright.engine.engine import Tensors
from netwright.spec.graph import Value


class Watcher:
    """Watches the batches of one attempt at a step.

    `divisor`, `whole` and `whole_gradient` are those of `StepStatistics.add_batch`.
    """

    def __init__(
        self,
        sink_values: Sequence[Value],
        step_stats: StepStatistics | None,
        divisor: float,
        whole: Gather = lambda value, x: x,
        whole_gradient: Gather = lambda value, x: x,
    ) -> None:
        self._sink_values = sink_values
        self._step_stats = step_stats
        self._divisor = divisor
        self._whole = whole
        self._whole_gradient = whole_gradient
        self.values = [*sink_values]
        """The values that `add_batch` needs."""
        self.sink_batches: list[Tensors] = []
        """Each batch's whole values for the `write` layers."""
        if step_stats:
            step_stats.restart()
            self.values += step_stats.values

    def add_batch(self, values: Mapping[Value, Tensor]) -> None:
        """Record a batch's values. Call it before the backward pass."""
        if self._sink_values:
            batch = {v: self._whole(v, values[v].detach()) for v in self._sink_values}
            self.sink_batches.append(batch)
        if self._step_stats:
            self._step_stats.add_batch(values, self._divisor, self._whole, self._whole_gradient)
