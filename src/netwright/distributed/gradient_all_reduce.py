"""The end of a step's gradient all-reduce, with the loss and the norm that go with it."""

import math
from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from netwright.distributed.buckets import GradientBuckets
from netwright.distributed.process_group import ProcessGroup, on_workers
from netwright.distributed.rendezvous import Topology
from netwright.engine.engine import Engine
from netwright.engine.gradients import ReducedMetrics, StepResult, squared_norms


def finish_all_reduce(
    local: StepResult,
    buckets: GradientBuckets,
    engine: Engine,
    topology: Topology,
    sharded_names: Collection[str],
    statistics_weight: float | None,
) -> StepResult:
    """Wait for the buckets, and return the group's gradients with a loss and a norm for all.

    The gradients in `sharded_names` are of this worker's own rows, and are complete already.
    `statistics_weight` is this worker's fraction of the batch, if batch norm took its running
    statistics from that alone. They are then averaged too.
    """
    group, world = topology.group, topology.world
    replicated = {name: x for name, x in local.gradients.items() if name not in sharded_names}
    sharded = {name: x for name, x in local.gradients.items() if name in sharded_names}
    local_loss = float(local.loss)
    sharded_squares = _sum_of_squares(engine, sharded)
    buckets.wait()
    replicated_squares = _sum_of_squares(engine, replicated) if group.is_rank_zero else 0.0
    own_squares = sharded_squares + (replicated_squares if group.size == 1 else 0.0)
    is_finite = math.isfinite(local_loss + own_squares) and buckets.were_finite()

    statistics = {name: x.contiguous() for name, x in local.statistics.items()}
    if statistics_weight is not None:
        statistics = _all_reduce(group, {n: x * statistics_weight for n, x in statistics.items()})

    # Each square counts once in the norm, and non-finite statistics make it NaN.
    squares = replicated_squares + sharded_squares + 0 * _sum_of_squares(engine, statistics)
    row = [local_loss, squares, not is_finite]
    table = world.all_gather(torch.tensor([row], dtype=torch.float64))
    loss, squared_norm, _ = table.sum(0) / topology.peers.size
    failing = table[:, 2].nonzero().flatten().tolist()
    non_finite_workers = on_workers(failing) if 0 < len(failing) < world.size else ""
    reduced = ReducedMetrics(float(loss), float(squared_norm.sqrt()), non_finite_workers)
    return StepResult(loss, local.gradients, statistics, reduced)


def _all_reduce(group: ProcessGroup, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return dict(zip(tensors, group.all_reduce_bucketed(list(tensors.values())), strict=True))


def _sum_of_squares(engine: Engine, tensors: Mapping[str, Tensor]) -> float:
    if not tensors:
        return 0.0
    _, squares = squared_norms(engine, list(tensors.values()))
    return sum(squares)
