"""The operations of an execution plan, which leads from some values of a graph to others."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from netwright.engine.context import LayerContext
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
    prepare: Callable[["Stage"], Callable[..., Tensor]] | None = None
    """Replaces `run` at inference. It does the work that lasts until the weights change, and
    returns a function of the inputs alone."""
    frees: list[Value] = field(default_factory=list)
    """The values that can be freed once it has run."""


class Stage(Protocol):
    """What an operation can use of the engine while it prepares."""

    def stored(self, node: Node) -> dict[str, Tensor]: ...

    def formula(self, node: Node, *inputs: Tensor) -> Tensor:
        """Return a node's first output, by its reference formula at inference."""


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
    """Record on each operation the values that it is the last to use, except the `outputs`."""
    last_use = {
        value: operation
        for operation in operations
        for value in (*operation.outputs, *operation.inputs)
    }
    for value, operation in last_use.items():
        if value not in outputs:
            operation.frees.append(value)
    return operations
