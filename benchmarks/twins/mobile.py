"""MobileNetV2 and EfficientNet-B0, which are built from inverted residual blocks."""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn

from twins.blocks import Residual, classifier, conv_bn

Stage = tuple[int, int, int, int, int]
"""A stage's expansion factor, filters, number of blocks, first stride and kernel size."""


class _SqueezeExcitation(nn.Module):
    def __init__(self, channels: int, squeezed: int) -> None:
        super().__init__()
        self.gate = nn.Sequential(
            nn.AdaptiveAvgPool2d(1),
            nn.Conv2d(channels, squeezed, 1),
            nn.SiLU(inplace=True),
            nn.Conv2d(squeezed, channels, 1),
            nn.Sigmoid(),
        )

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gate(x)


def _net(stages: list[Stage], activation: Callable[[], nn.Module], *, gated: bool) -> nn.Module:
    unit = partial(conv_bn, activation=activation)
    layers = [unit(3, 32, 3, 2)]
    channels = 32
    for expansion, filters, blocks, first_stride, kernel in stages:
        for stride in [first_stride] + [1] * (blocks - 1):
            hidden = expansion * channels
            block = [unit(channels, hidden, 1)] if expansion > 1 else []
            block.append(unit(hidden, hidden, kernel, stride, groups=hidden))
            if gated:
                block.append(_SqueezeExcitation(hidden, channels // 4))
            block.append(conv_bn(hidden, filters, 1))
            layers.append(Residual(*block) if channels == filters else nn.Sequential(*block))
            channels = filters
    return nn.Sequential(*layers, unit(channels, 1280, 1), classifier(1280, 1000, dropout=0.2))


def mobilenet_v2() -> nn.Module:
    stages = [
        (1, 16, 1, 1, 3),
        (6, 24, 2, 2, 3),
        (6, 32, 3, 2, 3),
        (6, 64, 4, 2, 3),
        (6, 96, 3, 1, 3),
        (6, 160, 3, 2, 3),
        (6, 320, 1, 1, 3),
    ]
    return _net(stages, partial(nn.ReLU6, inplace=True), gated=False)


def efficientnet_b0() -> nn.Module:
    stages = [
        (1, 16, 1, 1, 3),
        (6, 24, 2, 2, 3),
        (6, 40, 2, 2, 5),
        (6, 80, 3, 2, 3),
        (6, 112, 3, 1, 5),
        (6, 192, 4, 2, 5),
        (6, 320, 1, 1, 3),
    ]
    return _net(stages, partial(nn.SiLU, inplace=True), gated=True)
