"""1-bit weights at one bit each. What is lost is only how far each real weight is from turning."""

import math

import numpy as np

from netwright.formats.stored import Layout
from netwright.spec.layers.binary import Quantized
from netwright.spec.types import Array, Arrays, Shape

SIZES_PREFIX = "@sizes/"
"""Marks the mean size of each filter's weights, which the layers' scales are made of."""


def packed(arrays: Arrays, layout: Layout) -> tuple[Arrays, dict[str, Shape]]:
    """The arrays, with bytes for those that only 1-bit layers use, and the shapes of these."""
    scales: dict[str, set[tuple[str, int] | None]] = {}
    for node in layout.nodes.values():
        for role, name in node.params.items():
            layer, users = node.layer, scales.setdefault(name, set())
            is_weight = role == "weight"
            users.add(
                (layer.scale, layer.zero_sign)
                if isinstance(layer, Quantized) and layer.weight_bits == 1 and is_weight
                else None
            )
    result, shapes = dict(arrays), {}
    for name, (rule, *others) in scales.items():
        if rule and not others and np.isfinite(weight := arrays[name]).all():
            scale, zero_sign = rule
            sizes = abs(weight).reshape(len(weight), -1).astype(np.float64)
            means = np.full(len(weight), sizes.mean()) if scale == "tensor" else sizes.mean(1)
            result[name] = np.packbits(
                weight >= 0 if zero_sign > 0 else weight > 0, bitorder="little"
            )
            result[SIZES_PREFIX + name], shapes[name] = means.astype(np.float32), weight.shape
    return result, shapes


def unpacked(bits: Array, sizes: Array, shape: Shape) -> Array:
    """Raises ValueError if the three do not agree."""
    if bits.size != math.ceil(math.prod(shape) / 8):
        raise ValueError(f"{bits.size} bytes are no bits of the shape {shape}")
    signs = (
        2 * np.unpackbits(bits, count=math.prod(shape), bitorder="little").astype(np.float32) - 1
    )
    weight: Array = (signs.reshape(len(sizes), -1) * sizes[:, None]).reshape(shape)
    return weight
