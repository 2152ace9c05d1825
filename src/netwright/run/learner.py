"""The training step, and the state that it moves on."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from netwright.engine import devices
from netwright.engine.call import Pass
from netwright.engine.engine import Engine
from netwright.engine.gradients import Outcome, compute_gradients
from netwright.engine.updater import Updater
from netwright.run.course import Course
from netwright.run.feeding import Fed, Feeder, require_indices
from netwright.run.model import Model
from netwright.run.sinks import Sinks
from netwright.run.weights import listing
from netwright.spec.findings import TrainingFault, finding, refusal
from netwright.tasks.classes import index_limits


@dataclass(frozen=True)
class Progress:
    """All that a run is, besides its tensors. Random draws follow from the step and the seed."""

    step: int = 0
    updates: int = 0
    """Those made since the updater's state was 0."""
    position: int = 0
    """In the stream of training records."""
    loss: float | None = None
    """Of the last step."""
    unlogged_loss: float = 0.0
    """The sum over the `unlogged_steps`."""
    unlogged_steps: int = 0


class Learner:
    def __init__(self, model: Model, engine: Engine, sinks: Sinks) -> None:
        self.model, self.engine, self.sinks = model, engine, sinks
        self.graph, self.solver = model.graph("train"), model.job.solver
        self.feeder = Feeder(self.graph, engine)
        self.course = Course(self.solver, lambda: self.feeder.records() / self.feeder.batch)
        self.updater = Updater(engine, self.graph, self.solver)
        self.progress = Progress()
        self._watched = sinks.values(self.graph)
        self._asked = [*self.graph.losses, *self._watched]

    @property
    def pictures_per_step(self) -> int:
        return self.feeder.batch * self.solver.accumulate

    def open_data(self) -> None:
        self._require_loss()
        self.feeder.open(self.graph.between((), self._asked)[1])

    def step(self, batch: Mapping[str, ArrayLike] | None = None) -> float:
        """One update; returns the loss before it. If it raises, nothing has changed."""
        self._require_loss()
        if self.engine.own_kernels:
            devices.keep_freed_memory()
        before, rate = self.progress, self.course.rate(self.progress.step)
        batches, records = self._batches(batch or {})
        outcome = compute_gradients(
            self.engine,
            self.graph,
            batches,
            Pass(True, self.solver.seed, before.step, seen=before.step * self.pictures_per_step),
            watched=self._watched,
            watch=lambda values: self.sinks.add(self.graph, values),
        )
        loss = self._sound_loss(outcome)
        self.updater.apply(outcome, rate, before.updates + 1, before.step + 1)
        self.model.layout.seen = (before.step + 1) * self.pictures_per_step
        self.progress = Progress(
            step=before.step + 1,
            updates=before.updates + 1,
            position=before.position + records,
            loss=loss,
            unlogged_loss=before.unlogged_loss + loss,
            unlogged_steps=before.unlogged_steps + 1,
        )
        return loss

    def mark_logged(self) -> None:
        self.progress = replace(self.progress, unlogged_loss=0.0, unlogged_steps=0)

    def _batches(self, batch: Mapping[str, ArrayLike]) -> tuple[Iterator[Fed], int]:
        """The step's batches, and the number of records that they take from the job's data."""
        count, size, arrays = self.solver.accumulate, self.feeder.batch, self.feeder.given(batch)
        nodes, sources = self.graph.between(arrays, self._asked)
        own_feeds = [self.graph.sources.get(value) for value in arrays]
        if missing := [v.name for v in sources if self.graph.sources[v] in own_feeds]:
            raise refusal("missing-data", f"the batch lacks {listing(missing)}")
        for value, array in arrays.items():
            if len(array) % count:
                message = f"{len(array)} samples of '{value.name}' make no {count} equal batches"
                raise refusal("shape-mismatch", message, self.solver.at("accumulate"))
        require_indices(arrays, index_limits(nodes) if arrays else {})
        parts = {value: np.split(array, count) for value, array in arrays.items()}
        if any(part[0].shape != value.shape for value, part in parts.items()):
            self.graph.check_shapes(nodes, {value: part[0].shape for value, part in parts.items()})

        start = self.progress.position
        batches = (
            {value: self.engine.tensor(part[index]) for value, part in parts.items()}
            | self.feeder.take(sources, start + index * size)
            for index in range(count)
        )
        return batches, count * size if sources else 0

    def _sound_loss(self, outcome: Outcome) -> float:
        if self.engine.device.type == "meta":  # it has shapes, but no numbers
            return math.nan
        loss, spoilt = float(outcome.loss), outcome.non_finite()
        if math.isfinite(loss) and not spoilt:
            return loss
        step, outcome_text = self.progress.step, "so the update was not made"
        if math.isfinite(loss):
            name, layer = spoilt[-1], self.model.parameters[spoilt[-1]].layer
            what = "gradient" if name in outcome.gradients else "new value"
            message = f"at step {step} the {what} of {name} is not finite, {outcome_text}"
        else:
            layer = self.graph.makers[list(self.graph.losses)[-1]].layer
            message = f"at step {step} the loss is {loss}, {outcome_text}"
        fix = "lower solver.lr, or look for infinite values in the data and the weights"
        raise TrainingFault(finding("non-finite", message, layer.at(), layer=layer.name, fix=fix))

    def _require_loss(self) -> None:
        if lacking := self.solver.unsupported:
            message = f"the net runs, but cannot be trained: netwright lacks {listing(lacking)}"
            raise refusal("unsupported", message, self.solver.at("unsupported"))
        if not self.graph.losses:
            fix = "end the layers with a loss, such as cross_entropy"
            raise refusal("no-loss", "the net has no loss", self.model.job.at("layers"), fix=fix)
