"""A binary convolution whose fast path differs from its plain one, but only with padding.

The plain path pads and then takes signs, so that the border is +1. The fast one leaves the padding
to the library, which pads the signs with 0. It runs where the library can, as a cuDNN path would.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import netwright


def sign(x: Tensor) -> Tensor:
    """Return the sign of `x`, with a straight-through gradient."""
    clipped = x.clamp(-1, 1)
    return torch.where(x >= 0, 1.0, -1.0) + (clipped - clipped.detach())


@netwright.layer("SignConv")
class SignConv(nn.Module):
    def __init__(self, channels: int, pad: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(0.1 * torch.randn(channels, channels, 3, 3))
        self.pad = pad

    def forward(self, x: Tensor) -> Tensor:
        if x.dtype == torch.float32 and torch.backends.mkldnn.enabled:
            return F.conv2d(sign(x), sign(self.weight), padding=self.pad)  # the fault
        return F.conv2d(sign(F.pad(x, [self.pad] * 4)), sign(self.weight))
