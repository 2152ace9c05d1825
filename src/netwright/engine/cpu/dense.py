"""A large dense layer whose weight gradient reuses the memory of the previous step's.

Left to the allocator, the next forward pass would fragment that block, and the heap would have to
grow by another.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

from netwright.engine.cpu.tensors import aligned
from netwright.spec.types import Array

MIN_WEIGHTS = 2_000_000


class GradientBuffer:
    """Reusable memory for one tensor. It is handed out again only once nothing refers to it."""

    def __init__(self) -> None:
        self._free: list[Array] = []

    def like(self, x: Tensor) -> Tensor:
        """Return an uninitialised tensor shaped as `x`, whose shape must never change."""
        array = self._free.pop() if self._free else aligned(x.numel()).reshape(x.shape)
        lent = array.view()
        weakref.finalize(lent, self._free.append, array)
        return torch.from_numpy(lent)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, buffer: GradientBuffer) -> Tensor:
    """Return `F.linear(x, weight, bias)`, whose weight gradient will go into `buffer`."""
    y: Tensor = _Linear.apply(x, weight, bias, buffer)  # type: ignore[no-untyped-call]
    return y


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, buffer: GradientBuffer
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.buffer = buffer
        return torch.nn.functional.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_grad = ctx.needs_input_grad
        return (
            dy @ weight if needs_grad[0] else None,
            torch.mm(dy.T, x, out=ctx.buffer.like(weight)) if needs_grad[1] else None,
            dy.sum(0) if needs_grad[2] else None,
            None,
        )
