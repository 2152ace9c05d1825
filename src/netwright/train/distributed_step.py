"""The training step on several workers."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from netwright.diagnose.monitor import Look, Statistic
from netwright.distributed.partition import PartitionPlan, feature_rows
from netwright.distributed.rendezvous import Crew
from netwright.distributed.sharded_optimizer import ShardedOptimizer, own_rows
from netwright.engine.call import Pass
from netwright.engine.engine import Engine, as_array
from netwright.engine.gradients import Outcome, Reading, compute_gradients, squared_norms
from netwright.findings import input_error, listing
from netwright.infer.batch_provider import Fed
from netwright.infer.sinks import Sinks
from netwright.model.opening import Model
from netwright.spec.graph import Value
from netwright.train.step import Inputs, Learner, Snapshot


class SharedLearner(Learner):
    """All workers have to call its methods together.

    The groups take turns at the stream's batches. A step is explained, and can be reproduced, as
    that of one worker who accumulates them all.
    """

    optimizer: ShardedOptimizer

    def __init__(
        self, model: Model, engine: Engine, sinks: Sinks, statistic: Statistic | None, crew: Crew
    ) -> None:
        graph = model.graph("train")
        self._group, self._peers, self._rows = (
            crew.group,
            crew.peers,
            feature_rows(graph, crew.group),
        )
        optimizer = ShardedOptimizer(engine, graph, crew.group, self._rows)
        super().__init__(model, engine, sinks, statistic, optimizer, crew.world, crew.peers.size)
        self._own_engine, self._cluster = own_rows(engine, self._rows), model.job.cluster
        self._divisions: dict[object, PartitionPlan] = {}
        self._has_drifted = self.updates_early = False

    def open_data(self) -> None:
        super().open_data()
        self._division(self._inputs({}))

    def step(self, batch: Mapping[str, ArrayLike] | None = None) -> float:
        if batch and self.groups > 1:
            message = "groups of workers read the job's data, and take no batch"
            raise input_error("unsupported", message, self._cluster.at("groups"))
        return super().step(batch)

    def gather(self) -> None:
        self.optimizer.gather()

    @property
    def is_settled(self) -> bool:
        return not self._has_drifted

    def settle(self) -> None:
        self._average()
        self.gather()

    def snapshot(self) -> Snapshot:
        self.settle()
        return super().snapshot()

    def prepare_snapshot(self) -> None:
        self.settle()
        self.optimizer.arrays()

    def go_back(self, snapshot: Snapshot) -> None:
        super().go_back(snapshot)
        self._has_drifted = False

    def _update(self, outcome: Outcome, rate: float) -> None:
        super()._update(outcome, rate)
        self._has_drifted = self.groups > 1
        if (self.progress.step + 1) % self._cluster.sync_every == 0:
            self._average()

    def _average(self) -> None:
        if self._has_drifted:
            self.optimizer.average(self._peers)
            self._has_drifted = False

    def _gradients(
        self, inputs: Inputs, look: Look | None, written: list[Fed], context: Pass, scale: float
    ) -> Outcome:
        division = self._division(inputs)

        def watch(values: dict[Value, Tensor]) -> None:
            if self._written:
                written.extend(self._of_all_groups(division, values))
            if look:
                divisor = scale * self.solver.accumulate
                look.add_batch(values, divisor, division.whole, division.whole_gradient)

        own = replace(
            context,
            first_sample=self._peers.rank * division.stride,
            stride=self.groups * division.stride,
            shares=division.shares,
            statistics={},
        )
        watched = [*self._written, *look.values] if look else self._written
        compute = partial(compute_gradients, scale=scale, watched=watched, watch=watch)
        engine, parts = self._engine_for(context.step), self._parts(inputs, division)
        outcome = self._summed(compute(engine, division.graph, parts, own), division)
        if look:
            self.gather()
            rows, gradients = self._rows, outcome.gradients.items()
            whole = {name: rows[name].joined(x) if name in rows else x for name, x in gradients}
            look.add_weights(self.engine.tensors, whole)
        return outcome

    def _engine_for(self, step: int) -> Engine:
        """A tensor whose gradient is not wanted yet must not ask for one: a worker on batch norm's
        kernel would then send a sum that one on the formula leaves out."""
        engine, parameters = self._own_engine, self.graph.parameters.items()
        idle = (name for name, own in parameters if own.trainable and not own.gets_gradient(step))
        return engine.seeing({name: engine.tensors[name].detach() for name in idle})

    def _division(self, inputs: Inputs) -> PartitionPlan:
        shapes = {value: parts[0].shape for value, parts in inputs.given.items()}
        shapes |= {value: value.shape for value in inputs.sources}
        if (key := tuple(shapes.items())) not in self._divisions:
            known = self.graph.check_shapes(inputs.nodes, shapes)
            self._divisions[key] = PartitionPlan(
                self.graph, inputs.nodes, list(shapes), known, self._group, self._rows
            )
        return self._divisions[key]

    def _parts(self, inputs: Inputs, division: PartitionPlan) -> Iterator[Fed]:
        """This worker's part of each batch. It reads no more than that."""
        own, provider = division.samples.own, self.provider
        divided = [value for value in inputs.sources if division.forms[value].share]
        whole = [value for value in inputs.sources if value not in divided]
        for index in range(self.solver.accumulate):
            fed = {}
            for value, arrays in inputs.given.items():
                array, is_divided = arrays[index], division.forms[value].share
                fed[value] = self.engine.tensor(
                    array[own.start : own.stop] if is_divided else array
                )
            position = inputs.position + (index * self.groups + self._peers.rank) * provider.batch
            with self.process_group.together():
                fed |= provider.take(divided, position, part=own) | provider.take(whole, position)
            yield fed

    def _summed(self, own: Outcome, division: PartitionPlan) -> Outcome:
        """The group's outcome, with a reading that is the same on all workers."""
        common = {name: x for name, x in own.gradients.items() if name not in self._rows}
        divided = {name: x for name, x in own.gradients.items() if name in self._rows}
        squares = partial(_squares, self._own_engine)
        own_loss, of_divided = float(own.loss), squares(divided)
        has_non_finite = not math.isfinite(own_loss + of_divided + squares(common))

        statistics = {name: x.contiguous() for name, x in own.statistics.items()}
        if self._cluster.batch_norm == "worker":
            weighted = {name: x * division.samples.fraction for name, x in statistics.items()}
            statistics = _by_name(self._group.sums, weighted)
        common = _by_name(self._group.sums, common)
        of_common = squares(common) if self._group.is_rank_zero else 0.0
        of_statistics = 0 * squares(statistics)  # NaN, unless they are finite

        numbers = [own_loss, of_common + of_divided + of_statistics, has_non_finite]
        table = self.process_group.joined(torch.tensor([numbers], dtype=torch.float64))
        loss, square, _ = table.sum(0) / self.groups
        spoilt = table[:, 2].nonzero().flatten().tolist()
        where = _naming(spoilt) if 0 < len(spoilt) < self.process_group.size else ""
        reading = Reading(float(loss), float(square.sqrt()), where)
        return Outcome(loss, own.gradients | common, statistics, reading)

    def _of_all_groups(self, division: PartitionPlan, values: Mapping[Value, Tensor]) -> list[Fed]:
        own = [as_array(division.whole(value, values[value])) for value in self._written]
        groups = filter(
            None, self.process_group.all_gather_object(own if self._group.is_rank_zero else [])
        )
        return [dict(zip(self._written, map(torch.from_numpy, g), strict=True)) for g in groups]

    def _holders(self, inputs: Inputs, samples: Sequence[int]) -> str:
        division, size = self._division(inputs), self._group.size
        ranks = [rank for rank in range(size) for _ in division.samples.part_of(rank)]
        places = (divmod(sample, division.batch) for sample in samples)
        workers = sorted(
            {batch % self.groups * size + ranks[location] for batch, location in places}
        )
        return " on every worker" if len(workers) == self.process_group.size else _naming(workers)


def _naming(workers: Sequence[int]) -> str:
    return f" on worker{'s' * (len(workers) > 1)} {listing(map(str, workers))}"


def _squares(engine: Engine, tensors: Mapping[str, Tensor]) -> float:
    return sum(squared_norms(engine, list(tensors.values()))[1]) if tensors else 0.0


def _by_name(
    change: Callable[[list[Tensor]], list[Tensor]], tensors: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    return dict(zip(tensors, change(list(tensors.values())), strict=True))
