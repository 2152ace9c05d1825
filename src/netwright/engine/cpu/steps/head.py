"""The layer at the head of a chain, whose kernel runs the rest of the chain as its epilogue."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from netwright.engine.context import PassContext
from netwright.engine.cpu.epilogue_plan import Producer
from netwright.engine.cpu.steps.base import EngineView, Shapes
from netwright.engine.cpu.tape import Key, Tape
from netwright.kernels.expressions import Expr
from netwright.kernels.feature_maps import FeatureMap
from netwright.spec.graph import Node


class Passes(NamedTuple):
    """How to record a head's passes on one tape."""

    forward: Producer
    output: Expr
    """The layer's output as an expression of the kernel's `RESULT`, such as that plus a bias."""
    backward: Callable[[FeatureMap], None]
    """Takes the gradient of the result."""


class Head(ABC):
    """A layer with one input, such as a convolution, and any that are folded into its weights."""

    nodes: tuple[Node, ...]

    @abstractmethod
    def kernel(self, shapes: Shapes) -> str:
        """Return the name of the implementation, for reports."""

    def fits(self, shapes: Shapes) -> bool:
        """Return whether its kernel can take feature maps of these shapes."""
        return True

    def tensors(self, engine: EngineView, context: PassContext) -> dict[Key, Tensor]:
        """Return the tensors that its launches read."""
        return {}

    @abstractmethod
    def passes(self, tape: Tape) -> Passes:
        """Return its passes, without recording either yet."""
