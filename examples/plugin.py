"""A layer of your own: `netwright train examples/plugin.yaml --plugin examples/plugin.py`."""

from torch import Tensor, nn

import netwright


@netwright.layer("SqueezeExcite")
class SqueezeExcite(nn.Module):
    """Scale each channel by a gate that is computed from the means of all channels."""

    def __init__(self, channels: int, reduction: int = 4) -> None:
        super().__init__()
        self.squeeze = nn.Conv2d(channels, channels // reduction, 1)
        self.excite = nn.Conv2d(channels // reduction, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        means = x.mean((2, 3), keepdim=True)
        return x * self.excite(self.squeeze(means).relu()).sigmoid()
