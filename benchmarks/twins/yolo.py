"""Three YOLO detectors. Each returns the mean square of its heads as a stand-in loss."""

from functools import partial

import torch
from torch import Tensor, nn

from twins.blocks import Residual, conv_bn

_leaky = partial(conv_bn, activation=partial(nn.LeakyReLU, 0.1, inplace=True))
_mish = partial(conv_bn, activation=partial(nn.Mish, inplace=True))


def _loss(*heads: Tensor) -> Tensor:
    return sum(head.square().mean() for head in heads)


def _head(channels: int, filters: int) -> nn.Module:
    return nn.Sequential(_leaky(channels, filters), nn.Conv2d(filters, 255, 1))


class _PyramidPooling(nn.Module):
    def __init__(self, *kernels: int) -> None:
        super().__init__()
        self.pools = nn.ModuleList(nn.MaxPool2d(kernel, 1, kernel // 2) for kernel in kernels)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([*(pool(x) for pool in self.pools), x], 1)


class _TinyStage(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.whole = _leaky(width, width)
        self.first = _leaky(width // 2, width // 2)
        self.second = _leaky(width // 2, width // 2)
        self.joined = _leaky(width, width, 1)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x = self.whole(x)
        first = self.first(x.chunk(2, 1)[1])
        inner = self.joined(torch.cat([self.second(first), first], 1))
        return nn.functional.max_pool2d(torch.cat([x, inner], 1), 2), inner


class YoloV4Tiny(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(_leaky(3, 32, 3, 2), _leaky(32, 64, 3, 2))
        self.stages = nn.ModuleList(map(_TinyStage, (64, 128, 256)))
        self.neck = nn.Sequential(_leaky(512, 512), _leaky(512, 256, 1))
        self.coarse = _head(256, 512)
        self.up = nn.Sequential(_leaky(256, 128, 1), nn.Upsample(scale_factor=2))
        self.fine = _head(384, 256)

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        for stage in self.stages:
            x, inner = stage(x)
        x = self.neck(x)
        return _loss(self.coarse(x), self.fine(torch.cat([self.up(x), inner], 1)))


class _CspStage(nn.Module):
    def __init__(self, filters: int, width: int, blocks: int) -> None:
        super().__init__()
        half = filters // 2
        self.down = _mish(half, filters, 3, 2)
        self.bypass = _mish(filters, width, 1)
        self.main = nn.Sequential(
            _mish(filters, width, 1),
            *(Residual(_mish(width, half, 1), _mish(half, width)) for _ in range(blocks)),
            _mish(width, width, 1),
        )
        self.joined = _mish(2 * width, filters, 1)

    def forward(self, x: Tensor) -> Tensor:
        x = self.down(x)
        bypass = self.bypass(x)
        return self.joined(torch.cat([self.main(x), bypass], 1))


def _neck_block(channels: int, filters: int, pairs: int) -> nn.Module:
    layers = [_leaky(channels, filters, 1)]
    for _ in range(pairs):
        layers += [_leaky(filters, 2 * filters), _leaky(2 * filters, filters, 1)]
    return nn.Sequential(*layers)


class _TopDown(nn.Module):
    def __init__(self, filters: int) -> None:
        super().__init__()
        self.up = nn.Sequential(_leaky(2 * filters, filters, 1), nn.Upsample(scale_factor=2))
        self.lateral = _leaky(2 * filters, filters, 1)
        self.joined = _neck_block(2 * filters, filters, 2)

    def forward(self, x: Tensor, lateral: Tensor) -> Tensor:
        x = self.up(x)
        return self.joined(torch.cat([self.lateral(lateral), x], 1))


class _BottomUp(nn.Module):
    def __init__(self, filters: int) -> None:
        super().__init__()
        self.down = _leaky(filters // 2, filters, 3, 2)
        self.joined = _neck_block(2 * filters, filters, 2)

    def forward(self, x: Tensor, lateral: Tensor) -> Tensor:
        return self.joined(torch.cat([self.down(x), lateral], 1))


class YoloV4(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.to_c3 = nn.Sequential(
            _mish(3, 32), _CspStage(64, 64, 1), _CspStage(128, 64, 2), _CspStage(256, 128, 8)
        )
        self.to_c4 = _CspStage(512, 256, 8)
        self.to_p5 = nn.Sequential(
            _CspStage(1024, 512, 4),
            _neck_block(1024, 512, 1),
            _PyramidPooling(13, 9, 5),
            _neck_block(2048, 512, 1),
        )
        self.to_p4 = _TopDown(256)
        self.to_p3 = _TopDown(128)
        self.fine = _head(128, 256)
        self.to_n4 = _BottomUp(256)
        self.middle = _head(256, 512)
        self.to_n5 = _BottomUp(512)
        self.coarse = _head(512, 1024)

    def forward(self, x: Tensor) -> Tensor:
        c3 = self.to_c3(x)
        c4 = self.to_c4(c3)
        p5 = self.to_p5(c4)
        p4 = self.to_p4(p5, c4)
        p3 = self.to_p3(p4, c3)
        n4 = self.to_n4(p3, p4)
        n5 = self.to_n5(n4, p5)
        return _loss(self.fine(p3), self.middle(n4), self.coarse(n5))


def _separable(channels: int, filters: int, kernel: int = 3, stride: int = 1) -> nn.Module:
    depthwise = _leaky(channels, channels, kernel, stride, groups=channels)
    return nn.Sequential(depthwise, conv_bn(channels, filters, 1))


def _inverted(channels: int, hidden: int, filters: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(_leaky(channels, hidden, 1), _separable(hidden, filters, 3, stride))


def _inverted_residuals(channels: int, hidden: int, blocks: int) -> list[nn.Module]:
    return [
        Residual(_inverted(channels, hidden, channels), nn.Dropout(0.15)) for _ in range(blocks)
    ]


def _separable_head(width: int) -> nn.Module:
    return nn.Sequential(
        _separable(width, width, 5), _separable(width, width, 5), nn.Conv2d(width, 255, 1)
    )


class YoloFastest(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.to_c4 = nn.Sequential(
            _leaky(3, 8, 3, 2),
            *(_inverted(8, 8, 4), *_inverted_residuals(4, 8, 1)),
            *(_inverted(4, 24, 8, 2), *_inverted_residuals(8, 32, 2)),
            *(_inverted(8, 32, 8, 2), *_inverted_residuals(8, 48, 2)),
            *(_inverted(8, 48, 16), *_inverted_residuals(16, 96, 4)),
            *(_inverted(16, 96, 24, 2), *_inverted_residuals(24, 136, 4)),
        )
        self.to_p5 = nn.Sequential(
            *(_inverted(24, 136, 48, 2), *_inverted_residuals(48, 224, 5)),
            _PyramidPooling(9, 5, 3),
            _leaky(192, 96, 1),
        )
        self.coarse = _separable_head(96)
        self.up = nn.Upsample(scale_factor=2)
        self.fine = _separable_head(120)

    def forward(self, x: Tensor) -> Tensor:
        c4 = self.to_c4(x)
        p5 = self.to_p5(c4)
        return _loss(self.coarse(p5), self.fine(torch.cat([self.up(p5), c4], 1)))
