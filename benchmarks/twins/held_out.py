"""The held-out nets, which show how netwright does on nets that it was not tuned on.

Their files and tests go by number, so that whoever tunes the kernels need not learn what they are.
"""

import torch
from torch import Tensor, nn

from twins.blocks import classifier, conv_bn, relu
from twins.resnet import ResidualBlock

TITLES = {"held-out-1": "densenet121", "held-out-2": "resnext50", "held-out-3": "vgg11"}


def _stem() -> list[nn.Module]:
    return [conv_bn(3, 64, 7, 2, activation=relu), nn.MaxPool2d(3, 2, 1)]


def _bn_relu_conv(channels: int, filters: int, kernel: int) -> nn.Module:
    conv = nn.Conv2d(channels, filters, kernel, padding=kernel // 2, bias=False)
    return nn.Sequential(nn.BatchNorm2d(channels), relu(), conv)


class _DenseLayer(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x, super().forward(x)], 1)


def first() -> nn.Module:
    """Return DenseNet-121."""
    layers = _stem()
    channels = 64
    for stage, count in enumerate([6, 12, 24, 16]):
        if stage:
            layers += [_bn_relu_conv(channels, channels // 2, 1), nn.AvgPool2d(2)]
            channels //= 2
        for _ in range(count):
            layers.append(_DenseLayer(_bn_relu_conv(channels, 128, 1), _bn_relu_conv(128, 32, 3)))
            channels += 32
    return nn.Sequential(*layers, nn.BatchNorm2d(channels), relu(), classifier(channels, 1000))


def second() -> nn.Module:
    """Return ResNeXt-50 (32x4d)."""
    layers = _stem()
    channels = 64
    for width, blocks, first_stride in (128, 3, 1), (256, 4, 2), (512, 6, 2), (1024, 3, 2):
        for stride in [first_stride] + [1] * (blocks - 1):
            main = [
                conv_bn(channels, width, 1, activation=relu),
                conv_bn(width, width, 3, stride, groups=32, activation=relu),
                conv_bn(width, 2 * width, 1),
            ]
            layers.append(ResidualBlock(main, channels, 2 * width, stride))
            channels = 2 * width
    return nn.Sequential(*layers, classifier(channels, 1000))


def third() -> nn.Module:
    layers = []
    channels = 3
    for widths in [64], [128], [256] * 2, [512] * 2, [512] * 2:
        for filters in widths:
            layers.append(conv_bn(channels, filters, 3, activation=relu))
            channels = filters
        layers.append(nn.MaxPool2d(2))
    return nn.Sequential(*layers, classifier(channels, 1000))
