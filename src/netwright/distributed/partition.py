"""Partitioning a net among workers: by sample, by feature, or not at all, layer by layer.

Where a layer needs a value in another placement than it was produced in, an exchange is inserted.
The result is a graph like any other, which either engine runs.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from torch import Tensor

from netwright.distributed.process_group import ProcessGroup
from netwright.distributed.shard import Shard
from netwright.engine.context import LayerContext
from netwright.engine.ops.registry import op
from netwright.findings import input_error, note
from netwright.spec.graph import Graph, Node, Value
from netwright.spec.layers.linear import Conv, Dense
from netwright.spec.layers.normalization import BatchNorm
from netwright.spec.layers.routing import Identity
from netwright.spec.types import Shape


class Placement(NamedTuple):
    """How the workers hold a value.

    Each has all of a `replicated` value, and a shard of a `sharded` one. The true value of a `mean`
    is the average of the workers' values, weighted by the sizes of their shards.
    """

    kind: Literal["replicated", "sharded", "mean"] = "replicated"
    shard: Shard | None = None


REPLICATED = Placement()


class Exchange(Identity):
    """A layer that changes a value's placement, by communicating with the other workers."""

    move: Callable[[Tensor], Tensor]


@op(Exchange)
def exchange(layer: Exchange, call: LayerContext, x: Tensor) -> Tensor:
    return layer.move(x)


def feature_rows(graph: Graph, process_group: ProcessGroup) -> dict[str, Shard]:
    """Return how the rows of each tensor are sharded, for the layers partitioned by feature."""
    if process_group.size == 1:
        return {}
    users = Counter(name for node in graph.nodes for name in node.params.values())
    rows: dict[str, Shard] = {}
    for node in graph.nodes:
        if node.layer.partition != "feature" or not node.params:
            continue
        shares_weights = any(users[name] > 1 for name in node.params.values())
        if _width_field(node, process_group) and not shares_weights:
            shard = Shard.of(process_group, node.outputs[0].shape[1])
            rows |= dict.fromkeys(node.params.values(), shard)
        else:
            message = "it cannot be divided by feature, so each worker has all of its weights"
            note("not-divided", message, node.layer.at("partition"), layer=node.layer.name)
    return rows


def _width_field(node: Node, process_group: ProcessGroup) -> str | None:
    """Return the field that counts a layer's features, if a worker can compute a shard of them."""
    layer = node.layer
    shape = node.outputs[0].shape
    if len(node.inputs) != 1 or len(shape) < 2 or shape[1] < process_group.size:
        return None
    if type(layer) is Dense and not layer.transpose and len(shape) == 2:
        return "units"
    if type(layer) is Conv and layer.groups_of(node.inputs[0].shape[1]) == 1:
        return "filters"
    return None


class PartitionPlan:
    """One worker's version of the `nodes` that follow from the `inputs`.

    `shapes` holds the shape of each value for the whole batch, and `rows` is from `feature_rows`.
    """

    def __init__(
        self,
        graph: Graph,
        nodes: Sequence[Node],
        inputs: Sequence[Value],
        shapes: Mapping[Value, Shape],
        process_group: ProcessGroup,
        rows: Mapping[str, Shard],
    ) -> None:
        self._process_group = process_group
        self._shapes = shapes
        self._rows = rows
        lengths = [shapes[value][0] for value in inputs if shapes[value]]
        self.batch = lengths[0] if lengths else process_group.size
        if self.batch < process_group.size:
            message = f"a batch of {self.batch} cannot be shared by {process_group.size} workers"
            fix = "use fewer workers, or raise data.batch and lower solver.accumulate"
            raise input_error("bad-value", message, graph.job.cluster.at("workers"), fix=fix)
        self.stride = max(lengths, default=1)
        """How far a single worker's random draws would advance over such a batch."""
        self.samples = Shard.of(process_group, self.batch)
        """This worker's shard of the batch."""
        self._by_sample = Placement("sharded", self.samples)
        self.placements = {v: self._by_sample if self._is_batch(v) else REPLICATED for v in inputs}
        """The placement in which each value is produced."""
        self.shards: dict[Node, Shard] = {}
        """The nodes that run on a shard of the batch, and should act as if on all of it."""
        self.backward_all_reduces = 0
        """The most all-reduces that a backward pass makes: one for each gather or batch norm."""
        self._trainable = {name for name, p in graph.parameters.items() if p.trainable}
        self._differentiable: set[Value] = set()
        self._has_local_batch_norm = graph.job.cluster.batch_norm == "worker"
        self._nodes: list[Node] = []
        self._copies: dict[tuple[Value, Placement], Value] = {}
        for node in nodes:
            self._add(node)
        losses = {value: weight * self._loss_share(value) for value, weight in graph.losses.items()}
        self.graph = graph.with_nodes(self._nodes, losses)

    def whole(self, value: Value, x: Tensor) -> Tensor:
        """Return a value as a single worker would have computed it, from this worker's `x`."""
        kind, shard = self.placements[value]
        if kind == "replicated" or not shard:
            return x
        return shard.all_gather(x) if kind == "sharded" else shard.mean(x)

    def whole_gradient(self, value: Value, dx: Tensor) -> Tensor:
        """Return a value's gradient as a single worker would have computed it."""
        if self.placements[value].kind == "sharded":
            return self.whole(value, dx)
        return self._process_group.all_reduce(dx)

    def _loss_share(self, value: Value) -> float:
        """Return the factor with which the workers' losses add up to the true one."""
        match self.placements[value].kind:
            case "replicated":
                return 1 / self._process_group.size
            case "mean":
                return self.samples.fraction
            case "sharded":
                return 1

    def _add(self, node: Node) -> None:
        """Choose the placements that a node reads and writes, and append it after its exchanges."""
        layer = node.layer
        arriving = [self.placements[value] for value in node.inputs]
        reads = writes = REPLICATED
        if rows := self._rows.get(node.params.get("weight", "")):
            writes = Placement("sharded", replace(rows, axis=1))
            node = self._narrowed(node, rows)
        elif layer.partition == "feature" and arriving and self._by_sample not in arriving:
            if layer.per_channel and len(node.outputs) == 1 and arriving[0].kind == "sharded":
                reads = writes = arriving[0]
        elif self._treats_samples_apart(node):
            is_mean = layer.averages_samples([self._shapes[value] for value in node.inputs])
            reads = self._by_sample
            writes = Placement("mean" if is_mean else "sharded", self.samples)
        elif self._by_sample in arriving and not node.is_loss_or_metric:
            message = "it may mix the samples of a batch, so each worker runs it on all of them"
            note("not-divided", message, layer.at(), layer=layer.name)

        has_input_gradient = not self._differentiable.isdisjoint(node.inputs)
        if has_input_gradient or not self._trainable.isdisjoint(node.params.values()):
            self._differentiable.update(node.outputs)
        node = replace(node, inputs=tuple(self._placed(value, reads) for value in node.inputs))
        self._nodes.append(node)
        for value in node.outputs:
            self.placements.setdefault(value, writes)
        is_local = isinstance(layer, BatchNorm) and self._has_local_batch_norm
        if reads == self._by_sample and not is_local:
            self.shards[node] = self.samples
            if isinstance(layer, BatchNorm) and layer.acts_as != "test" and has_input_gradient:
                self.backward_all_reduces += 1

    def _narrowed(self, node: Node, rows: Shard) -> Node:
        """Return a node that computes only this worker's features."""
        layer = node.layer.with_changes(
            **{str(_width_field(node, self._process_group)): len(rows.indices)}
        )
        return replace(node, layer=layer, slots=layer.slots([node.inputs[0].shape]))

    def _placed(self, value: Value, placement: Placement) -> Value:
        """Return a value in this placement, adding an exchange the first time one is needed."""
        if self.placements[value] == placement:
            return value
        if (value, placement) not in self._copies:

            def move(x: Tensor) -> Tensor:
                whole = self.whole(value, x)
                return placement.shard.cut(whole) if placement.shard else whole

            copy = self._copies[value, placement] = Value(value.name, value.shape)
            layer = Exchange(name=f"{value.name}/exchange", move=move)
            self._nodes.append(Node(layer, (value,), (copy,), {}, {}))
            if value in self._differentiable and self.placements[value].shard:
                self.backward_all_reduces += 1
        return self._copies[value, placement]

    def _is_batch(self, value: Value) -> bool:
        return self._shapes[value][:1] == (self.batch,)

    def _treats_samples_apart(self, node: Node) -> bool:
        is_batch = all(map(self._is_batch, node.inputs))
        return is_batch and node.is_per_sample(self._shapes, self.samples.sizes)
