"""A plan: the operations that lead from some values of a graph to others."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from netwright.engine.call import Call
from netwright.engine.ops import OPS
from netwright.spec.graph import Node, Value
from netwright.spec.layers import Layer


@dataclass
class Operation:
    """One or more nodes that run as a whole."""

    nodes: tuple[Node, ...]
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    run: Callable[..., Tensor | Sequence[Tensor]]
    """Takes the first node's layer and call, the inputs, and the nodes' stored tensors."""
    kernel: str = "torch"
    frees: list[Value] = field(default_factory=list)
    """The values that nothing needs once it has run."""


def plain(node: Node) -> Operation:
    formula, detached = OPS[type(node.layer)], node.layer.detach

    def run(
        layer: Layer, call: Call, /, *inputs: Tensor, **stored: Tensor
    ) -> Tensor | Sequence[Tensor]:
        cut = (x.detach() if position in detached else x for position, x in enumerate(inputs))
        return formula(layer, call, *cut, **stored)

    return Operation((node,), node.inputs, node.outputs, run if detached else formula)


class Readers:
    """Who reads each value, among the nodes that are to run."""

    def __init__(self, nodes: Sequence[Node], kept: Collection[Value]) -> None:
        self._kept = kept
        self._readers: dict[Value, list[Node]] = defaultdict(list)
        for node in nodes:
            for value in node.inputs:
                self._readers[value].append(node)

    def only(self, node: Node) -> Node | None:
        """The sole reader of a node's sole output, if the caller has no use for that output."""
        if len(node.outputs) != 1 or node.outputs[0] in self._kept:
            return None
        readers = self._readers[node.outputs[0]]
        return readers[0] if len(readers) == 1 else None


def schedule(operations: list[Operation], asked: Collection[Value]) -> list[Operation]:
    """Note on each operation the values that it is the last to touch."""
    last = {value: each for each in operations for value in (*each.outputs, *each.inputs)}
    for value, operation in last.items():
        if value not in asked:
            operation.frees.append(value)
    return operations
