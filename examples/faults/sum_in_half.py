"""An average whose sum is kept in the type of its input."""

from torch import Tensor, nn

import netwright


@netwright.layer("Centre")
class Centre(nn.Module):
    """Subtracts each sample's mean."""

    def forward(self, x: Tensor) -> Tensor:
        sums = x.sum((1, 2, 3), keepdim=True, dtype=x.dtype)  # the fault: fp16 ends at 65,504
        return x - sums / x[0].numel()
