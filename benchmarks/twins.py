"""The nets of `nets/`, as a user writes them in `torch.nn`."""

import torch
from torch import Tensor, nn


def lenet() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 20, 5), nn.MaxPool2d(2)),
        *(nn.Conv2d(20, 50, 5), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(800, 500), nn.ReLU(inplace=True), nn.Linear(500, 10)),
    )


def cifar10() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(3, 32, 5, padding=2),
        nn.MaxPool2d(3, 2, ceil_mode=True),
        nn.ReLU(inplace=True),
        nn.LocalResponseNorm(3, alpha=5e-5),
        nn.Conv2d(32, 32, 5, padding=2),
        nn.ReLU(inplace=True),
        nn.AvgPool2d(3, 2, ceil_mode=True),
        nn.LocalResponseNorm(3, alpha=5e-5),
        nn.Conv2d(32, 64, 5, padding=2),
        nn.ReLU(inplace=True),
        nn.AvgPool2d(3, 2, ceil_mode=True),
        nn.Flatten(),
        nn.Linear(1024, 10),
    )


def _conv_bn(channels: int, filters: int, kernel: int = 3, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(channels, filters, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(filters))


class _ResidualBlock(nn.Module):
    def __init__(self, channels: int, filters: int) -> None:
        super().__init__()
        stride = filters // channels
        self.main = nn.Sequential(
            _conv_bn(channels, filters, 3, stride),
            nn.ReLU(inplace=True),
            _conv_bn(filters, filters),
        )
        self.shortcut = _conv_bn(channels, filters, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return (self.main(x) + self.shortcut(x)).relu_()


def resnet20() -> nn.Module:
    widths = [16] * 4 + [32] * 3 + [64] * 3
    return nn.Sequential(
        *(_conv_bn(3, 16), nn.ReLU(inplace=True)),
        *map(_ResidualBlock, widths, widths[1:]),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)),
    )


def alexnet() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(3, 96, 11, 4), nn.ReLU(inplace=True)),
        *(nn.MaxPool2d(3, 2), nn.LocalResponseNorm(5)),
        *(nn.Conv2d(96, 256, 5, padding=2), nn.ReLU(inplace=True)),
        *(nn.MaxPool2d(3, 2), nn.LocalResponseNorm(5)),
        *(nn.Conv2d(256, 384, 3, padding=1), nn.ReLU(inplace=True)),
        *(nn.Conv2d(384, 384, 3, padding=1), nn.ReLU(inplace=True)),
        *(nn.Conv2d(384, 256, 3, padding=1), nn.ReLU(inplace=True)),
        *(nn.MaxPool2d(3, 2), nn.Flatten()),
        *(nn.Linear(9216, 4096), nn.ReLU(inplace=True), nn.Dropout()),
        *(nn.Linear(4096, 4096), nn.ReLU(inplace=True), nn.Dropout()),
        nn.Linear(4096, 1000),
    )


def _conv_bn_leaky(channels: int, filters: int, kernel: int = 3, stride: int = 1) -> nn.Module:
    return nn.Sequential(_conv_bn(channels, filters, kernel, stride), nn.LeakyReLU(0.1, True))


class _CspStage(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.whole = _conv_bn_leaky(width, width)
        self.first, self.second = (_conv_bn_leaky(width // 2, width // 2) for _ in range(2))
        self.joined = _conv_bn_leaky(width, width, 1)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x = self.whole(x)
        first = self.first(x.chunk(2, 1)[1])
        inner = self.joined(torch.cat([self.second(first), first], 1))
        return nn.functional.max_pool2d(torch.cat([x, inner], 1), 2), inner


class YoloV4Tiny(nn.Module):
    """YOLOv4-tiny, which returns the mean square of its heads as a stand-in loss."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(_conv_bn_leaky(3, 32, 3, 2), _conv_bn_leaky(32, 64, 3, 2))
        self.stages = nn.ModuleList(map(_CspStage, (64, 128, 256)))
        self.neck = nn.Sequential(_conv_bn_leaky(512, 512), _conv_bn_leaky(512, 256, 1))
        self.coarse = nn.Sequential(_conv_bn_leaky(256, 512), nn.Conv2d(512, 255, 1))
        self.up = nn.Sequential(_conv_bn_leaky(256, 128, 1), nn.Upsample(scale_factor=2))
        self.fine = nn.Sequential(_conv_bn_leaky(384, 256), nn.Conv2d(256, 255, 1))

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        for stage in self.stages:
            x, inner = stage(x)
        x = self.neck(x)
        heads = self.coarse(x), self.fine(torch.cat([self.up(x), inner], 1))
        return sum(head.square().mean() for head in heads)


def vgg() -> nn.Module:
    layers = []
    channels = 3
    for widths in [32], [64], [128] * 2, [256] * 2, [256] * 2:
        for filters in widths:
            layers += [_conv_bn(channels, filters), nn.ReLU(inplace=True)]
            channels = filters
        layers.append(nn.MaxPool2d(2))
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(256, 10))


TWINS = {
    "lenet": lenet,
    "cifar10": cifar10,
    "resnet20": resnet20,
    "alexnet": alexnet,
    "yolov4-tiny": YoloV4Tiny,
    "vgg": vgg,
}
