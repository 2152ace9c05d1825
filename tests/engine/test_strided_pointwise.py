"""Strided 1x1 convolutions of few channels, whose weight gradient oneDNN gets wrong."""

import numpy as np
import pytest
import torch
from helpers import error
from subjects import Subject, check
from torch.utils._python_dispatch import TorchDispatchMode

import netwright
from netwright.engine.convolution import Operands, convolve
from netwright.spec.layers.linear import Window


@netwright.layer("Projection")
class Projection(torch.nn.Conv2d):
    def __init__(self):
        super().__init__(2, 5, 1, 3)


class RefusingTheFaultyCall(TorchDispatchMode):
    """Fails on any CPU where some would corrupt the memory of the whole test run."""

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        if function is torch.ops.aten.convolution_backward.default:
            _, x, weight, _, stride, pad, *_, wanted = arguments
            is_row_major = all(t.stride() == torch.empty(t.shape).stride() for t in (x, weight))
            is_pointwise = max(weight.shape[2:]) == 1 and not any(pad)
            assert is_row_major or not (wanted[1] and is_pointwise and max(stride) > 1)
        return function(*arguments, **keywords or {})


POINTWISE = {"filters": 6, "kernel": 1, "stride": 3}
LAYERS = [
    {"conv": POINTWISE},
    {"conv": POINTWISE | {"stride": [1, 2]}},
    {"conv": POINTWISE | {"dilation": 2}},
    {"conv": POINTWISE | {"groups": 2}},
    {"conv": POINTWISE | {"pad": 1}},
    {"conv": POINTWISE | {"cudnn": False}},
    {"binary_conv": POINTWISE},
    {"binary_conv": POINTWISE | {"pad": 3, "pad_value": 1}},
    "Projection",
]


@pytest.mark.parametrize("layer", LAYERS, ids=str)
def test_value_and_gradient(layer):
    with RefusingTheFaultyCall():
        check(Subject([layer], {"x": [16, 2, 18, 18]}), training=True)


def test_the_weights_gradient_sums_the_pixels_that_are_read():
    subject = Subject([{"conv": POINTWISE}], {"x": [48, 2, 18, 17]})
    pixels = subject.point[subject.graph.input_value("x")][:, :, ::3, ::3]
    got = subject.run("tuned", True, dtype=torch.float32)[1]["conv1.weight"]
    assert error(got[..., 0, 0], np.einsum("nchw,nfhw->fc", pixels, subject.weighting[0])) < 1e-5


def test_a_single_filter_whose_first_stride_is_arbitrary():
    """PyTorch's CPU code refuses to give such a weight its gradient."""
    x = torch.randn(1, 96, 1, 3).contiguous(memory_format=torch.channels_last)
    weight = torch.randn(960).as_strided((1, 96, 5, 2), (96, 1, 192, 96)).requires_grad_()
    window = Window((5, 2), (1, 1), (2, 1), (1, 1))
    y = convolve(Operands(x, weight), Operands(x, weight.detach()), window, 1, cudnn=False)
    plain = weight.detach().flatten().reshape(weight.shape).requires_grad_()
    (wanted,) = torch.autograd.grad(
        torch.conv2d(x.contiguous(), plain, padding=(2, 1)).sum(), plain
    )
    torch.testing.assert_close(torch.autograd.grad(y.sum(), weight)[0], wanted)
