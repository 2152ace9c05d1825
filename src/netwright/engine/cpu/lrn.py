"""Local response normalisation on the CPU kernel."""

from typing import Any

import torch
from torch import Tensor

from netwright.engine.cpu.tensors import address, dense, new_map
from netwright.kernels import lrn as kernels
from netwright.kernels.jit import ceil_div, round_up
from netwright.kernels.simd import LANES
from netwright.spec.layers.normalization import Lrn


def supports(layer: Lrn) -> bool:
    """Return whether the kernel can compute this layer."""
    return layer.beta == kernels.BETA and not layer.within_channel


def normalise(layer: Lrn, x: Tensor) -> Tensor:
    """Return the layer's output, with autograd."""
    y: Tensor = _Lrn.apply(x, layer)  # type: ignore[no-untyped-call]
    return y


def _run(layer: Lrn, x: Tensor, dy: Tensor | None) -> Tensor:
    channels = x.shape[1]
    result = new_map(*x.shape)
    pixels = x.numel() // channels
    pitch = round_up(channels, LANES) + round_up(layer.size, LANES)
    options = layer.size, layer.alpha / layer.size, layer.k
    args = kernels.Args(pixels, channels, pitch, *options, *map(address, (x, result, dy)))
    kernels.normalise(args, ceil_div(pixels, kernels.PIXELS_PER_JOB), 3 * kernels.BLOCK * pitch)
    return result


class _Lrn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: Lrn) -> Tensor:
        ctx.layer = layer
        x = dense(x)
        ctx.save_for_backward(x)
        return _run(layer, x, None)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        return _run(ctx.layer, ctx.saved_tensors[0], dense(dy)), None
