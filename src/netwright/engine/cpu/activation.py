"""The backward pass of the bias and leaky ReLU that convolution and pooling fuse as an epilogue."""

import torch
from torch import Tensor

from netwright.engine.cpu.tensors import address, as_map, channels_last, new_map
from netwright.kernels import activation
from netwright.kernels.jit import round_up
from netwright.kernels.simd import LANES


def epilogue_backward(
    dy: Tensor, y: Tensor | None, slope: float, *, has_bias: bool
) -> tuple[Tensor, Tensor | None]:
    """Return the gradients of the epilogue's input and bias, given its output `y`.

    `y` is None if the slope is 1.
    """
    dy = channels_last(dy)
    if y is None and not has_bias:
        return dy, None
    dx = dy if y is None else new_map(*dy.shape)
    channels = dy.shape[1]
    sums = torch.empty(activation.CHUNKS, round_up(channels, LANES), dtype=torch.float32)
    maps = as_map(dy), as_map(dy if y is None else y)
    args = activation.Backward(*maps, slope, address(dx), address(sums), sums.shape[1])
    activation.backward(args, activation.CHUNKS)
    return dx, sums[:, :channels].sum(0) if has_bias else None
