"""What the tuned plans look for in a graph."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from netwright.spec.graph import Node, Value
from netwright.spec.layers.activation import Relu
from netwright.spec.layers.arithmetic import Add, Scale
from netwright.spec.layers.normalization import BatchNorm
from netwright.spec.layers.pooling import MaxPool


class Readers:
    """Who reads each value, among the nodes that are to run."""

    def __init__(self, nodes: Sequence[Node], kept: Collection[Value]) -> None:
        self._kept = kept
        self._readers: dict[Value, list[Node]] = defaultdict(list)
        for node in nodes:
            for value in node.inputs:
                self._readers[value].append(node)

    def all(self, value: Value) -> list[Node]:
        """None, if the caller has a use for the value."""
        return [] if value in self._kept else self._readers[value]

    def only(self, node: Node) -> Node | None:
        """The sole reader of a node's sole output, if the caller has no use for that output."""
        readers = self.all(node.outputs[0]) if len(node.outputs) == 1 else []
        return readers[0] if len(readers) == 1 else None


def is_batch_norm(node: Node) -> bool:
    return isinstance(node.layer, BatchNorm) and node.layer.axis == 1


def is_frozen_norm(node: Node) -> bool:
    """Whether it is a batch norm that uses its stored statistics at inference."""
    return is_batch_norm(node) and node.layer.acts_as != "train"


def is_relu(node: Node) -> bool:
    return isinstance(node.layer, Relu) and node.layer.slope >= 0


def scales_channels(node: Node) -> bool:
    layer = node.layer
    return isinstance(layer, Scale) and len(node.inputs) == layer.axis == layer.axes == 1


def adds_two(node: Node) -> bool:
    layer = node.layer
    is_plain = isinstance(layer, Add) and not (layer.factors or layer.broadcast)
    return is_plain and len(node.inputs) == 2


def picks_pixels(node: Node) -> bool:
    """Whether it is a max pooling that commutes with any rising function."""
    layer = node.layer
    return isinstance(layer, MaxPool) and len(node.outputs) == 1 and not layer.may_be_empty
