"""The tuned plan: which nodes run together, in place, or on a kernel of our own."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial

import torch.nn.functional as F
from torch import Tensor

from netwright.engine import binary_plan, fused, winograd, xnor
from netwright.engine.call import Call
from netwright.engine.ops import OPS, binary
from netwright.engine.plan import Operation, Readers, Stage, picks_pixels, plain
from netwright.spec.graph import Node, Value
from netwright.spec.layers import Layer
from netwright.spec.layers.activation import Relu
from netwright.spec.layers.arithmetic import Add, Scale
from netwright.spec.layers.binary import Quantized
from netwright.spec.layers.linear import Conv, Dense
from netwright.spec.layers.normalization import BatchNorm, Lrn
from netwright.spec.layers.pooling import MaxPool

_Following = Callable[[Node], Node | None]
"""Gives the node that may be fused behind another, if there is one."""


def tuned_operations(
    nodes: Sequence[Node], kept: Collection[Value], *, own_kernels: bool, infers: bool
) -> list[Operation]:
    """`kept` values are fed or asked for, so nothing is fused across them."""
    readers = Readers(nodes, kept)
    packed = binary_plan.operations(nodes, readers) if own_kernels and infers else []
    taken = {node: operation for operation in packed for node in operation.nodes}

    def following(node: Node) -> Node | None:
        reader = readers.only(node)
        return None if reader in taken or (reader and reader.layer.detach) else reader

    for node in nodes:
        if node not in taken:
            found = (
                rule(node, following, own_kernels, infers)
                for rule in _RULES
                if not node.layer.detach
            )
            operation = next(filter(None, found), None) or _alone(node, own_kernels)
            taken.update(dict.fromkeys(operation.nodes, operation))
    # An operation runs where its last node stood, when all of its inputs exist.
    return [taken[node] for node in nodes if taken[node].nodes[-1] is node]


def _alone(node: Node, own_kernels: bool) -> Operation:
    """A node on its best kernel."""
    operation, layer = plain(node), node.layer
    own_kernels = own_kernels and not layer.detach
    if own_kernels and isinstance(layer, Lrn) and not layer.within_channel:
        return replace(operation, run=fused.lrn, kernel="fused LRN")
    is_plain = type(layer) is Conv and len(node.inputs) == 1
    if (
        own_kernels
        and is_plain
        and isinstance(layer, Conv)
        and winograd.pays(layer, node.inputs[0].shape)
    ):
        return replace(operation, run=winograd.conv, kernel="Winograd")
    if own_kernels and isinstance(layer, Quantized) and layer.is_binary and _xnor_pays(node):
        return replace(operation, run=partial(binary.binary, fast=xnor.product), kernel="XNOR")
    return operation


def _xnor_pays(node: Node) -> bool:
    """For a pass that has to arrange the weights anew."""
    weight = node.slots["weight"].shape
    return xnor.pays(weight, math.prod(node.outputs[0].shape) / weight[0])


def _is_relu(node: Node | None) -> bool:
    return node is not None and isinstance(node.layer, Relu) and node.layer.slope == 0


def _scales_channels(node: Node) -> bool:
    layer = node.layer
    return isinstance(layer, Scale) and len(node.inputs) == layer.axis == layer.axes == 1


def _adds_two(node: Node) -> bool:
    return (
        isinstance(node.layer, Add)
        and len(node.inputs) == 2
        and not (node.layer.factors or node.layer.broadcast)
    )


def _batch_norm(
    node: Node, following: _Following, own_kernels: bool, infers: bool
) -> Operation | None:
    """Batch norm, and of what may follow it: its scale, the addition of a shortcut, and ReLU."""
    if not isinstance(node.layer, BatchNorm) or node.layer.axis != 1:
        return None
    nodes, inputs = [node], list(node.inputs)
    is_bare = not (node.layer.affine or node.layer.fixed_weight)
    if is_bare and (scale := following(node)) and _scales_channels(scale):
        nodes.append(scale)
    if (add := following(nodes[-1])) and _adds_two(add):
        inputs += [value for value in add.inputs if value not in nodes[-1].outputs]
        nodes.append(add)
    if (relu := following(nodes[-1])) and _is_relu(relu):
        nodes.append(relu)
    if own_kernels and infers and node.layer.acts_as != "train":
        return _frozen_batch_norm(node.layer, nodes, inputs, following(nodes[-1]))
    function = fused.batch_norm if own_kernels else fused.library_batch_norm
    run = partial(function, relu=_is_relu(nodes[-1]))
    kernel = "fused batch norm" if own_kernels else "torch"
    return Operation(tuple(nodes), tuple(inputs), nodes[-1].outputs, run, kernel)


def _frozen_batch_norm(
    layer: BatchNorm, nodes: list[Node], inputs: list[Value], after: Node | None
) -> Operation:
    """A max pooling that follows can go first, and shrink the map, if every gain is positive."""
    pool = after if after and picks_pixels(after) and len(inputs) == 1 else None

    def prepare(stage: Stage) -> Callable[..., Tensor]:
        stored = {role: x for node in nodes for role, x in stage.stored(node).items()}
        norm = fused.FrozenBatchNorm(layer, stored, relu=_is_relu(nodes[-1]))
        if pool is None:
            return norm
        pooled = partial(stage.formula, pool)
        return (lambda x: norm(pooled(x))) if norm.keeps_order else (lambda x: pooled(norm(x)))

    whole = (*nodes, pool) if pool else tuple(nodes)
    return Operation(whole, tuple(inputs), whole[-1].outputs, None, "fused batch norm", prepare)


def _relu_in_place(
    node: Node, following: _Following, own_kernels: bool, infers: bool
) -> Operation | None:
    """ReLU overwrites an output that its maker's gradient does not need.

    It commutes with max pooling, so where that follows, it waits and works on the smaller map.
    """
    relu = following(node)
    if type(node.layer) not in (Conv, Dense, Add, MaxPool) or not relu:
        return None
    if not isinstance(relu.layer, Relu) or relu.layer.slope < 0:
        return None
    slope, first = relu.layer.slope, _alone(node, own_kernels)
    pool = after if (after := following(relu)) and picks_pixels(after) else None

    def run(layer: Layer, call: Call, *inputs: Tensor, **stored: Tensor) -> Tensor:
        assert first.run
        y = first.run(layer, call, *inputs, **stored)
        y = OPS[MaxPool](pool.layer, call, y) if pool else y
        assert isinstance(y, Tensor)
        return F.leaky_relu_(y, slope) if slope else y.relu_()

    nodes = (node, relu, pool) if pool else (node, relu)
    return Operation(nodes, node.inputs, nodes[-1].outputs, run, f"{first.kernel}, in place")


_RULES = (_batch_norm, _relu_in_place)
