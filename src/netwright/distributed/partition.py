"""One worker's part of a net: each layer on its samples, on its features, or whole.

Where a layer needs a value in another form than it was made in, an exchange is put in between. The
result is a graph like any other, which either engine runs.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from torch import Tensor

from netwright.distributed.collectives import Shard
from netwright.distributed.process_group import ProcessGroup
from netwright.engine.call import Call
from netwright.engine.ops.registry import op
from netwright.findings import input_error, note
from netwright.spec.graph import Graph, Node, Value
from netwright.spec.layers.linear import Conv, Dense
from netwright.spec.layers.normalization import BatchNorm
from netwright.spec.layers.routing import Identity
from netwright.spec.types import Shape

_FEATUREWISE = {"relu", "sigmoid", "tanh", "max_pool", "avg_pool"}
"""Kinds that can stay on the features of the layer before."""


class Form(NamedTuple):
    """How the workers hold a value. The true value of a `mean` is the weighted sum of theirs."""

    kind: Literal["whole", "part", "mean"] = "whole"
    share: Shard | None = None


WHOLE = Form()


class Exchange(Identity):
    move: Callable[[Tensor], Tensor]


@op(Exchange)
def exchange(layer: Exchange, call: Call, x: Tensor) -> Tensor:
    return layer.move(x)


def feature_rows(graph: Graph, process_group: ProcessGroup) -> dict[str, Shard]:
    """The tensors of the layers that are divided by feature, each with its rows' owners."""
    users = Counter(name for node in graph.nodes for name in node.params.values())
    rows: dict[str, Shard] = {}
    for node in graph.nodes if process_group.size > 1 else ():
        if node.layer.partition != "feature" or not node.params:
            continue
        if _width_field(node, process_group) and all(
            users[name] == 1 for name in node.params.values()
        ):
            share = Shard.of(process_group, node.outputs[0].shape[1])
            rows |= dict.fromkeys(node.params.values(), share)
        else:
            message = "it cannot be divided by feature, so each worker has all of its weights"
            note("not-divided", message, node.layer.at("partition"), layer=node.layer.name)
    return rows


def _width_field(node: Node, process_group: ProcessGroup) -> str | None:
    """The field that counts a layer's features, if a worker can compute some of them alone."""
    layer, shape = node.layer, node.outputs[0].shape
    if len(node.inputs) != 1 or len(shape) < 2 or shape[1] < process_group.size:
        return None
    if type(layer) is Dense and not layer.transpose and len(shape) == 2:
        return "units"
    is_plain = type(layer) is Conv and layer.groups_of(node.inputs[0].shape[1]) == 1
    return "filters" if is_plain else None


class PartitionPlan:
    """For the `nodes` that lead from the `fed` values on, where all values have these shapes."""

    def __init__(
        self,
        graph: Graph,
        nodes: Sequence[Node],
        fed: Sequence[Value],
        shapes: Mapping[Value, Shape],
        process_group: ProcessGroup,
        rows: Mapping[str, Shard],
    ) -> None:
        self._process_group, self._shapes, self._rows = process_group, shapes, rows
        self.batch = next((shapes[value][0] for value in fed if shapes[value]), process_group.size)
        if self.batch < process_group.size:
            message = f"a batch of {self.batch} cannot be shared by {process_group.size} workers"
            fix = "use fewer workers, or raise data.batch and lower solver.accumulate"
            raise input_error("bad-value", message, graph.job.cluster.at("workers"), fix=fix)
        self.stride = max((shapes[value][0] for value in fed if shapes[value]), default=1)
        """How far one worker's random draws would move on after such a batch."""
        self.samples = Shard.of(process_group, self.batch)
        self._by_sample = Form("part", self.samples)
        self.forms = {v: self._by_sample if self._is_batch(v) else WHOLE for v in fed}
        self.shares: dict[Node, Shard] = {}
        """The nodes that run on a part of the batch, and should act as on all of it."""
        self._has_own_norms = graph.job.cluster.batch_norm == "worker"
        self._nodes: list[Node] = []
        self._copies: dict[tuple[Value, Form], Value] = {}
        for node in nodes:
            self._add(node)
        losses = {value: w * self._weight(value) for value, w in graph.losses.items()}
        self.graph = graph.with_nodes(self._nodes, losses)

    def whole(self, value: Value, x: Tensor) -> Tensor:
        """A value as one worker would have it."""
        kind, share = self.forms[value]
        if kind == "whole" or not share:
            return x
        return share.joined(x) if kind == "part" else share.mean(x)

    def whole_gradient(self, value: Value, dx: Tensor) -> Tensor:
        return (
            self.whole(value, dx)
            if self.forms[value].kind == "part"
            else self._process_group.sum(dx)
        )

    def _weight(self, value: Value) -> float:
        weights = {"whole": 1 / self._process_group.size, "part": 1, "mean": self.samples.fraction}
        return weights[self.forms[value].kind]

    def _add(self, node: Node) -> None:
        layer, given = node.layer, [self.forms[value] for value in node.inputs]
        taken = made = WHOLE
        if rows := self._rows.get(node.params.get("weight", "")):
            made, node = Form("part", replace(rows, axis=1)), self._narrowed(node, rows)
        elif layer.partition == "feature" and given and self._by_sample not in given:
            if layer.kind in _FEATUREWISE and len(node.outputs) == 1 and given[0].kind == "part":
                taken = made = given[0]
        elif self._treats_samples_apart(node):
            is_mean = layer.averages_samples([self._shapes[value] for value in node.inputs])
            taken, made = self._by_sample, Form("mean" if is_mean else "part", self.samples)
        elif self._by_sample in given and not node.is_score:
            message = "it may mix the samples of a batch, so each worker runs it on all of them"
            note("not-divided", message, layer.at(), layer=layer.name)

        node = replace(node, inputs=tuple(self._in_form(value, taken) for value in node.inputs))
        self._nodes.append(node)
        for value in node.outputs:
            self.forms.setdefault(value, made)
        if taken == self._by_sample and not (isinstance(layer, BatchNorm) and self._has_own_norms):
            self.shares[node] = self.samples

    def _narrowed(self, node: Node, rows: Shard) -> Node:
        layer = node.layer.but(**{str(_width_field(node, self._process_group)): len(rows.own)})
        return replace(node, layer=layer, slots=layer.slots([node.inputs[0].shape]))

    def _in_form(self, value: Value, wanted: Form) -> Value:
        if self.forms[value] == wanted:
            return value
        if (value, wanted) not in self._copies:

            def move(x: Tensor) -> Tensor:
                whole = self.whole(value, x)
                return wanted.share.cut(whole) if wanted.share else whole

            copy = self._copies[value, wanted] = Value(value.name, value.shape)
            layer = Exchange(name=f"{value.name}/exchange", move=move)
            self._nodes.append(Node(layer, (value,), (copy,), {}, {}))
        return self._copies[value, wanted]

    def _is_batch(self, value: Value) -> bool:
        return self._shapes[value][:1] == (self.batch,)

    def _treats_samples_apart(self, node: Node) -> bool:
        is_batch = all(map(self._is_batch, node.inputs))
        return is_batch and node.treats_samples_apart(self._shapes, self.samples.sizes)
