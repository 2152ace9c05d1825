"""The operations of an execution plan, which leads from some values of a graph to others."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor

from netwright.engine.context import LayerContext
from netwright.engine.cpu.region import Region
from netwright.engine.ops import OPS, Op
from netwright.spec.graph import Node, Value
from netwright.spec.layers import Layer


@dataclass(eq=False)
class Operation:
    """One or more nodes that run as a unit."""

    nodes: tuple[Node, ...]
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    run: Callable[..., Tensor | Sequence[Tensor]] | None
    """Is called with the first node's layer and call, the inputs, and the nodes' tensors."""
    kernel: str = "torch"
    """The name of the implementation, for reports."""
    region: Region | None = None
    """Replaces `run` for nodes that run on our own kernels."""
    frees: list[Value] = field(default_factory=list)
    """The values that can be freed once it has run."""


def boundary(nodes: Sequence[Node]) -> tuple[Value, ...]:
    """Return the values that some nodes read from others, once for each time that they are read."""
    produced = {value for node in nodes for value in node.outputs}
    return tuple(value for node in nodes for value in node.inputs if value not in produced)


def in_order(nodes: Sequence[Node], assigned: Mapping[Node, Operation]) -> list[Operation]:
    """Return the nodes' operations, each where its last node stands and so its inputs exist."""
    return [assigned[node] for node in nodes if assigned[node].nodes[-1] is node]


def plain(node: Node) -> Operation:
    """Return the operation that runs one node by its reference formula."""
    return Operation((node,), node.inputs, node.outputs, formula_of(node))


def formula_of(node: Node) -> Op:
    """Return a node's reference formula, which detaches the inputs that the layer says to."""
    formula = OPS[type(node.layer)]
    detached = node.layer.detach

    def run(
        layer: Layer, call: LayerContext, /, *inputs: Tensor, **stored: Tensor
    ) -> Tensor | Sequence[Tensor]:
        operands = (x.detach() if position in detached else x for position, x in enumerate(inputs))
        return formula(layer, call, *operands, **stored)

    return run if detached else formula


def schedule(operations: list[Operation], outputs: Collection[Value]) -> list[Operation]:
    """Return the operations, each with the values that it is the last to use, but for `outputs`."""
    scheduled = [replace(operation, frees=[]) for operation in operations]
    last_use = {
        value: operation
        for operation in scheduled
        for value in (*operation.outputs, *operation.inputs)
    }
    for value, operation in last_use.items():
        if value not in outputs:
            operation.frees.append(value)
    return scheduled
