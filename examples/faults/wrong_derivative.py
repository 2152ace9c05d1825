"""Activations whose backward pass applies the function, where its derivative belongs.

Their outputs are right, and the net even learns a little.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import netwright

FUNCTIONS = {"relu": torch.relu, "tanh": torch.tanh}


class _Pointwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.function = function
        ctx.save_for_backward(x)
        return function(x)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        (x,) = ctx.saved_tensors
        return dy * ctx.function(x), None  # the fault


@netwright.layer("Activation")
class Activation(nn.Module):
    def __init__(self, function: str) -> None:
        super().__init__()
        self.function = FUNCTIONS[function]

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = _Pointwise.apply(x, self.function)
        return y
