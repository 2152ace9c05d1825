"""A U-Net that gives a class to each pixel."""

import torch
from torch import Tensor, nn

from twins.blocks import conv_bn, relu


def _double_conv(channels: int, filters: int) -> nn.Module:
    return nn.Sequential(
        conv_bn(channels, filters, activation=relu), conv_bn(filters, filters, activation=relu)
    )


class _Up(nn.Module):
    def __init__(self, filters: int) -> None:
        super().__init__()
        self.deconv = nn.ConvTranspose2d(2 * filters, filters, 2, 2)
        self.convs = _double_conv(2 * filters, filters)

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        return self.convs(torch.cat([self.deconv(x), skip], 1))


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        widths = [32, 64, 128, 256]
        self.down = nn.ModuleList(map(_double_conv, [3, *widths], widths))
        self.bottom = _double_conv(256, 512)
        self.up = nn.ModuleList(map(_Up, reversed(widths)))
        self.scores = nn.Conv2d(32, 10, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for stage in self.down:
            skips.append(stage(x))
            x = nn.functional.max_pool2d(skips[-1], 2)
        x = self.bottom(x)
        for stage in self.up:
            x = stage(x, skips.pop())
        return self.scores(x)
