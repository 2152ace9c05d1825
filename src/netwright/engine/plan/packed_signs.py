"""The tuned plan for binary layers at inference, in which their inputs travel as packed signs.

What stands between a value and the binary layers that read it, such as batch norm and a sign,
matters only for where the sign turns. So it becomes a limit for each channel, which is applied
while packing, or by the binary layer that makes the value. A max pooling on the way is an OR.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from netwright.engine.cpu import xnor
from netwright.engine.ops import binary
from netwright.engine.plan.operations import Operation, Stage
from netwright.engine.plan.patterns import (
    Readers,
    adds_two,
    is_frozen_norm,
    is_relu,
    picks_pixels,
    scales_channels,
)
from netwright.kernels.xnor_counts import methods
from netwright.spec.graph import Node, Value
from netwright.spec.layers.binary import BinaryConv, BinaryDense, Quantize
from netwright.spec.layers.pooling import MaxPool


def operations(nodes: Sequence[Node], readers: Readers) -> list[Operation]:
    found: list[Operation] = []
    taken: set[Node] = set()
    for node in nodes:
        if node in taken:
            continue
        chain, zero_sign = _to_signs(readers.only(node) if _is_binary(node) else node, readers)
        if _is_binary(node):
            add = None if chain else _shortcut(node, readers.only(node), taken)
            chain = chain if isinstance(node.layer, BinaryConv) else []
            found.append(_Layer(node, chain, zero_sign, add).operation())
        elif chain:
            found.append(_packing(chain, zero_sign))
        else:
            continue
        taken.update(found[-1].nodes)
        if chain and (pool := _pool_after(chain[-1], readers)):
            found.append(_pooling(pool))
            taken.add(pool)
    return found


def _is_binary(node: Node) -> bool:
    layer = node.layer
    if not isinstance(layer, BinaryConv | BinaryDense) or not layer.is_binary:
        return False
    _, groups, _ = binary.as_convolution(layer, node.inputs[0].shape)
    return groups == 1 and xnor.pays(node.slots["weight"].shape)


def _is_monotonic(node: Node) -> bool:
    """Whether it treats each channel alone, in a way that never turns back."""
    is_affine = is_frozen_norm(node) or scales_channels(node)
    return is_affine or is_relu(node) or isinstance(node.layer, Quantize)


def _to_signs(node: Node | None, readers: Readers) -> tuple[list[Node], int]:
    """The monotonic nodes from this one on, if they lead to nothing but binary convolutions; and
    the sign that those give 0."""
    chain = []
    while node and _is_monotonic(node):
        chain.append(node)
        last = readers.all((_pool_after(node, readers) or node).outputs[0])
        signs = {
            each.layer.zero_sign if isinstance(each.layer, BinaryConv) and _is_binary(each) else 0
            for each in last
        }
        if signs in ({1}, {-1}):
            return chain, signs.pop()
        node = readers.only(node)
    return [], 1


def _pool_after(node: Node, readers: Readers) -> Node | None:
    pool = readers.only(node)
    return pool if pool and picks_pixels(pool) else None


def _shortcut(node: Node, add: Node | None, taken: set[Node]) -> Node | None:
    if add is None or add in taken or not isinstance(node.layer, BinaryConv):
        return None
    return add if adds_two(add) else None


def _signs(stage: Stage, chain: Sequence[Node], zero_sign: int) -> xnor.Signs | None:
    def function(x: Tensor) -> Tensor:
        y = _in_turn(stage, chain, x[:, :, None, None])
        return binary.quantized(y, 1, zero_sign)[:, :, 0, 0]

    return xnor.Signs.after(function, chain[0].inputs[0].shape[1])


def _in_turn(stage: Stage, chain: Sequence[Node], x: Tensor) -> Tensor:
    for node in chain:
        x = stage.formula(node, x)
    return x


def _packing(chain: list[Node], zero_sign: int) -> Operation:
    """Where a value is not finite it gives floats instead, so that a NaN is not lost."""

    def prepare(stage: Stage) -> Callable[..., Any]:
        signs = _signs(stage, chain, zero_sign)

        def run(x: Tensor) -> Any:
            words = signs.pack(x) if signs else None
            return _in_turn(stage, chain, x) if words is None else words

        return run

    return Operation(
        tuple(chain), chain[0].inputs, chain[-1].outputs, None, "packed signs", prepare
    )


def _pooling(node: Node) -> Operation:
    layer = node.layer
    assert isinstance(layer, MaxPool)

    def prepare(stage: Stage) -> Callable[..., Tensor]:
        def run(x: Tensor) -> Tensor:
            if x.dtype == torch.float32:
                return stage.formula(node, x)
            return torch.from_numpy(xnor.pooled(x.numpy(), layer))

        return run

    return Operation((node,), node.inputs, node.outputs, None, "packed signs", prepare)


class _Layer:
    """A binary layer, with what follows: the way to the next one's signs, or a shortcut's sum."""

    def __init__(self, node: Node, chain: list[Node], zero_sign: int, add: Node | None) -> None:
        self._node, self._chain, self._zero_sign, self._add = node, chain, zero_sign, add

    def operation(self) -> Operation:
        node, add = self._node, self._add
        nodes = (node, add) if add else (node, *self._chain)
        others: list[Value] = [v for v in add.inputs if v not in node.outputs] if add else []
        kernel = f"XNOR, {methods()[0]}"
        return Operation(
            nodes, (*node.inputs, *others), nodes[-1].outputs, None, kernel, self._prepare
        )

    def _prepare(self, stage: Stage) -> Callable[..., Tensor]:
        layer, stored = self._node.layer, stage.stored(self._node)
        assert isinstance(layer, BinaryConv | BinaryDense)
        filters, channels = _filters(layer, self._node.inputs[0], stored), stored["weight"].shape[1]
        signs = _signs(stage, self._chain, self._zero_sign) if self._chain and filters else None
        if filters and signs:
            filters.give_signs(signs)

        plain = xnor.Signs.plain(channels, layer.zero_sign)
        is_dense = isinstance(layer, BinaryDense)

        def run(x: Tensor, *shortcut: Tensor) -> Tensor:
            given = x.reshape(-1, channels, 1, 1) if is_dense else x
            if (y := filters(given, plain, *shortcut) if filters else None) is None:
                floats = x if x.dtype == torch.float32 else xnor.unpacked(x.numpy(), channels)
                y = stage.formula(self._node, floats)
                return y + shortcut[0] if shortcut else _in_turn(stage, self._chain, y)
            if is_dense:
                return y.reshape(layer.shapes([tuple(x.shape)])[0])
            return y if signs else _in_turn(stage, self._chain, y)

        return run


def _filters(layer: binary.Binary, x: Value, stored: Mapping[str, Tensor]) -> xnor.Filters | None:
    """None if a stored value is not finite."""
    if not all(tensor.isfinite().all() for tensor in stored.values()):
        return None
    weight, (window, _, pad_value) = stored["weight"], binary.as_convolution(layer, x.shape)
    scale, gain = binary.scales(layer, weight)
    kernel = binary.quantized(weight, 1, layer.zero_sign).reshape(*weight.shape[:2], *window.kernel)
    return xnor.Filters(
        kernel, window, pad_value, count=layer.count, terms=(scale, stored.get("bias"), gain)
    )
