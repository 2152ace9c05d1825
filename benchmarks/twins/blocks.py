"""The building blocks that several twins share."""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn

relu = partial(nn.ReLU, inplace=True)


def conv_bn(
    channels: int,
    filters: int,
    kernel: int = 3,
    stride: int = 1,
    groups: int = 1,
    activation: Callable[[], nn.Module] = nn.Identity,
) -> nn.Module:
    """Return a convolution without a bias, followed by batch norm and an activation."""
    conv = nn.Conv2d(channels, filters, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(filters), activation())


def classifier(channels: int, classes: int, dropout: float = 0) -> nn.Module:
    """Return global average pooling, followed by a dense layer."""
    return nn.Sequential(
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Dropout(dropout) if dropout else nn.Identity(),
        nn.Linear(channels, classes),
    )


class Residual(nn.Sequential):
    """A sequence of layers whose input is added to their output."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) + x
