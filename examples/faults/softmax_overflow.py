"""A softmax that does not subtract the largest score first, as SINGA's once did."""

from torch import Tensor, nn

import netwright


@netwright.layer("PlainSoftmax")
class PlainSoftmax(nn.Module):
    def forward(self, scores: Tensor) -> Tensor:
        powers = scores.exp()  # the fault: infinite from 88.7 on
        return powers / powers.sum(1, keepdim=True)
