"""The training step on several workers."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
from numpy.typing import ArrayLike

from netwright.diagnose.monitor import Statistic, StepStatistics
from netwright.distributed.bucket_accumulator import BucketAccumulator
from netwright.distributed.buckets import GradientBuckets
from netwright.distributed.gradient_all_reduce import finish_all_reduce
from netwright.distributed.partition import PartitionPlan, feature_rows
from netwright.distributed.rendezvous import Topology
from netwright.distributed.sharded_optimizer import ShardedOptimizer, local_engine
from netwright.engine.context import PassContext
from netwright.engine.engine import Engine, Tensors, as_array
from netwright.engine.gradients import StepResult, compute_gradients
from netwright.findings import input_error
from netwright.infer.sinks import Sinks
from netwright.model.model import Model
from netwright.train.inputs import StepInputs
from netwright.train.state import Snapshot
from netwright.train.step import TrainStep
from netwright.train.watcher import Watcher


class DistributedTrainStep(TrainStep):
    """One worker's part of a step. All workers have to call its methods together.

    The groups take turns at the stream's batches. A step is explained, and can be reproduced, as
    that of one worker which accumulates them all.
    """

    optimizer: ShardedOptimizer

    def __init__(
        self,
        model: Model,
        engine: Engine,
        sinks: Sinks,
        statistic: Statistic | None,
        topology: Topology,
    ) -> None:
        graph = model.graph("train")
        self._topology = topology
        self._group = topology.group
        """The workers that share each batch with this one. `process_group` has all workers."""
        self._peers = topology.peers
        """The workers that have this one's place in each of the groups."""
        self._shards = feature_rows(graph, topology.group)
        """This worker's rows of each tensor whose layer is partitioned by feature."""
        optimizer = ShardedOptimizer(engine, graph, topology.group, self._shards)
        super().__init__(
            model, engine, sinks, statistic, optimizer, topology.world, topology.peers.size
        )
        self.updates_early = False
        self._sharded_engine = local_engine(engine, self._shards)
        # A shared tensor's gradient is complete at the first layer that uses it.
        by_first_use = (name for node in graph.nodes for name in node.params.values())
        replicated = {
            name: engine.tensors[name]
            for name in (*by_first_use, *graph.parameters)
            if graph.parameters[name].trainable and name not in self._shards
        }
        self._buckets = GradientBuckets(replicated if self._group.size > 1 else {}, topology)
        self._cluster = model.job.cluster
        self._plans: dict[object, PartitionPlan] = {}
        self._replicas_differ = False

    def run(self, batch: Mapping[str, ArrayLike] | None = None) -> float:
        if batch and self.groups > 1:
            message = "groups of workers read the job's data, and take no batch"
            raise input_error("unsupported", message, self._cluster.at("groups"))
        return super().run(batch)

    def gather(self) -> None:
        self.optimizer.gather()

    def synchronize(self) -> None:
        self._average_replicas()
        self.gather()

    @property
    def is_synchronized(self) -> bool:
        return not self._replicas_differ

    def prepare_snapshot(self) -> None:
        self.synchronize()
        self.optimizer.arrays()  # all-gathers and keeps the state, so rank 0 can snapshot alone

    def snapshot(self) -> Snapshot:
        self.synchronize()
        return super().snapshot()

    def restore(self, snapshot: Snapshot) -> None:
        super().restore(snapshot)
        self._replicas_differ = False

    def _inputs(self, batch: Mapping[str, ArrayLike]) -> StepInputs:
        inputs = super()._inputs(batch)
        samples, size = self._plan(inputs).samples, self._group.size
        workers = self.process_group.size
        ranks = [rank for rank in range(workers) for _ in samples.indices_of(rank % size)]
        return replace(inputs, workers=workers, ranks=ranks)

    def _gradients(
        self,
        inputs: StepInputs,
        context: PassContext,
        scale: float,
        step_stats: StepStatistics | None,
    ) -> tuple[StepResult, list[Tensors]]:
        plan = self._plan(inputs)
        count = self.solver.accumulate
        watcher = Watcher(
            self._sink_values, step_stats, scale * count, plan.whole, plan.whole_gradient
        )
        # The monitor gathers gradients at any point of the backward pass.
        blocking_all_reduces = math.inf if step_stats else plan.backward_all_reduces
        local_context = replace(
            context,
            first_sample=self._peers.rank * plan.stride,
            stride=self.groups * plan.stride,
            shards=plan.shards,
            statistics={},
            bucket_size=self._buckets.size,
        )
        local = compute_gradients(
            self._engine_for(context.step),
            plan.graph,
            self._local_batches(inputs, plan),
            local_context,
            scale=scale,
            watched=watcher.values,
            watch=watcher.add_batch,
            accumulator=BucketAccumulator(self._buckets, count, scale, blocking_all_reduces),
        )
        weight = plan.samples.fraction if self._cluster.batch_norm == "worker" else None
        result = finish_all_reduce(
            local, self._buckets, self._sharded_engine, self._topology, self._shards, weight
        )
        if step_stats:
            self.gather()
            whole = {
                name: self._shards[name].all_gather(x) if name in self._shards else x
                for name, x in result.gradients.items()
            }
            step_stats.add_weights(self.engine.tensors, whole)
        return result, [each for own in watcher.sink_batches for each in self._of_all_groups(own)]

    def _update(self, result: StepResult, lr: float) -> None:
        super()._update(result, lr)
        self._replicas_differ = self.groups > 1
        if (self.state.step + 1) % self._cluster.sync_every == 0:
            self._average_replicas()

    def _average_replicas(self) -> None:
        if self._replicas_differ:
            self.optimizer.average(self._peers)
            self._replicas_differ = False

    def _engine_for(self, step: int) -> Engine:
        """Return the engine with those tensors detached whose gradients are not wanted yet.

        Otherwise a worker on batch norm's kernel would send a sum that one on the formula omits.
        """
        engine = self._sharded_engine
        idle = (
            name
            for name, parameter in self.graph.parameters.items()
            if parameter.trainable and not parameter.gets_gradient(step)
        )
        return engine.with_tensors({name: engine.tensors[name].detach() for name in idle})

    def _plan(self, inputs: StepInputs) -> PartitionPlan:
        shapes = {value: parts[0].shape for value, parts in inputs.given.items()}
        shapes |= {value: value.shape for value in inputs.sources}
        if (key := tuple(shapes.items())) not in self._plans:
            all_shapes = self.graph.check_shapes(inputs.nodes, shapes)
            self._plans[key] = PartitionPlan(
                self.graph, inputs.nodes, list(shapes), all_shapes, self._group, self._shards
            )
        return self._plans[key]

    def _local_batches(self, inputs: StepInputs, plan: PartitionPlan) -> Iterator[Tensors]:
        """Yield this worker's shard of each batch. It reads no more than that."""
        shard, provider = plan.samples.indices, self.provider
        sharded = [value for value in inputs.sources if plan.placements[value].shard]
        replicated = [value for value in inputs.sources if value not in sharded]
        for index in range(self.solver.accumulate):
            batch = {}
            for value, arrays in inputs.given.items():
                array = arrays[index]
                if plan.placements[value].shard:
                    array = array[shard.start : shard.stop]
                batch[value] = self.engine.tensor(array)
            position = inputs.position + (index * self.groups + self._peers.rank) * provider.batch
            with self.process_group.sharing_findings():
                batch |= provider.take(sharded, position, shard=shard)
                batch |= provider.take(replicated, position)
            yield batch

    def _of_all_groups(self, sink_batch: Tensors) -> list[Tensors]:
        """Return each group's values for the `write` layers, given those of this group."""
        arrays = [as_array(sink_batch[value]) for value in self._sink_values]
        gathered = self.process_group.all_gather_object(arrays if self._group.is_rank_zero else [])
        return [
            dict(zip(self._sink_values, map(torch.from_numpy, batch), strict=True))
            for batch in filter(None, gathered)
        ]
