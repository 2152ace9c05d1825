"""The tuned plan for binary layers at inference, in which their inputs travel as packed signs.

The layers between a value and the binary layers that read it, such as batch norm and a sign, matter
only for where the sign changes. So they fold into a threshold for each channel, which is applied
while packing, or by the binary layer that produces the value. A max pooling is then an OR.
"""

from collections.abc import Sequence

from netwright.engine.cpu import xnor
from netwright.engine.cpu.steps.base import Step
from netwright.engine.cpu.steps.binary import BinaryLayer, Packing, SignPooling
from netwright.engine.cpu.steps.pooling import Pooling
from netwright.engine.ops import binary
from netwright.engine.plan.patterns import (
    Consumers,
    adds_two,
    is_frozen_norm,
    is_plain_max_pool,
    is_relu,
    scales_channels,
)
from netwright.spec.graph import Node
from netwright.spec.layers.binary import BinaryConv, BinaryDense, Quantize


def steps(nodes: Sequence[Node], consumers: Consumers) -> list[Step]:
    """Return the steps that produce or consume packed signs. Other nodes are left out."""
    plan: list[Step] = []
    taken: set[Node] = set()
    for node in nodes:
        if node in taken:
            continue
        start = consumers.only(node) if _is_binary(node) else node
        chain, zero_sign = _chain_to_signs(start, consumers)
        if _is_binary(node):
            add = None if chain else _shortcut(node, consumers.only(node), taken)
            chain = chain if isinstance(node.layer, BinaryConv) else []
            plan.append(BinaryLayer(node, chain, zero_sign, add))
        elif chain:
            plan.append(Packing(chain, zero_sign))
        else:
            continue
        taken.update(plan[-1].nodes)
        if chain and (pool := _pool_after(chain[-1], consumers)):
            plan.append(SignPooling(pool))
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
    return pool if pool and is_plain_max_pool(pool) and Pooling.takes(pool) else None


def _shortcut(node: Node, add: Node | None, taken: set[Node]) -> Node | None:
    """Return `add` if it can be fused behind this binary layer."""
    if add is None or add in taken or not isinstance(node.layer, BinaryConv):
        return None
    return add if adds_two(add) else None
