"""A large dense layer on PyTorch, whose weight gradient reuses the previous step's memory."""

from typing import Any

import torch
from torch import Tensor

from netwright.engine.cpu.memory_pool import MemoryPool


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, memory: MemoryPool) -> Tensor:
    """Return `F.linear(x, weight, bias)`, whose weight gradient will come from a pool."""
    y: Tensor = _Linear.apply(x, weight, bias, memory)  # type: ignore[no-untyped-call]
    return y


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, memory: MemoryPool
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.memory = memory
        return torch.nn.functional.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_grad = ctx.needs_input_grad
        return (
            dy @ weight if needs_grad[0] else None,
            torch.mm(dy.T, x, out=ctx.memory.tensor(weight.shape)) if needs_grad[1] else None,
            dy.sum(0) if needs_grad[2] else None,
            None,
        )
