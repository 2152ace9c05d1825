"""Local response normalisation on our own kernel."""

from typing import Any

import torch
from torch import Tensor

from netwright.engine.cpu.tensors import address, dense, new_map
from netwright.kernels import lrn as kernels
from netwright.kernels.jit import parts_of, round_up
from netwright.kernels.vectors import LANES
from netwright.spec.layers.normalization import Lrn


def takes(layer: Lrn) -> bool:
    return layer.beta == kernels.BETA and not layer.within_channel


def normalise(layer: Lrn, x: Tensor) -> Tensor:
    y: Tensor = _Lrn.apply(x, layer)  # type: ignore[no-untyped-call]
    return y


def _run(layer: Lrn, x: Tensor, dy: Tensor | None) -> Tensor:
    channels, result = x.shape[1], new_map(*x.shape)
    pixels, pitch = x.numel() // channels, round_up(channels, LANES) + round_up(layer.size, LANES)
    options = layer.size, layer.alpha / layer.size, layer.k
    task = kernels.Lrn(pixels, channels, pitch, *options, *map(address, (x, result, dy)))
    kernels.normalise(task, parts_of(pixels, kernels.JOB), 3 * kernels.RUN * pitch)
    return result


class _Lrn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: Lrn) -> Tensor:
        ctx.layer = layer
        ctx.save_for_backward(x := dense(x))
        return _run(layer, x, None)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        return _run(ctx.layer, ctx.saved_tensors[0], dense(dy)), None
