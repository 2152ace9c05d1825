"""What a step is, and what it can use of the engine."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from netwright.engine.context import PassContext
from netwright.engine.cpu.memory_pool import MemoryPool
from netwright.engine.cpu.tape import Key, Tape, is_map
from netwright.spec.graph import Node, Value
from netwright.spec.types import Shape

Shapes = Mapping[Value, Shape]


class Unfit(Exception):
    """Raised by `Step.freeze` if the kernels cannot give the right answer with these weights."""


class EngineView(Protocol):
    """What a region and its steps can use of the engine."""

    device: torch.device
    memory: MemoryPool

    def stored(self, node: Node, context: PassContext | None = None) -> dict[str, Tensor]: ...

    def formulas(
        self, nodes: Sequence[Node], values: dict[Value, Tensor], context: PassContext
    ) -> None:
        """Run some nodes by their reference formulas, and add their outputs to the values."""

    def frozen(self, region: object) -> dict[Hashable, Any]:
        """Return a region's own table for what holds until the weights change."""

    def formula(self, node: Node, *inputs: Tensor) -> Tensor:
        """Return a node's first output, by its reference formula at inference."""


class Step(ABC):
    """Nodes that run together on the kernels. Only the last one's outputs exist afterwards."""

    nodes: tuple[Node, ...]

    @abstractmethod
    def kernel(self, shapes: Shapes) -> str:
        """Return the name of the implementation, for reports."""

    def fits(self, shapes: Shapes) -> bool:
        """Return whether the kernels can run it on values of these shapes."""
        return all(is_map(shapes[x]) for node in self.nodes for x in (*node.inputs, *node.outputs))

    def tensors(self, engine: EngineView, context: PassContext) -> dict[Key, Tensor]:
        """Return the tensors that its launches read. Autograd takes their gradients further."""
        return {}

    def freeze(self, engine: EngineView) -> object:
        """Return what else it derives from weights that do not change. It may raise `Unfit`."""
        return None

    def place_inputs(self, tape: Tape) -> None:  # noqa: B027 (most steps have no wish)
        """Say where its inputs had best be written. Later steps have had their say."""

    @abstractmethod
    def record(self, tape: Tape) -> None:
        """Record the forward pass, and tell the tape how to record the backward pass."""


def keyed(node: Node, tensors: Mapping[str, Tensor]) -> dict[Key, Tensor]:
    return {(node, role): x for role, x in tensors.items()}
