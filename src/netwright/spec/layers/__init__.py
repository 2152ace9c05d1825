"""The kinds of layer, a file per family: their options, shapes and stored tensors."""

from netwright.spec.layers import (
    activation,
    linear,
    normalization,
    plugin,
    pooling,
    random,
    routing,
    scoring,
)
from netwright.spec.layers.base import KINDS, Layer

FAMILIES = (linear, pooling, normalization, activation, routing, random, scoring, plugin)

__all__ = ["FAMILIES", "KINDS", "Layer"]
