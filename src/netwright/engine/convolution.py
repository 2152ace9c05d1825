"""A convolution whose backward pass can use other operands, and which can run without cuDNN."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from netwright.engine import flags
from netwright.spec.layers.linear import Window
from netwright.spec.types import Shape


class Operands(NamedTuple):
    """A convolution's input and weight, and the value that pads the input."""

    x: Tensor
    weight: Tensor
    pad_value: int = 0

    def padded(self, window: Window) -> tuple[Tensor, tuple[int, ...]]:
        """Return the input with any non-zero padding, and the zero padding still to be added."""
        if not self.pad_value or not any(window.pad):
            return self.x, window.pad
        margins = [pad for pad in reversed(window.pad) for _ in range(2)]
        return F.pad(self.x, margins, value=self.pad_value), (0,) * len(window.pad)


def subsampled(x: Tensor, weight: Tensor, stride: Shape, pad: Shape) -> tuple[Tensor, Shape]:
    """Return an input and a stride that give the same convolution, and a correct weight gradient.

    On a CPU, oneDNN corrupts memory in the weight gradient of a strided 1x1 convolution of few
    channels, if either operand is channels-last. So that one gets just the pixels that it reads.
    """
    if not x.is_cpu or max(weight.shape[2:]) > 1 or max(stride) == 1 or any(pad):
        return x, stride
    pixels = tuple(slice(None, None, step) for step in (1, 1, *stride))
    return x[pixels], (1,) * len(stride)


def convolve(
    forward: Operands,
    backward: Operands,
    window: Window,
    groups: int,
    *,
    cudnn: bool,
    known: Tensor | None = None,
) -> Tensor:
    """Convolve the `forward` operands, with gradients computed from the `backward` ones.

    If the result is `known` already, the forward pass just returns it.
    """
    arguments = *forward, backward, window, groups, cudnn or forward.x.is_cpu, known
    y: Tensor = _Convolution.apply(*arguments)  # type: ignore[no-untyped-call]
    return y


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        pad_value: int,
        backward: Operands,
        window: Window,
        groups: int,
        cudnn: bool,
        known: Tensor | None,
    ) -> Tensor:
        ctx.options = backward, window, groups, cudnn
        if known is not None:
            return known.detach()
        x, pad = Operands(x, weight, pad_value).padded(window)
        zeros = [0] * len(window.pad)
        with flags.cudnn(allowed=cudnn):
            return torch.convolution(
                x, weight, None, window.stride, pad, window.dilation, False, zeros, groups
            )

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        operands, window, groups, cudnn = ctx.options
        gradients = [None] * 8
        weight = operands.weight
        if len(weight) == 1:  # its first stride may be anything, which PyTorch's CPU code refuses
            weight = weight.clone(memory_format=torch.contiguous_format)

        def gradient(index: int, x: Tensor, stride: Shape, pad: Shape) -> Any:
            options = None, stride, pad, window.dilation, False, [0] * len(pad), groups
            mask = [index == 0, index == 1, False]
            with flags.cudnn(allowed=cudnn):
                return torch.ops.aten.convolution_backward(dy, x, weight, *options, mask)[index]

        if ctx.needs_input_grad[0]:
            gradients[0] = gradient(0, operands.x, window.stride, window.pad)
        if ctx.needs_input_grad[1]:
            x, pad = operands.padded(window)
            gradients[1] = gradient(1, *subsampled(x, weight, window.stride, pad), pad)
        return tuple(gradients)
