"""Operator fusion: which nodes run together, in place, or on the CPU kernels."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from netwright.engine.cpu import dense, lrn, tensors, xnor
from netwright.engine.ops import binary
from netwright.engine.plan import packed_signs
from netwright.engine.plan.chains import Chain
from netwright.engine.plan.operations import Operation, plain
from netwright.engine.plan.patterns import (
    Consumers,
    adds_two,
    is_batch_norm,
    is_frozen_norm,
    is_plain_max_pool,
    is_relu,
    scales_channels,
)
from netwright.spec.graph import Node, Value
from netwright.spec.layers.activation import Relu
from netwright.spec.layers.arithmetic import Add
from netwright.spec.layers.binary import Quantized
from netwright.spec.layers.linear import Conv, Dense
from netwright.spec.layers.normalization import BatchNorm, Lrn
from netwright.spec.layers.pooling import AvgPool, MaxPool


def tuned_operations(
    nodes: Sequence[Node], kept: Collection[Value], *, own_kernels: bool, inference: bool
) -> list[Operation]:
    """Return the tuned plan for these nodes, in execution order.

    The `kept` values are the caller's inputs and outputs, so nothing is fused across them. With
    `own_kernels` the CPU kernels are used, and with `inference` no gradients are needed.
    """
    consumers = Consumers(nodes, kept)
    packed = packed_signs.operations(nodes, consumers) if own_kernels and inference else []
    assigned = {node: operation for operation in packed for node in operation.nodes}

    def following(node: Node) -> Node | None:
        consumer = consumers.only(node)
        return None if consumer in assigned or (consumer and consumer.layer.detach) else consumer

    for node in (node for node in nodes if node not in assigned):
        fusion = _Fusion(node, following)
        if node.layer.detach:
            operation = plain(node)
        else:
            operation = fusion.on_kernels(inference=inference) if own_kernels else fusion.on_torch()
        assigned.update(dict.fromkeys(operation.nodes, operation))
    # An operation runs where its last node stood, when all of its inputs exist.
    return [assigned[node] for node in nodes if assigned[node].nodes[-1] is node]


class _Fusion:
    """Collects the nodes behind a first one that can be fused with it."""

    def __init__(self, first: Node, following: Callable[[Node], Node | None]) -> None:
        self._first = first
        self._nodes = [first]
        self._following = following

    def on_torch(self) -> Operation:
        """Return the operation that starts at the first node, using PyTorch alone."""
        first = self._first
        if is_batch_norm(first):
            return self._operation(self._batch_norm_chain().library_batch_norm, "torch")
        if type(first.layer) in (Conv, Dense, Add, MaxPool) and self._peek(is_relu):
            return self._operation(self._with_relu_and_pool(Chain(first)).plain, "torch, in place")
        return plain(first)

    def on_kernels(self, *, inference: bool) -> Operation:
        """Return the operation that starts at the first node, on the CPU kernels if they pay."""
        first = self._first
        layer = self._first.layer
        is_large = _has_large_map(self._first)
        if type(layer) is Conv and len(first.inputs) == 1:
            return self._conv(inference=inference)
        if is_batch_norm(first):
            chain = self._batch_norm_chain()
            kernel = "fused batch norm" if is_large else "torch"
            if not inference or layer.acts_as == "train":
                return self._operation(chain.batch_norm, kernel)
            chain = replace(chain, pool=None if chain.add else self._take(is_plain_max_pool))
            return replace(self._operation(None, kernel), prepare=chain.frozen_batch_norm)
        if is_plain_max_pool(first) or (isinstance(layer, AvgPool) and _has_no_empty_window(layer)):
            chain = Chain(first, slope=self._take_relu())
            return self._operation(chain.pooling, "fused pooling" if is_large else "torch")
        if type(layer) is Dense and not inference and _has_many_weights(first):
            return self._operation(Chain(first, slope=self._take_relu()).linear, "torch, reusing")
        if isinstance(layer, Lrn) and lrn.supports(layer):
            return self._operation(Chain(first).lrn, "fused LRN" if is_large else "torch")
        if isinstance(layer, Quantized) and layer.is_binary and _xnor_pays(first):
            return self._operation(partial(binary.binary, fast=xnor.product), "XNOR")
        return self.on_torch()

    def _conv(self, *, inference: bool) -> Operation:
        chain = Chain(self._first)
        shape = self._first.inputs[0].shape
        geometry = chain.geometry(shape)
        kernel = geometry.method(shape, packed=inference).name if geometry else "torch"
        if not inference:
            return self._operation(self._with_relu_and_pool(chain).conv, kernel)
        norm = self._take(is_frozen_norm)
        norms = tuple(filter(None, (norm, self._take(scales_channels))))
        chain = self._with_relu_and_pool(replace(chain, norms=norms, add=self._take(adds_two)))
        return replace(self._operation(None, kernel), prepare=chain.frozen_conv)

    def _batch_norm_chain(self) -> Chain:
        """Take what may follow a batch norm: its scale, the addition of a shortcut, and a ReLU."""
        first = self._first
        layer = self._first.layer
        is_bare = isinstance(layer, BatchNorm) and not (layer.affine or layer.fixed_weight)
        norms = tuple(filter(None, (first, self._take(scales_channels) if is_bare else None)))
        return Chain(first, norms, self._take(adds_two), slope=self._take_relu())

    def _with_relu_and_pool(self, chain: Chain) -> Chain:
        """Extend a chain by a ReLU and a max pooling, in either order."""
        slope = self._take_relu()
        pool = self._take(is_plain_max_pool)
        return replace(chain, pool=pool, slope=self._take_relu() if slope == 1 else slope)

    def _take_relu(self) -> float:
        """Take a ReLU if one is next, and return its slope, or 1 if there is none."""
        relu = self._take(is_relu)
        return relu.layer.slope if relu and isinstance(relu.layer, Relu) else 1.0

    def _peek(self, fits: Callable[[Node], bool]) -> Node | None:
        node = self._following(self._nodes[-1])
        return node if node and fits(node) else None

    def _take(self, fits: Callable[[Node], bool]) -> Node | None:
        """Add the next node to the operation and return it, if it fits."""
        if node := self._peek(fits):
            self._nodes.append(node)
        return node

    def _operation(self, run: Callable[..., Any] | None, kernel: str) -> Operation:
        produced = {value for node in self._nodes for value in node.outputs}
        inputs = tuple(
            value for node in self._nodes for value in node.inputs if value not in produced
        )
        return Operation(tuple(self._nodes), inputs, self._nodes[-1].outputs, run, kernel)


def _xnor_pays(node: Node) -> bool:
    """Return whether the XNOR kernels pay in a pass that has to pack the weights anew."""
    weight = node.slots["weight"].shape
    return xnor.pays(weight, math.prod(node.outputs[0].shape) / weight[0])


def _has_large_map(node: Node) -> bool:
    shape = node.inputs[0].shape if node.inputs else ()
    return len(shape) == 4 and math.prod(shape) >= tensors.MIN_VALUES


def _has_many_weights(node: Node) -> bool:
    weight = node.slots.get("weight")
    return bool(weight and math.prod(weight.shape) >= dense.MIN_WEIGHTS)


def _has_no_empty_window(layer: AvgPool) -> bool:
    """Return whether every window of the pooling covers a pixel of the input."""
    return not layer.may_be_empty and all(map(int.__lt__, layer.end_pad, layer.kernel))
