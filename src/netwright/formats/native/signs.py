"""Storing 1-bit weights at one bit each. Only each latent weight's distance from 0 is lost."""

import math

import numpy as np

from netwright.formats.stored import Layout
from netwright.spec.layers.binary import Quantized
from netwright.spec.types import Array, Arrays, Shape

SIZES_PREFIX = "@sizes/"
"""The prefix of the tensors that hold each filter's mean magnitude, from which scales come."""


def packed(arrays: Arrays, layout: Layout) -> tuple[Arrays, dict[str, Shape]]:
    """Return the arrays with those that only 1-bit layers use packed, and the shapes of these."""
    scales: dict[str, set[tuple[str, int] | None]] = {}
    for node in layout.nodes.values():
        for role, name in node.params.items():
            layer = node.layer
            users = scales.setdefault(name, set())
            if isinstance(layer, Quantized) and layer.weight_bits == 1 and role == "weight":
                users.add((layer.scale, layer.zero_sign))
            else:
                users.add(None)
    result = dict(arrays)
    shapes = {}
    for name, (rule, *others) in scales.items():
        if rule and not others and np.isfinite(weight := arrays[name]).all():
            scale, zero_sign = rule
            sizes = abs(weight).reshape(len(weight), -1).astype(np.float64)
            means = np.full(len(weight), sizes.mean()) if scale == "tensor" else sizes.mean(1)
            is_positive = weight >= 0 if zero_sign > 0 else weight > 0
            result[name] = np.packbits(is_positive, bitorder="little")
            result[SIZES_PREFIX + name] = means.astype(np.float32)
            shapes[name] = weight.shape
    return result, shapes


def unpacked(bits: Array, sizes: Array, shape: Shape) -> Array:
    """Return the weight that packed signs and magnitudes stand for.

    Raises ValueError if they do not agree with the shape.
    """
    if bits.size != math.ceil(math.prod(shape) / 8):
        raise ValueError(f"{bits.size} bytes are no bits of the shape {shape}")
    signs = (
        2 * np.unpackbits(bits, count=math.prod(shape), bitorder="little").astype(np.float32) - 1
    )
    weight: Array = (signs.reshape(len(sizes), -1) * sizes[:, None]).reshape(shape)
    return weight
