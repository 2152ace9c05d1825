"""Binary and k-bit layers."""

from typing import Annotated, Literal

from pydantic import Field

from netwright.spec.layers.base import Layer
from netwright.spec.layers.linear import Conv, Dense
from netwright.spec.types import Positive

FLOAT_BITS = 32
Bits = Annotated[int, Field(ge=1, le=FLOAT_BITS)]


class Quantize(Layer):
    """At 1 bit the sign, with +1 for 0. At k bits, `x` clipped to 0..1 and rounded to 2^k levels.

    Halves round up, and a NaN stays one. Its gradient is that of the identity, within `window`.
    """

    kind = "quantize"
    shorthand = "bits"
    jumps = True
    states_gradient = True

    bits: Bits = 1
    window: Positive | None = 1.0
    """At 1 bit the gradient passes where `abs(x)` is at most this; at more, where `x` is from 0 to
    this. `null` lets it pass everywhere."""
    tent: bool = False
    """Multiply the gradient by `2 - 2 * abs(x)` (Liu et al., 2018)."""
    gradient_only: bool = False
    """Pass `x` on unchanged, and only treat the gradient so."""


class Round(Layer):
    """The nearest whole number, with halves away from 0. Its gradient is that of the identity."""

    kind = "round"
    jumps = True
    states_gradient = True


class Quantized(Layer):
    """A product of quantized inputs and quantized weights. The stored weights are real numbers."""

    jumps = True
    states_gradient = True

    input_bits: Bits = 1
    """The input is treated as by `quantize`; 32 leaves it as it is."""
    weight_bits: Bits = 1
    """1 takes the sign. More give `2 * quantize(tanh(w) / (2 * max(abs(tanh(w)))) + 1/2) - 1` (Zhou
    et al., 2016), and 32 leaves the weights as they are."""
    zero_sign: Literal[1, -1] = 1
    """That of an input or a weight of 0, at 1 bit."""
    window: Positive | None = 1.0
    """That of `quantize`, for the input's gradient."""
    weight_window: Positive | None = 1.0
    """The same for 1-bit weights, so that they stop growing once their sign is settled."""
    scale: Literal["none", "filter", "tensor"] = "none"
    """Multiply by the mean of `abs(w)`, taken as a constant: each filter's own, before the bias
    (Rastegari et al., 2016); or that of all, after the bias."""
    count: bool = False
    """Give `(product + n) / 2` for `n` terms: at 1 bit, the number of signs that agree."""
    plain_gradient: bool = False
    """Give the gradients of the bare product, as if there were no `count`, `scale` or `tanh`."""
    backward_weights: Literal["quantized", "real", "scaled", "filter_scaled"] = "quantized"
    """Those that the input's gradient goes back through. `scaled` is `quantized` times the mean of
    `abs(w)`, and `filter_scaled` times each filter's own."""
    backward_input: Literal["quantized", "real"] = "quantized"
    """That from which the weights' gradient is made. `real` is padded with zeros."""
    overwrite: bool = False
    """Each update starts from the quantized weights, and the real ones are lost."""
    packed: bool = False
    """MXNet's weights files hold its weights as bits."""

    @property
    def is_binary(self) -> bool:
        return self.input_bits == self.weight_bits == 1


class BinaryConv(Quantized, Conv):
    """A convolution of quantized inputs and weights, by default of their signs.

    The stored weights stay real, and learn through a straight-through gradient.
    """

    kind = "binary_conv"
    shorthand = "filters"
    arity = (1, 1)
    half = "never"
    saves_for_backward = None

    bias: bool = False
    pad_value: Literal[1, -1, 0] = 1
    """What the quantized input is padded with."""
    training_pad_value: Literal[1, -1, 0] | None = None
    """The same in training, if that differs."""


class BinaryDense(Quantized, Dense):
    """A dense layer of quantized inputs and weights, with the options of `binary_conv`."""

    kind = "binary_dense"
    shorthand = "units"
    arity = (1, 1)
    half = "never"

    bias: bool = False
    transpose: Literal[False] = False
