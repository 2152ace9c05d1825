"""Which layers fuse into one step on the CPU kernels."""

from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

from netwright.engine.cpu import formulas
from netwright.engine.cpu.steps import moves
from netwright.engine.cpu.steps.base import Shapes, Step
from netwright.engine.cpu.steps.chain import Chain
from netwright.engine.cpu.steps.convolution import Convolution
from netwright.engine.cpu.steps.head import Head
from netwright.engine.cpu.steps.lrn import ResponseNorm
from netwright.engine.cpu.steps.pipeline import Pipeline
from netwright.engine.cpu.steps.pooling import GlobalAverage, Pooling
from netwright.engine.cpu.steps.softmax import ChannelSoftmax
from netwright.engine.plan.patterns import Consumers, Run, is_batch_norm, scales_channels
from netwright.spec.graph import Node
from netwright.spec.layers import Layer
from netwright.spec.layers.activation import Softmax
from netwright.spec.layers.linear import Conv
from netwright.spec.layers.random import Dropout
from netwright.spec.layers.reshaping import Flatten, Narrow, Reshape, Shuffle, Upsample
from netwright.spec.layers.routing import Concat, Identity, Slice

_LONGEST_CHAIN = 16
"""A kernel has a copy of its epilogue for each register of its tile."""
MOVES: dict[type[Layer], Callable[[Node], Step]] = {
    Identity: moves.Alias,
    Flatten: moves.Flattening,
    Reshape: moves.Flattening,
    Concat: moves.Concatenation,
    Slice: moves.ChannelSlices,
    Narrow: moves.ChannelSlices,
    Shuffle: moves.ChannelShuffle,
    Upsample: moves.Upsampling,
}


class Mode(NamedTuple):
    """What a plan is made for."""

    training: bool
    is_frozen: bool
    """Whether it is for inference, with no gradients and with weights that do not change."""
    bucket_size: int | None
    """The weights after which a region ends, so that their gradients can be sent meanwhile."""

    def acts_as_training(self, node: Node) -> bool:
        return self.training if node.layer.acts_as is None else node.layer.acts_as == "train"


INFERENCE = Mode(training=False, is_frozen=True, bucket_size=None)


class StepFinder:
    """Finds the step that starts at a node, among the nodes that are not `taken` yet."""

    def __init__(
        self,
        nodes: Sequence[Node],
        consumers: Consumers,
        taken: Container[Node],
        shapes: Shapes,
        mode: Mode,
    ) -> None:
        self._positions = {node: position for position, node in enumerate(nodes)}
        self._consumers = consumers
        self._taken = taken
        self._shapes = shapes
        self._mode = mode

    def step_from(self, node: Node) -> Step | None:
        steps = [self._single_step(node)]
        while self._mode.is_frozen and (following := self._next_in_pipeline(steps[-1])):
            steps.append(following)
        return Pipeline([x for x in steps if isinstance(x, Chain)]) if steps[1:] else steps[0]

    def _next_in_pipeline(self, step: Step | None) -> Step | None:
        shapes = self._shapes
        if not (step and Pipeline.takes(step, shapes) and Pipeline.pays_after(step, shapes)):
            return None
        node = Run(step.nodes[-1], self._consumers, self._taken).peek(Convolution.takes)
        following = self._single_step(node) if node else None
        return following if Pipeline.takes(following, shapes) else None

    def _single_step(self, node: Node) -> Step | None:
        step: Step | None
        if isinstance(node.layer, Softmax) and self._mode.is_frozen:
            step = ChannelSoftmax(node)
        elif isinstance(node.layer, Dropout) and not self._mode.acts_as_training(node):
            step = moves.Alias(node)
        elif move := MOVES.get(type(node.layer)):
            step = move(node)
        else:
            step = ResponseNorm(node) if ResponseNorm.takes(node) else self._chain(node)
        return step if step and step.fits(self._shapes) else None

    def _chain(self, first: Node) -> Chain | None:
        run = Run(first, self._consumers, self._taken)
        head = self._head(run)
        start = len(run.nodes) if head else 0
        if isinstance(head, Convolution):
            run.take(self._uses_batch)
        has_norm = self._uses_batch(run.nodes[-1])
        if has_norm:
            run.take_scale()
        elif not (head or self._is_elementwise(first)):
            return None
        norm = tuple(run.nodes[start:]) if has_norm else ()
        return Chain(head, norm, (*run.nodes[start + len(norm) :], *self._tail(run.nodes[-1])))

    def _head(self, run: Run) -> Head | None:
        (first,) = run.nodes
        if Convolution.takes(first):
            if self._mode.is_frozen and type(first.layer) is Conv:
                run.take(is_batch_norm)
                run.take(scales_channels)
            return Convolution(first, tuple(run.nodes[1:]), frozen=self._mode.is_frozen)
        return next((kind(first) for kind in (Pooling, GlobalAverage) if kind.takes(first)), None)

    def _tail(self, last: Node) -> list[Node]:
        """Return the most element-wise nodes after this one that leave only one value to store.

        They may branch and join again, as `x * sigmoid(x)` does.
        """
        shape = last.outputs[0].shape
        tail: list[Node] = []
        length = 0
        values = [last.outputs[0]]
        while len(tail) < _LONGEST_CHAIN and self._consumers.all(values[-1]):
            readers = [x for value in values for x in self._consumers.all(value) if x not in tail]
            node = min(readers, key=self._positions.__getitem__)
            if node in self._taken or not self._is_elementwise(node):
                break
            if node.outputs[0].shape != shape:
                break
            tail.append(node)
            length = len(tail) if set(readers) == {node} else length
            values.append(node.outputs[0])
        return tail[:length]

    def _is_elementwise(self, node: Node) -> bool:
        if not node.outputs or self._uses_batch(node):
            return False
        return formulas.has_formula(node, [x.shape for x in node.inputs], node.outputs[0].shape)

    def _uses_batch(self, node: Node) -> bool:
        return is_batch_norm(node) and self._mode.acts_as_training(node)
