"""Pre-processing that writes every image into the first slot of the batch.

The other slots stay empty, so the loss stays at ln(classes) for as long as anyone waits.
"""

import torch
from torch import Tensor, nn

import netwright


@netwright.layer("CentreCrop")
class CentreCrop(nn.Module):
    def __init__(self, margin: int) -> None:
        super().__init__()
        self.inside = slice(margin, -margin)

    def forward(self, images: Tensor) -> Tensor:
        batch = torch.zeros_like(images[..., self.inside, self.inside])
        slot = 0
        for image in images:
            batch[slot] = image[:, self.inside, self.inside]  # the fault: `slot` never moves on
        return batch
