"""The table from layer kinds to their formulas."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from torch import Tensor

from netwright.spec.layers import Layer

Op = Callable[..., Tensor | Sequence[Tensor]]
"""Takes the layer, its Call and its inputs, then its stored tensors as keywords, by role."""

OPS: dict[type[Layer], Op] = {}
F = TypeVar("F", bound=Op)


def op(kind: type[Layer]) -> Callable[[F], F]:
    def register(function: F) -> F:
        OPS[kind] = function
        return function

    return register
