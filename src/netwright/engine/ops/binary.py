"""Binary and k-bit layers, with straight-through estimators in place of true derivatives."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from netwright.engine.context import LayerContext
from netwright.engine.convolution import Operands, convolve
from netwright.engine.ops.registry import op
from netwright.findings import warn
from netwright.spec.layers.binary import FLOAT_BITS, BinaryConv, BinaryDense, Quantize, Round
from netwright.spec.layers.linear import Window

Binary = BinaryConv | BinaryDense
Product = Callable[[Tensor, Tensor, Window, int, int], Tensor | None]
"""A faster convolution of two tensors' signs, which returns None if it cannot be used."""


class _StraightThrough(torch.autograd.Function):
    """Returns `value`, and passes the gradient to `x` times `slope`, which may be a mask."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, value: Tensor, slope: Tensor | None) -> Tensor:
        ctx.slope = slope
        return value.view_as(value)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        return dy if ctx.slope is None else dy * ctx.slope, None, None


def _straight_through(
    x: Tensor, value: Tensor, slope: Callable[[Tensor], Tensor | None] = lambda x: None
) -> Tensor:
    if not (x.requires_grad and torch.is_grad_enabled()):
        return value
    y: Tensor = _StraightThrough.apply(x, value.detach(), slope(x.detach()))  # type: ignore[no-untyped-call]
    return y


def _clip_mask(window: float | None, bits: int) -> Callable[[Tensor], Tensor | None]:
    """Return a function that gives the mask of the inputs whose gradient passes, or None."""
    if window is None:
        return lambda x: None
    return lambda x: x.abs() <= window if bits == 1 else (x >= 0) & (x <= window)


def quantized(x: Tensor, bits: int, zero_sign: int = 1) -> Tensor:
    """Return the signs of `x` for 1 bit, or else `x` clipped to [0, 1] on `2**bits` levels.

    0 gets the sign `zero_sign`, and a NaN stays a NaN. The result has no gradient.
    """
    x = x.detach()
    if bits == 1 and zero_sign < 0:
        return quantized(-x, 1).neg_()
    if bits == 1:  # adding 0 turns -0 into 0, and the clamp keeps nothing but a NaN
        return x.clamp(1, 1).copysign_(x + 0)
    levels = 2**bits - 1
    return x.clamp(0, 1) if bits == FLOAT_BITS else _rounded(x.clamp(0, 1) * levels) / levels


def _rounded(x: Tensor) -> Tensor:
    """Round to the nearest integer, with halves away from zero."""
    whole = x.trunc()
    return whole + (2 * (x - whole)).trunc()


def _report_nan(x: Tensor, call: LayerContext) -> None:
    """Warn of a NaN at inference. In training, the step's own check catches it."""
    checks = not call.context.training and call.device.type != "meta"
    if checks and x.sum().isnan() and x.isnan().any():
        layer = call.node.layer
        message = "a NaN has reached its sign, and is passed on"
        warn("non-finite", message, layer.at(), layer=layer.name)


@op(Quantize)
def quantize(layer: Quantize, call: LayerContext, x: Tensor) -> Tensor:
    def slope(x: Tensor) -> Tensor | None:
        mask = _clip_mask(layer.window, layer.bits)(x)
        if not layer.tent:
            return mask
        return (2 - 2 * x.abs()).relu() * (1 if mask is None else mask)

    if layer.gradient_only:
        return _straight_through(x, x, slope)
    _report_nan(x, call)
    return _straight_through(x, quantized(x, layer.bits), slope)


@op(Round)
def round_(layer: Round, call: LayerContext, x: Tensor) -> Tensor:
    return _straight_through(x, _rounded(x.detach()))


def quantized_weight(layer: Binary, weight: Tensor) -> Tensor:
    """Return the layer's quantised weight, with its straight-through gradient."""
    if layer.weight_bits == FLOAT_BITS:
        return weight
    if layer.weight_bits == 1:
        signs = quantized(weight, 1, layer.zero_sign)
        return _straight_through(weight, signs, _clip_mask(layer.weight_window, 1))
    squashed = weight.tanh()
    largest = squashed.detach().abs().max().clamp(min=torch.finfo(weight.dtype).tiny)
    levels = 2 * quantized(squashed / (2 * largest) + 0.5, layer.weight_bits) - 1
    return _straight_through(weight if layer.plain_gradient else squashed / largest, levels)


def scales(layer: Binary, weight: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """Return the per-filter factors that apply before the bias and after it, or None for none."""
    if layer.scale == "none":
        return None, None
    magnitudes = weight.detach().abs().flatten(1).double()
    if layer.scale == "filter":
        return magnitudes.mean(1).to(weight.dtype), None
    return None, magnitudes.mean().to(weight.dtype).expand(len(weight))


def as_convolution(
    layer: Binary, shape: tuple[int, ...], *, training: bool = False
) -> tuple[Window, int, int]:
    """Return the window, the groups and the pad value. A dense layer is a 1x1 convolution."""
    if isinstance(layer, BinaryDense):
        return Window((1, 1), (1, 1), (0, 0), (1, 1)), 1, 0
    override = layer.training_pad_value if training else None
    pad_value = layer.pad_value if override is None else override
    return layer.geometry(shape), layer.groups_of(shape[1]), pad_value


@op(BinaryConv, BinaryDense)
def binary(
    layer: Binary,
    call: LayerContext,
    x: Tensor,
    *,
    weight: Tensor,
    bias: Tensor | None = None,
    fast: Product | None = None,
) -> Tensor:
    """Run a binary or k-bit layer. `fast` may compute the forward product instead of PyTorch."""
    shape = layer.shapes([tuple(x.shape)])[0]
    window, groups, pad_value = as_convolution(layer, tuple(x.shape), training=call.training)
    if isinstance(layer, BinaryDense):
        x = x.reshape(-1, weight.shape[1], 1, 1)
        weight = weight[:, :, None, None]
    inputs = x
    weights = quantized_weight(layer, weight)
    if layer.input_bits < FLOAT_BITS:
        _report_nan(x, call)
        levels = quantized(x, layer.input_bits, layer.zero_sign)
        inputs = _straight_through(x, levels, _clip_mask(layer.window, layer.input_bits))
    if layer.overwrite and call.training:
        call.keep("weight", weights)

    backward_weight = weight if layer.backward_weights == "real" else weights
    if layer.backward_weights == "scaled":
        backward_weight = backward_weight * weight.abs().mean()
    elif layer.backward_weights == "filter_scaled":
        filter_axes = list(range(1, weight.ndim))
        backward_weight = backward_weight * weight.abs().mean(filter_axes, keepdim=True)
    backward_x, backward_pad = (x, 0) if layer.backward_input == "real" else (inputs, pad_value)
    known = fast(inputs, weights, window, groups, pad_value) if fast else None
    y = convolve(
        Operands(inputs, weights, pad_value),
        Operands(backward_x.detach(), backward_weight.detach(), backward_pad),
        window,
        groups,
        cudnn=not isinstance(layer, BinaryConv) or layer.cudnn,
        known=known,
    )
    if layer.is_binary and known is None:  # some of cuDNN's algorithms are inexact
        y = _straight_through(y, y.detach().round())
    return _epilogue(layer, y, weight, bias).reshape(shape)


def _epilogue(layer: Binary, product: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Apply the layer's count form, scales and bias to the raw product."""

    def broadcast(per_filter: Tensor) -> Tensor:
        return per_filter.reshape(-1, *[1] * (product.ndim - 2))

    scale, gain = scales(layer, weight)
    y = (product + math.prod(weight.shape[1:])) / 2 if layer.count else product
    y = y if scale is None else y * broadcast(scale)
    y = y if bias is None else y + broadcast(bias)
    y = y if gain is None else y * broadcast(gain)
    if layer.plain_gradient and y.requires_grad and y is not product:
        return _straight_through(product if bias is None else product + broadcast(bias), y.detach())
    return y
