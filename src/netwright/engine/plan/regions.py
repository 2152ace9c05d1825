"""The tuned plan on a CPU: which layers fuse into steps, and which steps join into regions."""

import functools
import math
from collections.abc import Callable, Collection, Container, Iterator, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from netwright.engine.context import LayerContext
from netwright.engine.cpu import dense, formulas, xnor
from netwright.engine.cpu.memory_pool import MemoryPool
from netwright.engine.cpu.region import Region
from netwright.engine.cpu.steps import moves
from netwright.engine.cpu.steps.base import Shapes, Step
from netwright.engine.cpu.steps.chain import Chain
from netwright.engine.cpu.steps.convolution import Convolution
from netwright.engine.cpu.steps.head import Head
from netwright.engine.cpu.steps.lrn import ResponseNorm
from netwright.engine.cpu.steps.pipeline import Pipeline
from netwright.engine.cpu.steps.pooling import GlobalAverage, Pooling
from netwright.engine.cpu.steps.softmax import ChannelSoftmax
from netwright.engine.ops import binary
from netwright.engine.plan import packed_signs
from netwright.engine.plan.operations import Operation, boundary, plain
from netwright.engine.plan.patterns import Consumers, Run, is_batch_norm, scales_channels
from netwright.spec.graph import Graph, Node, Value
from netwright.spec.layers import Layer
from netwright.spec.layers.activation import Softmax
from netwright.spec.layers.binary import Quantized
from netwright.spec.layers.linear import Conv, Dense
from netwright.spec.layers.random import Dropout
from netwright.spec.layers.reshaping import Flatten, Narrow, Reshape, Shuffle, Upsample
from netwright.spec.layers.routing import Concat, Identity, Slice
from netwright.spec.types import Array

MIN_WORK = 3_000_000
"""A net with less work than this gains too little from the kernels to be worth compiling them."""
_LONGEST_CHAIN = 16
"""A kernel has a copy of its epilogue for each register of its tile."""
_MOVES: dict[type[Layer], Callable[[Node], Step]] = {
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


INFERENCE = Mode(training=False, is_frozen=True, bucket_size=None)


def pays(graph: Graph, inputs: Mapping[Value, Tensor | Array]) -> bool:
    """Return whether a net is worth the kernels, at its declared size or at that of its inputs."""
    growths = (math.prod(x.shape) / max(math.prod(v.shape), 1) for v, x in inputs.items())
    return graph.work >= MIN_WORK or graph.work * max(growths, default=1) >= MIN_WORK


def operations(
    nodes: Sequence[Node],
    inputs: Collection[Value],
    outputs: Collection[Value],
    mode: Mode,
    memory: MemoryPool,
) -> list[Operation]:
    """Return the plan in execution order, with one operation for each step."""
    consumers = Consumers(nodes, {*inputs, *outputs})
    shapes = {value: value.shape for node in nodes for value in (*node.inputs, *node.outputs)}
    assigned = {
        node: _on_torch(node, mode, memory)
        for node in nodes
        if node.layer.detach
        or not node.outputs
        or any(value in inputs for value in node.outputs)
        or (mode.is_frozen and node.layer.acts_as == "train")
    }

    def assign(step: Step) -> None:
        reads = tuple(dict.fromkeys(boundary(step.nodes)))
        results = step.nodes[-1].outputs
        region = Region([step], reads, results, is_frozen=mode.is_frozen)
        operation = Operation(step.nodes, reads, results, None, step.kernel(shapes), region)
        assigned.update(dict.fromkeys(step.nodes, operation))

    packed = packed_signs.steps(nodes, consumers) if mode.is_frozen else []
    for step in packed:
        if step.fits(shapes):
            assign(step)
    fusion = _Fusion(nodes, consumers, assigned, shapes, mode)
    from_torch: set[Value] = set()
    for node in (node for node in nodes if node not in assigned):
        # What only rearranges PyTorch's results is not worth a region.
        is_left = type(node.layer) in _MOVES and from_torch.issuperset(node.inputs)
        if fused := None if is_left else fusion.step_from(node):
            assign(fused)
        else:
            assigned[node] = _on_torch(node, mode, memory)
            from_torch.update(node.outputs)
    # An operation runs where its last node stood, when all of its inputs exist.
    return [assigned[node] for node in nodes if assigned[node].nodes[-1] is node]


class _Fusion:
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
        elif isinstance(node.layer, Dropout) and not self._acts_as_training(node):
            step = moves.Alias(node)
        elif move := _MOVES.get(type(node.layer)):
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
        return is_batch_norm(node) and self._acts_as_training(node)

    def _acts_as_training(self, node: Node) -> bool:
        acts_as = node.layer.acts_as
        return self._mode.training if acts_as is None else acts_as == "train"


def _on_torch(node: Node, mode: Mode, memory: MemoryPool) -> Operation:
    """Return the operation of a node that no step takes."""
    layer = node.layer
    run: Callable[..., Tensor]
    if layer.detach:
        return plain(node)
    if type(layer) is Dense and len(node.inputs) == 1 and not mode.is_frozen:
        run, kernel = functools.partial(_dense, memory), "torch, reusing"
    elif isinstance(layer, Quantized) and layer.is_binary and _xnor_pays(node):
        run, kernel = functools.partial(binary.binary, fast=xnor.product), "XNOR"
    else:
        return plain(node)
    return Operation((node,), node.inputs, node.outputs, run, kernel)


def _dense(
    memory: MemoryPool, layer: Dense, call: LayerContext, x: Tensor, **stored: Tensor
) -> Tensor:
    weight = stored["weight"].T if layer.transpose else stored["weight"]
    kept = layer.kept(x.shape)
    y = dense.linear(x.reshape(math.prod(kept), -1), weight, stored.get("bias"), memory)
    return y.reshape(*kept, -1)


def _xnor_pays(node: Node) -> bool:
    """Return whether the XNOR kernels pay in a pass that has to pack the weights anew."""
    weight = node.slots["weight"].shape
    return xnor.pays(weight, math.prod(node.outputs[0].shape) / weight[0])


def joined(plan: Sequence[Operation], outputs: Collection[Value], mode: Mode) -> list[Operation]:
    """Return the plan with each run of steps as one region."""
    plan = _steps_first(plan) if mode.is_frozen else plan
    last_reader = {value: index for index, each in enumerate(plan) for value in each.inputs}
    result = []
    for run in reversed(list(_runs(plan, outputs, mode))):
        members = [plan[index] for index in run]
        steps = [step for each in members if each.region for step in each.region.steps]
        if len(steps) < 2:
            result += members
            continue
        nodes = tuple(node for step in steps for node in step.nodes)
        inputs = tuple(dict.fromkeys(boundary(nodes)))
        made = (value for each in members for value in each.outputs)
        needed = tuple(x for x in made if x in outputs or last_reader.get(x, 0) >= run.stop)
        region = Region(steps, inputs, needed, is_frozen=mode.is_frozen)
        result.append(Operation(nodes, inputs, needed, None, "program", region))
    return result


def _steps_first(plan: Sequence[Operation]) -> list[Operation]:
    """Put PyTorch's operations off until a step needs one, so that they cut fewer regions."""
    ordered: list[Operation] = []
    waiting: list[Operation] = []
    for operation in plan:
        if operation.region and any(
            x in each.outputs for each in waiting for x in operation.inputs
        ):
            ordered += waiting
            waiting = []
        (ordered if operation.region else waiting).append(operation)
    return ordered + waiting


def _runs(plan: Sequence[Operation], outputs: Collection[Value], mode: Mode) -> Iterator[range]:
    """Yield the positions of the operations that run together, from the last to the first.

    Where there are gradients, a run ends at a value that the caller wants, so that autograd sees
    all of that value's gradient. It starts where the backward pass will have filled a bucket.
    """
    stop, weights = len(plan), 0
    for start, operation in reversed(list(enumerate(plan))):
        slots = (slot for node in operation.nodes for slot in node.slots.values())
        weights += sum(math.prod(slot.shape) for slot in slots if slot.learned)
        is_full = weights >= (mode.bucket_size or math.inf)
        weights *= not is_full
        before = plan[start - 1]
        is_watched = not mode.is_frozen and any(value in outputs for value in before.outputs)
        if is_full or is_watched or not (start and operation.region and before.region):
            yield range(start, stop)
            stop = start
