"""Updating tensors of which each worker is in charge of some rows."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from netwright.distributed.collectives import Shard
from netwright.distributed.process_group import ProcessGroup
from netwright.engine.engine import Engine, as_array
from netwright.engine.gradients import Outcome
from netwright.engine.optim.optimizer import Optimizer
from netwright.spec.graph import Graph
from netwright.spec.types import Arrays


def own_rows(engine: Engine, rows: Mapping[str, Shard]) -> Engine:
    """An engine on the same memory, which sees only this worker's part of some tensors."""
    parts = {name: share.cut(engine.tensors[name].detach()) for name, share in rows.items()}
    return engine.seeing(
        {name: x.requires_grad_(engine.tensors[name].requires_grad) for name, x in parts.items()}
    )


class ShardedOptimizer(Optimizer):
    """It keeps the state of its own rows alone.

    Of the layers that are divided by feature, a worker gets the gradients of its own rows and needs
    no others, so those go stale until `gather`. With several servers the other tensors are divided
    too, and are sent round after each update.
    """

    def __init__(
        self,
        engine: Engine,
        graph: Graph,
        process_group: ProcessGroup,
        features: Mapping[str, Shard],
    ) -> None:
        trained = {name: own.shape for name, own in graph.parameters.items() if own.trainable}
        servers = min(graph.job.cluster.servers, process_group.size)
        self._whole, self._process_group = engine, process_group
        self._features = {name: share for name, share in features.items() if name in trained}
        self._served = {
            name: Shard.of(process_group, shape[0], among=servers)
            for name, shape in trained.items()
            if servers > 1 and shape and name not in features
        }
        self._rows = self._features | self._served
        self._changing = set(trained)
        self._is_stale = False
        self._arrays: Arrays | None = None
        super().__init__(own_rows(engine, self._rows), graph, graph.job.solver)

    def apply(self, outcome: Outcome, rate: float, count: int, step: int = 0) -> None:
        gradients, statistics = map(self._served_rows, (outcome.gradients, outcome.statistics))
        own = replace(outcome, gradients=gradients, statistics=statistics)
        super().apply(own, rate, count, step)
        self._send_round(self._served)
        self._changing.update(statistics)
        self._is_stale, self._arrays = True, None

    def gather(self) -> None:
        """Make all weights current."""
        if self._is_stale:
            self._send_round(self._features)
            self._is_stale = False

    def average(self, peers: ProcessGroup) -> None:
        """With the workers that have the same rows of other replicas. Frozen tensors are left
        out, since a mean of equal numbers may be rounded."""
        tensors = [x for name, x in self._whole.tensors.items() if name in self._changing]
        tensors += self.state.values()
        with torch.no_grad():
            for x, total in zip(tensors, peers.sums(tensors), strict=True):
                torch.div(total, peers.size, out=x)
        self._whole.assign({})  # what was prepared from the old weights is void
        self._arrays = None

    def arrays(self) -> Arrays:
        """Of all rows. Only the first call after an update needs the others."""
        if self._arrays is None:
            self._arrays = {}
            for key, x in self.state.items():
                share = self._rows.get(key.partition("/")[2])
                self._arrays[key] = as_array(share.joined(x) if share else x)
        return self._arrays

    def restore(self, arrays: Arrays) -> None:
        self._arrays = None
        for key, array in arrays.items():
            share = self._rows.get(key.partition("/")[2])
            super().restore({key: array[share.own.start : share.own.stop] if share else array})

    def _squared_norm(self, gradients: Mapping[str, Tensor]) -> Tensor:
        """The chief counts the tensors that all have whole."""
        counted: Collection[str] = gradients if self._process_group.is_rank_zero else self._rows
        own = {name: x if name in counted else x.new_zeros(()) for name, x in gradients.items()}
        return self._process_group.sum(super()._squared_norm(own))

    def _served_rows(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        served = self._served
        return {name: served[name].cut(x) if name in served else x for name, x in tensors.items()}

    def _send_round(self, rows: Mapping[str, Shard]) -> None:
        for name, share in rows.items():
            for rank, part in enumerate(self._whole.tensors[name].detach().split(share.sizes)):
                if len(part):
                    self._process_group.spread(part, rank)
