"""A plan: the operations that lead from some values of a graph to others."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from netwright.engine.call import Call
from netwright.engine.ops import OPS, Op
from netwright.spec.graph import Node, Value
from netwright.spec.layers import Layer


@dataclass(eq=False)
class Operation:
    """One or more nodes that run as a whole."""

    nodes: tuple[Node, ...]
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    run: Callable[..., Tensor | Sequence[Tensor]] | None
    """Takes the first node's layer and call, the inputs, and the nodes' stored tensors."""
    kernel: str = "torch"
    prepare: Callable[["Stage"], Callable[..., Tensor]] | None = None
    """In place of `run`, for inference: does the work that lasts until the weights change, and
    gives a function of the inputs alone."""
    frees: list[Value] = field(default_factory=list)
    """The values that nothing needs once it has run."""


class Stage(Protocol):
    """What an operation can use while it prepares."""

    def stored(self, node: Node) -> dict[str, Tensor]: ...

    def formula(self, node: Node, *inputs: Tensor) -> Tensor:
        """A node's first output, by its plain formula at inference."""


def plain(node: Node) -> Operation:
    return Operation((node,), node.inputs, node.outputs, formula_of(node))


def formula_of(node: Node) -> Op:
    formula, detached = OPS[type(node.layer)], node.layer.detach

    def run(
        layer: Layer, call: Call, /, *inputs: Tensor, **stored: Tensor
    ) -> Tensor | Sequence[Tensor]:
        cut = (x.detach() if position in detached else x for position, x in enumerate(inputs))
        return formula(layer, call, *cut, **stored)

    return run if detached else formula


def schedule(operations: list[Operation], asked: Collection[Value]) -> list[Operation]:
    """Note on each operation the values that it is the last to touch."""
    last = {value: each for each in operations for value in (*each.outputs, *each.inputs)}
    for value, operation in last.items():
        if value not in asked:
            operation.frees.append(value)
    return operations
