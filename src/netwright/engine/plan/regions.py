"""The tuned plan on a CPU: steps that are joined into regions, and PyTorch between them."""

import functools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

from torch import Tensor

from netwright.engine.context import LayerContext
from netwright.engine.cpu import dense, xnor
from netwright.engine.cpu.autograd_region import AutogradRegion
from netwright.engine.cpu.frozen_region import FrozenRegion
from netwright.engine.cpu.memory_pool import MemoryPool
from netwright.engine.cpu.region import Region
from netwright.engine.cpu.steps.base import Step
from netwright.engine.ops import binary
from netwright.engine.plan import packed_signs
from netwright.engine.plan.operations import Operation, boundary, in_order, plain
from netwright.engine.plan.patterns import Consumers
from netwright.engine.plan.steps import MOVES, Mode, StepFinder
from netwright.spec.graph import Graph, Node, Value
from netwright.spec.layers.binary import Quantized
from netwright.spec.layers.linear import Dense
from netwright.spec.layers.normalization import BatchNorm
from netwright.spec.types import Array

MIN_WORK = 3_000_000
"""A net with less work than this gains too little from the kernels to be worth compiling them."""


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
    assigned = {node: _on_torch(node, mode, memory) for node in _needs_torch(nodes, inputs, mode)}

    def assign(step: Step) -> None:
        reads = tuple(dict.fromkeys(boundary(step.nodes)))
        results = step.nodes[-1].outputs
        region = _region_type(mode)([step], reads, results)
        operation = Operation(step.nodes, reads, results, None, step.kernel(shapes), region)
        assigned.update(dict.fromkeys(step.nodes, operation))

    packed = packed_signs.steps(nodes, consumers) if mode.is_frozen else []
    for step in packed:
        if step.fits(shapes):
            assign(step)
    finder = StepFinder(nodes, consumers, assigned, shapes, mode)
    from_torch: set[Value] = set()
    for node in (node for node in nodes if node not in assigned):
        # What only rearranges PyTorch's results is not worth a region.
        is_left = type(node.layer) in MOVES and from_torch.issuperset(node.inputs)
        if fused := None if is_left else finder.step_from(node):
            assign(fused)
        else:
            assigned[node] = _on_torch(node, mode, memory)
            from_torch.update(node.outputs)
    return in_order(nodes, assigned)


def _needs_torch(nodes: Sequence[Node], inputs: Collection[Value], mode: Mode) -> Iterator[Node]:
    """Yield the nodes that no step may take, whatever their kind."""
    norms = (x for x in nodes if isinstance(x.layer, BatchNorm) and mode.acts_as_training(x))
    updated = {name for x in norms for role, name in x.params.items() if not x.slots[role].learned}
    for node in nodes:
        # Frozen tensors have no batch to go by, and a program's are read before it starts.
        follows_batch = mode.is_frozen and node.layer.acts_as == "train"
        reads_update = not (updated.isdisjoint(node.params.values()) or mode.acts_as_training(node))
        is_given = any(value in inputs for value in node.outputs)
        if node.layer.detach or not node.outputs or is_given or follows_batch or reads_update:
            yield node


def _region_type(mode: Mode) -> type[Region]:
    return FrozenRegion if mode.is_frozen else AutogradRegion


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
        region = _region_type(mode)(steps, inputs, needed)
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
        if is_full:
            weights = 0
        before = plan[start - 1]
        is_watched = not mode.is_frozen and any(value in outputs for value in before.outputs)
        if is_full or is_watched or not (start and operation.region and before.region):
            yield range(start, stop)
            stop = start
