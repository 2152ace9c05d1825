"""A large dense layer, whose weights' gradient reuses the memory of the last one.

Left to the allocator, the next forward pass would cut that block up, and the heap would have to
grow by another.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

from netwright.engine.cpu.tensors import aligned
from netwright.spec.types import Array

LEAST_WEIGHTS = 2_000_000


class Spare:
    """Room for one tensor. It is lent again only when the last borrower is gone."""

    def __init__(self) -> None:
        self._free: list[Array] = []

    def like(self, x: Tensor) -> Tensor:
        room = self._free.pop() if self._free else aligned(x.numel()).reshape(x.shape)
        weakref.finalize(lent := room.view(), self._free.append, room)
        return torch.from_numpy(lent)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, spare: Spare) -> Tensor:
    y: Tensor = _Linear.apply(x, weight, bias, spare)  # type: ignore[no-untyped-call]
    return y


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, spare: Spare) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.spare = spare
        return torch.nn.functional.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), wanted = ctx.saved_tensors, ctx.needs_input_grad
        return (
            dy @ weight if wanted[0] else None,
            torch.mm(dy.T, x, out=ctx.spare.like(weight)) if wanted[1] else None,
            dy.sum(0) if wanted[2] else None,
            None,
        )
