"""The tuned plan for binary layers at inference, in which their inputs travel as packed signs.

The layers between a value and the binary layers that read it, such as batch norm and a sign, matter
only for where the sign changes. So they fold into a threshold for each channel, which is applied
while packing, or by the binary layer that produces the value. A max pooling is then an OR.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from netwright.engine.cpu import xnor
from netwright.engine.ops import binary
from netwright.engine.plan.operations import Operation, Stage
from netwright.engine.plan.patterns import (
    Consumers,
    adds_two,
    is_frozen_norm,
    is_plain_max_pool,
    is_relu,
    scales_channels,
)
from netwright.kernels.xnor_counts import methods
from netwright.spec.graph import Node, Value
from netwright.spec.layers.binary import BinaryConv, BinaryDense, Quantize
from netwright.spec.layers.pooling import MaxPool


def operations(nodes: Sequence[Node], consumers: Consumers) -> list[Operation]:
    """Return the operations that produce or consume packed signs. Other nodes are left out."""
    plan: list[Operation] = []
    taken: set[Node] = set()
    for node in nodes:
        if node in taken:
            continue
        start = consumers.only(node) if _is_binary(node) else node
        chain, zero_sign = _chain_to_signs(start, consumers)
        if _is_binary(node):
            add = None if chain else _shortcut(node, consumers.only(node), taken)
            chain = chain if isinstance(node.layer, BinaryConv) else []
            plan.append(_BinaryLayer(node, chain, zero_sign, add).operation())
        elif chain:
            plan.append(_packing(chain, zero_sign))
        else:
            continue
        taken.update(plan[-1].nodes)
        if chain and (pool := _pool_after(chain[-1], consumers)):
            plan.append(_pooling(pool))
            taken.add(pool)
    return plan


def _is_binary(node: Node) -> bool:
    """Return whether the node is a binary layer that the XNOR kernels should run."""
    layer = node.layer
    if not isinstance(layer, BinaryConv | BinaryDense) or not layer.is_binary:
        return False
    _, groups, _ = binary.as_convolution(layer, node.inputs[0].shape)
    return groups == 1 and xnor.pays(node.slots["weight"].shape)


def _is_monotonic(node: Node) -> bool:
    """Return whether the node is a monotonic function of each channel."""
    is_affine = is_frozen_norm(node) or scales_channels(node)
    return is_affine or is_relu(node) or isinstance(node.layer, Quantize)


def _chain_to_signs(node: Node | None, consumers: Consumers) -> tuple[list[Node], int]:
    """Return the monotonic nodes from this one on, if they lead only to binary convolutions.

    Also return the sign that those convolutions give to 0.
    """
    chain = []
    while node and _is_monotonic(node):
        chain.append(node)
        users = consumers.all((_pool_after(node, consumers) or node).outputs[0])
        signs = {
            user.layer.zero_sign if isinstance(user.layer, BinaryConv) and _is_binary(user) else 0
            for user in users
        }
        if signs in ({1}, {-1}):
            return chain, signs.pop()
        node = consumers.only(node)
    return [], 1


def _pool_after(node: Node, consumers: Consumers) -> Node | None:
    pool = consumers.only(node)
    return pool if pool and is_plain_max_pool(pool) else None


def _shortcut(node: Node, add: Node | None, taken: set[Node]) -> Node | None:
    """Return `add` if it can be fused behind this binary layer."""
    if add is None or add in taken or not isinstance(node.layer, BinaryConv):
        return None
    return add if adds_two(add) else None


def _signs(stage: Stage, chain: Sequence[Node], zero_sign: int) -> xnor.Signs | None:
    """Fold a monotonic chain and a sign into thresholds, or return None if it gives a NaN."""

    def function(x: Tensor) -> Tensor:
        y = _run_chain(stage, chain, x[:, :, None, None])
        return binary.quantized(y, 1, zero_sign)[:, :, 0, 0]

    return xnor.Signs.after(function, chain[0].inputs[0].shape[1])


def _run_chain(stage: Stage, chain: Sequence[Node], x: Tensor) -> Tensor:
    for node in chain:
        x = stage.formula(node, x)
    return x


def _packing(chain: list[Node], zero_sign: int) -> Operation:
    """Return the operation that packs a chain's signs.

    If a value is not finite it gives floats instead, so that a NaN is not lost.
    """

    def prepare(stage: Stage) -> Callable[..., Any]:
        signs = _signs(stage, chain, zero_sign)

        def run(x: Tensor) -> Any:
            words = signs.pack(x) if signs else None
            return _run_chain(stage, chain, x) if words is None else words

        return run

    return Operation(
        tuple(chain), chain[0].inputs, chain[-1].outputs, None, "packed signs", prepare
    )


def _pooling(node: Node) -> Operation:
    """Return a max pooling that takes either packed signs or floats."""
    layer = node.layer
    assert isinstance(layer, MaxPool)

    def prepare(stage: Stage) -> Callable[..., Tensor]:
        def run(x: Tensor) -> Tensor:
            if x.dtype == torch.float32:
                return stage.formula(node, x)
            return torch.from_numpy(xnor.pooled(x.numpy(), layer))

        return run

    return Operation((node,), node.inputs, node.outputs, None, "packed signs", prepare)


class _BinaryLayer:
    """A binary layer, fused with the chain to the next one's signs or with a shortcut."""

    def __init__(self, node: Node, chain: list[Node], zero_sign: int, add: Node | None) -> None:
        self._node = node
        self._chain = chain
        self._zero_sign = zero_sign
        self._add = add

    def operation(self) -> Operation:
        node, add = self._node, self._add
        nodes = (node, add) if add else (node, *self._chain)
        others: list[Value] = [v for v in add.inputs if v not in node.outputs] if add else []
        kernel = f"XNOR, {methods()[0]}"
        return Operation(
            nodes, (*node.inputs, *others), nodes[-1].outputs, None, kernel, self._prepare
        )

    def _prepare(self, stage: Stage) -> Callable[..., Tensor]:
        layer = self._node.layer
        stored = stage.stored(self._node)
        assert isinstance(layer, BinaryConv | BinaryDense)
        filters = _filters(layer, self._node.inputs[0], stored)
        channels = stored["weight"].shape[1]
        signs = _signs(stage, self._chain, self._zero_sign) if self._chain and filters else None
        if filters and signs:
            filters.pack_output(signs)

        plain = xnor.Signs.plain(channels, layer.zero_sign)
        is_dense = isinstance(layer, BinaryDense)

        def run(x: Tensor, *shortcut: Tensor) -> Tensor:
            feature_map = x.reshape(-1, channels, 1, 1) if is_dense else x
            if (y := filters(feature_map, plain, *shortcut) if filters else None) is None:
                floats = x if x.dtype == torch.float32 else xnor.unpacked(x.numpy(), channels)
                y = stage.formula(self._node, floats)
                return y + shortcut[0] if shortcut else _run_chain(stage, self._chain, y)
            if is_dense:
                return y.reshape(layer.shapes([tuple(x.shape)])[0])
            return y if signs else _run_chain(stage, self._chain, y)

        return run


def _filters(layer: binary.Binary, x: Value, stored: Mapping[str, Tensor]) -> xnor.Filters | None:
    """Pack a binary layer's weights, or return None if one of its tensors is not finite."""
    if not all(tensor.isfinite().all() for tensor in stored.values()):
        return None
    weight = stored["weight"]
    window, _, pad_value = binary.as_convolution(layer, x.shape)
    scale, gain = binary.scales(layer, weight)
    kernel = binary.quantized(weight, 1, layer.zero_sign).reshape(*weight.shape[:2], *window.kernel)
    return xnor.Filters(
        kernel, window, pad_value, count=layer.count, terms=(scale, stored.get("bias"), gain)
    )
