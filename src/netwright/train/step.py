"""The training step, and the state that it moves on."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from netwright.diagnose.monitor import Look, Monitor, Row, Statistic
from netwright.distributed.process_group import ProcessGroup
from netwright.engine import devices
from netwright.engine.call import Pass
from netwright.engine.engine import Engine
from netwright.engine.gradients import Outcome, compute_gradients
from netwright.engine.optim.optimizer import EarlyUpdate, Optimizer
from netwright.findings import NOWHERE, Location, emit, input_error, listing
from netwright.infer.batch_provider import BatchProvider, Fed, require_indices
from netwright.infer.sinks import Sinks
from netwright.model.footprint import Footprint
from netwright.model.memory import require_memory
from netwright.model.opening import Model
from netwright.spec.graph import Node, Value
from netwright.spec.types import Array, Arrays, Shape
from netwright.tasks.classes import index_limits
from netwright.train.guard import Guard, GuardState, RejectedStep, Step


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
    guard: GuardState = field(default_factory=GuardState)
    rate_factor: float = 1.0
    """On the schedule's rate, since the `rollbacks`."""
    rollbacks: int = 0
    skipped: int = 0
    """The steps' worth of records that were passed over after a fault."""
    written: dict[str, int] = field(default_factory=dict)
    """The number of samples in the file of each `write` layer, by the layer's path."""


class Snapshot(NamedTuple):
    progress: Progress
    weights: Arrays
    state: Arrays
    """The updater's."""


class Inputs(NamedTuple):
    """Where a step's batches come from."""

    given: dict[Value, list[Array]]
    sources: Sequence[Value]
    position: int
    nodes: Sequence[Node]


class Learner:
    """Of one worker. The last three arguments are for `SharedLearner`."""

    def __init__(
        self,
        model: Model,
        engine: Engine,
        sinks: Sinks,
        statistic: Statistic | None = None,
        optimizer: Optimizer | None = None,
        process_group: ProcessGroup | None = None,
        groups: int = 1,
    ) -> None:
        self.model, self.engine, self.sinks = model, engine, sinks
        self.graph, self.solver = model.graph("train"), model.job.solver
        self.process_group, self.groups = process_group or ProcessGroup(), groups
        self.provider = BatchProvider(self.graph, engine, groups)
        self.scheduler = self.provider.scheduler()
        self.optimizer = optimizer or Optimizer(engine, self.graph, self.solver)
        self.updates_early = engine.device.type == "cuda"
        self._early = EarlyUpdate(engine, self.optimizer)
        self.guard = Guard(engine, self.graph, self.process_group, self._restore)
        self.progress = Progress()
        self.kept: list[Snapshot] = []
        """The states that a rollback can return to, oldest first."""
        self.monitored: list[Row] = []
        """Of the last step that was tried."""
        self._monitor = Monitor(self.graph, statistic)
        self._written = sinks.values(self.graph)
        self._asked = [*self.graph.losses, *self._written]
        self._fitting: dict[Value, Shape] | None = None
        """The shapes that were fed to the last step."""

    @property
    def images_per_step(self) -> int:
        return self.provider.batch * self.solver.accumulate * self.groups

    @property
    def sizes(self) -> list[int]:
        """Of the stores that a step reads."""
        data_sources = (self.graph.sources[value] for value in self._inputs({}).sources)
        return [len(self.provider.dataset(data_source)) for data_source in data_sources]

    def open_data(self) -> None:
        self.graph.require_trainable()
        self.provider.open(self._inputs({}).sources)

    def rate(self, step: int) -> float:
        return self.scheduler.rate(step) * self.progress.rate_factor

    def step(self, batch: Mapping[str, ArrayLike] | None = None) -> float:
        """One update; returns the loss before it. If it raises, nothing has changed."""
        self.monitored = []
        self.graph.require_trainable()
        if self.engine.own_kernels:
            devices.keep_freed_memory()
        before, inputs = self.progress, self._inputs(batch or {})
        rate, look = self.rate(before.step), self._monitor.look(before.step, inputs.nodes)
        written: list[Fed] = []
        step = Step(
            Pass(True, self.solver.seed, before.step, seen=before.step * self.images_per_step),
            rate,
            partial(self._compute, inputs, look, written),
            partial(self._batches, inputs),
            partial(self._locate, inputs),
            partial(self._holders, inputs),
        )
        try:
            outcome, loss, guard, remarks = self.guard.run(step, before.guard)
            for remark in remarks:
                emit(remark)
            for values in written:
                self.sinks.add(self.graph, values)
        except BaseException as error:
            self._early.take_back()
            self.monitored = look.rows() if look and isinstance(error, RejectedStep) else []
            raise
        if not self._early.stands:
            self._update(outcome, rate)
        self._early.stands = False
        self._count_seen(before.step + 1)
        self.progress = replace(
            before,
            step=before.step + 1,
            updates=before.updates + 1,
            position=before.position + (self.images_per_step if inputs.sources else 0),
            loss=loss,
            unlogged_loss=before.unlogged_loss + loss,
            unlogged_steps=before.unlogged_steps + 1,
            guard=guard,
            written=self.sinks.counts(),
        )
        if look:
            self.gather()
            look.add_updates(self.engine.tensors)
            self.monitored = look.rows()
        return loss

    def gather(self) -> None:
        """Make the engine's weights whole, where workers keep only their own rows current."""

    def settle(self) -> None:
        """Make them the same on all workers too, by averaging the replicas of groups."""

    @property
    def is_settled(self) -> bool:
        """Whether settling leaves the run's course as it is."""
        return True

    def prepare_snapshot(self) -> None:
        """Until the next step, the chief can then take one alone."""

    def snapshot(self) -> Snapshot:
        return Snapshot(self.progress, self.engine.arrays(), self.optimizer.arrays())

    def go_back(self, snapshot: Snapshot) -> None:
        self.engine.assign(snapshot.weights)
        self.optimizer.restore(snapshot.state)
        self.progress = snapshot.progress
        self.sinks.rewind(snapshot.progress.written)
        self._count_seen(snapshot.progress.step)

    def mark_logged(self) -> None:
        self.progress = replace(self.progress, unlogged_loss=0.0, unlogged_steps=0)

    def _count_seen(self, steps: int) -> None:
        self.model.layout.seen = steps * self.model.job.counted_per_step(self.provider.batch)

    def _restore(self) -> None:
        self._early.take_back()
        self.gather()

    def _update(self, outcome: Outcome, rate: float) -> None:
        self.optimizer.apply(outcome, rate, self.progress.updates + 1, self.progress.step + 1)

    def _compute(
        self, inputs: Inputs, look: Look | None, written: list[Fed], context: Pass, scale: float
    ) -> Outcome:
        """One try at a step. It replaces what an earlier one left in `look` and `written`."""
        written.clear()
        if look:
            look.restart()
        outcome = self._gradients(inputs, look, written, context, scale)
        if self.updates_early:
            count, step = self.progress.updates, self.progress.step
            self._early.make(outcome, self.rate(step), count + 1, step + 1)
        return outcome

    def _gradients(
        self, inputs: Inputs, look: Look | None, written: list[Fed], context: Pass, scale: float
    ) -> Outcome:
        def watch(values: dict[Value, Tensor]) -> None:
            if self._written:
                written.append({value: values[value].detach() for value in self._written})
            if look:
                look.add_batch(values, scale * self.solver.accumulate)

        watched = [*self._written, *look.values] if look else self._written
        batches, engine = self._batches(inputs), self.engine
        outcome = compute_gradients(
            engine, self.graph, batches, context, scale=scale, watched=watched, watch=watch
        )
        if look:
            look.add_weights(engine.tensors, outcome.gradients)
        return outcome

    def _inputs(self, batch: Mapping[str, ArrayLike]) -> Inputs:
        count, arrays = self.solver.accumulate, self.provider.given(batch)
        nodes, sources = self.graph.between(arrays, self._asked)
        own_data_sources = [self.graph.sources.get(value) for value in arrays]
        if missing := [v.name for v in sources if self.graph.sources[v] in own_data_sources]:
            raise input_error("missing-data", f"the batch lacks {listing(missing)}")
        for value, array in arrays.items():
            if len(array) % count:
                message = f"{len(array)} samples of '{value.name}' make no {count} equal batches"
                raise input_error("shape-mismatch", message, self.solver.at("accumulate"))
        require_indices(arrays, index_limits(nodes) if arrays else {})
        parts = {value: np.split(array, count) for value, array in arrays.items()}
        if (fed := {value: part[0].shape for value, part in parts.items()}) != self._fitting:
            self.graph.check_shapes(nodes if fed else (), fed)
            workers = self.process_group.size // self.groups
            footprint = Footprint.of_training(self.graph, workers, fed)
            require_memory(footprint, self.engine.device, tuned=self.engine.tuned)
            self._fitting = fed
        return Inputs(parts, sources, self.progress.position, nodes)

    def _batches(self, inputs: Inputs) -> Iterator[Fed]:
        for index in range(self.solver.accumulate * self.groups):
            given = {value: self.engine.tensor(part[index]) for value, part in inputs.given.items()}
            position = inputs.position + index * self.provider.batch
            yield given | self.provider.take(inputs.sources, position)

    def _locate(
        self, inputs: Inputs, value: Value, index: int, sample: int
    ) -> tuple[Location, str]:
        if value in inputs.given:
            number = index * len(inputs.given[value][0]) + sample
            location, record = NOWHERE, f"sample {number} of the batch"
        else:
            number, first = index * self.provider.batch + sample, index * self.provider.batch
            data_source = self.graph.sources[value]
            location, record = self.provider.locate(inputs.position + first, sample, data_source)
        return location, record + self._holders(inputs, [number])

    def _holders(self, inputs: Inputs, samples: Sequence[int]) -> str:
        return ""
