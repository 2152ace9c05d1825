"""The table from layer kinds to their formulas."""

from collections.abc import Callable, Sequence

from torch import Tensor

from netwright.spec.layers import Layer
from netwright.spec.registry import Registry

Op = Callable[..., Tensor | Sequence[Tensor]]
"""A formula, called with the layer, its `LayerContext`, its inputs, and its tensors as keywords."""

OPS: Registry[type[Layer], Op] = Registry()
op = OPS.register
