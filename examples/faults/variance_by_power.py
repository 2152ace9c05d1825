"""Batch norm that squares by a general power, as Caffe's once did on the GPU."""

from torch import Tensor, nn

import netwright


@netwright.layer("PowerNorm")
class PowerNorm(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        centred = x - x.mean((0, 2, 3), keepdim=True)
        squares = (2 * centred.log()).exp()  # the fault: half of these are below 0
        return centred * (squares.mean((0, 2, 3), keepdim=True) + 1e-5).rsqrt()
