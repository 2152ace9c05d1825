"""Binary and k-bit layers. Their gradients are stated ones, and no derivatives of their values."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from netwright.engine.call import Call
from netwright.engine.convolution import Operands, convolve
from netwright.engine.ops.registry import op
from netwright.findings import warn
from netwright.spec.layers.binary import FLOAT_BITS, BinaryConv, BinaryDense, Quantize, Round
from netwright.spec.layers.linear import Window

Binary = BinaryConv | BinaryDense
Product = Callable[[Tensor, Tensor, Window, int, int], Tensor | None]
"""A faster way to the convolution of two tensors' signs, which may decline."""


class _StraightThrough(torch.autograd.Function):
    """`value`, with the gradient going to `x`: times `slope`, or where that is true."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, value: Tensor, slope: Tensor | None) -> Tensor:
        ctx.slope = slope
        return value.view_as(value)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        return dy if ctx.slope is None else dy * ctx.slope, None, None


def _through(
    x: Tensor, value: Tensor, slope: Callable[[Tensor], Tensor | None] = lambda x: None
) -> Tensor:
    if not (x.requires_grad and torch.is_grad_enabled()):
        return value
    y: Tensor = _StraightThrough.apply(x, value.detach(), slope(x.detach()))  # type: ignore[no-untyped-call]
    return y


def _within(window: float | None, bits: int) -> Callable[[Tensor], Tensor | None]:
    if window is None:
        return lambda x: None
    return lambda x: x.abs() <= window if bits == 1 else (x >= 0) & (x <= window)


def quantized(x: Tensor, bits: int, zero_sign: int = 1) -> Tensor:
    x = x.detach()
    if bits == 1 and zero_sign < 0:
        return quantized(-x, 1).neg_()
    if bits == 1:  # adding 0 turns -0 into 0, and the clamp keeps nothing but a NaN
        return x.clamp(1, 1).copysign_(x + 0)
    levels = 2**bits - 1
    return x.clamp(0, 1) if bits == FLOAT_BITS else _rounded(x.clamp(0, 1) * levels) / levels


def _rounded(x: Tensor) -> Tensor:
    whole = x.trunc()
    return whole + (2 * (x - whole)).trunc()


def _report_nan(x: Tensor, call: Call) -> None:
    """In training, the step's own check stops the run."""
    looks = not call.context.training and call.device.type != "meta"
    if looks and x.sum().isnan() and x.isnan().any():
        layer, message = call.node.layer, "a NaN has reached its sign, and is passed on"
        warn("non-finite", message, layer.at(), layer=layer.name)


@op(Quantize)
def quantize(layer: Quantize, call: Call, x: Tensor) -> Tensor:
    def slope(x: Tensor) -> Tensor | None:
        passes = _within(layer.window, layer.bits)(x)
        return (
            (2 - 2 * x.abs()).relu() * (1 if passes is None else passes) if layer.tent else passes
        )

    if layer.gradient_only:
        return _through(x, x, slope)
    _report_nan(x, call)
    return _through(x, quantized(x, layer.bits), slope)


@op(Round)
def round_(layer: Round, call: Call, x: Tensor) -> Tensor:
    return _through(x, _rounded(x.detach()))


def quantized_weight(layer: Binary, weight: Tensor) -> Tensor:
    if layer.weight_bits == FLOAT_BITS:
        return weight
    if layer.weight_bits == 1:
        return _through(
            weight, quantized(weight, 1, layer.zero_sign), _within(layer.weight_window, 1)
        )
    squashed = weight.tanh()
    largest = squashed.detach().abs().max().clamp(min=torch.finfo(weight.dtype).tiny)
    levels = 2 * quantized(squashed / (2 * largest) + 0.5, layer.weight_bits) - 1
    return _through(weight if layer.plain_gradient else squashed / largest, levels)


def scales(layer: Binary, weight: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """The factors on each filter's result before its bias, and after it."""
    if layer.scale == "none":
        return None, None
    sizes = weight.detach().abs().flatten(1).double()
    if layer.scale == "filter":
        return sizes.mean(1).to(weight.dtype), None
    return None, sizes.mean().to(weight.dtype).expand(len(weight))


def as_convolution(
    layer: Binary, shape: tuple[int, ...], *, training: bool = False
) -> tuple[Window, int, int]:
    """The window, the groups and the pad value. A dense layer is a 1x1 convolution of one pixel."""
    if isinstance(layer, BinaryDense):
        return Window((1, 1), (1, 1), (0, 0), (1, 1)), 1, 0
    own = layer.training_pad_value if training else None
    return layer.geometry(shape), layer.groups_of(shape[1]), layer.pad_value if own is None else own


@op(BinaryConv, BinaryDense)
def binary(
    layer: Binary,
    call: Call,
    x: Tensor,
    *,
    weight: Tensor,
    bias: Tensor | None = None,
    fast: Product | None = None,
) -> Tensor:
    shape = layer.shapes([tuple(x.shape)])[0]
    window, groups, pad_value = as_convolution(layer, tuple(x.shape), training=call.training)
    if isinstance(layer, BinaryDense):
        x, weight = x.reshape(-1, weight.shape[1], 1, 1), weight[:, :, None, None]
    inputs, weights = x, quantized_weight(layer, weight)
    if layer.input_bits < FLOAT_BITS:
        _report_nan(x, call)
        inputs = _through(
            x,
            quantized(x, layer.input_bits, layer.zero_sign),
            _within(layer.window, layer.input_bits),
        )
    if layer.overwrite and call.training:
        call.keep("weight", weights)

    back = weight if layer.backward_weights == "real" else weights
    back = back * weight.abs().mean() if layer.backward_weights == "scaled" else back
    if layer.backward_weights == "filter_scaled":
        back = back * weight.abs().mean(list(range(1, weight.ndim)), keepdim=True)
    seen, seen_pad = (x, 0) if layer.backward_input == "real" else (inputs, pad_value)
    known = fast(inputs, weights, window, groups, pad_value) if fast else None
    y = convolve(
        Operands(inputs, weights, pad_value),
        Operands(seen.detach(), back.detach(), seen_pad),
        window,
        groups,
        cudnn=not isinstance(layer, BinaryConv) or layer.cudnn,
        known=known,
    )
    if layer.is_binary and known is None:  # some of cuDNN's algorithms are inexact
        y = _through(y, y.detach().round())
    return _finished(layer, y, weight, bias).reshape(shape)


def _finished(layer: Binary, product: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    def spread(per_filter: Tensor) -> Tensor:
        return per_filter.reshape(-1, *[1] * (product.ndim - 2))

    scale, gain = scales(layer, weight)
    y = (product + math.prod(weight.shape[1:])) / 2 if layer.count else product
    y = y if scale is None else y * spread(scale)
    y = y if bias is None else y + spread(bias)
    y = y if gain is None else y * spread(gain)
    if layer.plain_gradient and y.requires_grad and y is not product:
        return _through(product if bias is None else product + spread(bias), y.detach())
    return y
