"""The tuned plan: which nodes run together, in place, or on a kernel of our own."""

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
    Readers,
    adds_two,
    is_batch_norm,
    is_frozen_norm,
    is_relu,
    picks_pixels,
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
    nodes: Sequence[Node], kept: Collection[Value], *, own_kernels: bool, infers: bool
) -> list[Operation]:
    """`kept` values are fed or asked for, so nothing is fused across them."""
    readers = Readers(nodes, kept)
    packed = packed_signs.operations(nodes, readers) if own_kernels and infers else []
    taken = {node: operation for operation in packed for node in operation.nodes}

    def following(node: Node) -> Node | None:
        reader = readers.only(node)
        return None if reader in taken or (reader and reader.layer.detach) else reader

    for node in (node for node in nodes if node not in taken):
        fusion = _Fusion(node, following)
        if node.layer.detach:
            operation = plain(node)
        else:
            operation = fusion.on_kernels(infers=infers) if own_kernels else fusion.by_libraries()
        taken.update(dict.fromkeys(operation.nodes, operation))
    # An operation runs where its last node stood, when all of its inputs exist.
    return [taken[node] for node in nodes if taken[node].nodes[-1] is node]


class _Fusion:
    """Gathers the nodes behind one that can run with it."""

    def __init__(self, first: Node, following: Callable[[Node], Node | None]) -> None:
        self._first, self._nodes, self._following = first, [first], following

    def by_libraries(self) -> Operation:
        first = self._first
        if is_batch_norm(first):
            return self._operation(self._normed().library_batch_norm, "torch")
        if type(first.layer) in (Conv, Dense, Add, MaxPool) and self._is_next(is_relu):
            return self._operation(self._ended(Chain(first)).plain, "torch, in place")
        return plain(first)

    def on_kernels(self, *, infers: bool) -> Operation:
        first, layer, is_large = self._first, self._first.layer, _has_large_map(self._first)
        if type(layer) is Conv and len(first.inputs) == 1:
            return self._conv(infers=infers)
        if is_batch_norm(first):
            chain, kernel = self._normed(), "fused batch norm" if is_large else "torch"
            if not infers or layer.acts_as == "train":
                return self._operation(chain.batch_norm, kernel)
            chain = replace(chain, pool=None if chain.add else self._take(picks_pixels))
            return replace(self._operation(None, kernel), prepare=chain.frozen_batch_norm)
        if picks_pixels(first) or (isinstance(layer, AvgPool) and _has_pixels(layer)):
            chain = Chain(first, slope=self._slope())
            return self._operation(chain.pooling, "fused pooling" if is_large else "torch")
        if type(layer) is Dense and not infers and _has_many_weights(first):
            return self._operation(Chain(first, slope=self._slope()).linear, "torch, reusing")
        if isinstance(layer, Lrn) and lrn.takes(layer):
            return self._operation(Chain(first).lrn, "fused LRN" if is_large else "torch")
        if isinstance(layer, Quantized) and layer.is_binary and _xnor_pays(first):
            return self._operation(partial(binary.binary, fast=xnor.product), "XNOR")
        return self.by_libraries()

    def _conv(self, *, infers: bool) -> Operation:
        chain, shape = Chain(self._first), self._first.inputs[0].shape
        geometry = chain.geometry(shape)
        kernel = geometry.method(shape, packed=infers).name if geometry else "torch"
        if not infers:
            return self._operation(self._ended(chain).conv, kernel)
        norm = self._take(is_frozen_norm)
        norms = tuple(filter(None, (norm, self._take(scales_channels))))
        chain = self._ended(replace(chain, norms=norms, add=self._take(adds_two)))
        return replace(self._operation(None, kernel), prepare=chain.frozen_conv)

    def _normed(self) -> Chain:
        """Batch norm, and of what may follow it: its scale, the sum with a shortcut, and ReLU."""
        first, layer = self._first, self._first.layer
        is_bare = isinstance(layer, BatchNorm) and not (layer.affine or layer.fixed_weight)
        norms = tuple(filter(None, (first, self._take(scales_channels) if is_bare else None)))
        return Chain(first, norms, self._take(adds_two), slope=self._slope())

    def _ended(self, chain: Chain) -> Chain:
        """With a ReLU and a max pooling, in either order."""
        slope, pool = self._slope(), self._take(picks_pixels)
        return replace(chain, pool=pool, slope=self._slope() if slope == 1 else slope)

    def _slope(self) -> float:
        relu = self._take(is_relu)
        return relu.layer.slope if relu and isinstance(relu.layer, Relu) else 1.0

    def _is_next(self, fits: Callable[[Node], bool]) -> Node | None:
        node = self._following(self._nodes[-1])
        return node if node and fits(node) else None

    def _take(self, fits: Callable[[Node], bool]) -> Node | None:
        if node := self._is_next(fits):
            self._nodes.append(node)
        return node

    def _operation(self, run: Callable[..., Any] | None, kernel: str) -> Operation:
        made = {value for node in self._nodes for value in node.outputs}
        inputs = tuple(value for node in self._nodes for value in node.inputs if value not in made)
        return Operation(tuple(self._nodes), inputs, self._nodes[-1].outputs, run, kernel)


def _xnor_pays(node: Node) -> bool:
    """For a pass that has to arrange the weights anew."""
    weight = node.slots["weight"].shape
    return xnor.pays(weight, math.prod(node.outputs[0].shape) / weight[0])


def _has_large_map(node: Node) -> bool:
    shape = node.inputs[0].shape if node.inputs else ()
    return len(shape) == 4 and math.prod(shape) >= tensors.LEAST_VALUES


def _has_many_weights(node: Node) -> bool:
    weight = node.slots.get("weight")
    return bool(weight and math.prod(weight.shape) >= dense.LEAST_WEIGHTS)


def _has_pixels(layer: AvgPool) -> bool:
    """Whether every window does."""
    return not layer.may_be_empty and all(map(int.__lt__, layer.end_pad, layer.kernel))
