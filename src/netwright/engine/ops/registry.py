"""The table from layer kinds to their formulas."""

from collections.abc import Callable, Sequence

from torch import Tensor

from netwright.spec.layers import Layer
from netwright.spec.registry import Registry

Op = Callable[..., Tensor | Sequence[Tensor]]
"""Takes the layer, its Call and its inputs, then its stored tensors as keywords, by role."""

OPS: Registry[type[Layer], Op] = Registry()
op = OPS.register
