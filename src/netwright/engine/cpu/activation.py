"""A bias and a leaky ReLU, which the operation before them applies as it stores its result."""

import torch
from torch import Tensor

from netwright.engine.cpu.tensors import address, as_map, channels_last, new_map
from netwright.kernels import activation
from netwright.kernels.jit import round_up
from netwright.kernels.vectors import LANES


def back_through(
    dy: Tensor, y: Tensor | None, slope: float, *, has_bias: bool
) -> tuple[Tensor, Tensor | None]:
    """The gradients before both, and of the bias. `y` is the result, unless the slope is 1."""
    dy = channels_last(dy)
    if y is None and not has_bias:
        return dy, None
    passed, channels = dy if y is None else new_map(*dy.shape), dy.shape[1]
    sums = torch.empty(activation.PARTS, round_up(channels, LANES), dtype=torch.float32)
    maps = as_map(dy), as_map(dy if y is None else y)
    task = activation.Gate(*maps, slope, address(passed), address(sums), sums.shape[1])
    activation.gate(task, activation.PARTS)
    return passed, sums[:, :channels].sum(0) if has_bias else None
