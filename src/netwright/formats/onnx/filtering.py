"""Exporters of the layers with weights or windows: convolution, pooling and normalisation."""

import math
from collections.abc import Sequence

import numpy as np

from netwright.formats.onnx.builder import END, Builder, exports
from netwright.spec.layers.linear import (
    Conv,
    Deconv,
    Dense,
    Embedding,
    Local,
    OneHot,
    Unfold,
    Variable,
    Window,
)
from netwright.spec.layers.normalization import BatchNorm, L2Norm, Lrn, Standardize
from netwright.spec.layers.pooling import (
    AvgPool,
    Blur,
    GlobalPool,
    MaxPool,
    Pool,
    PyramidPool,
    StochasticPool,
    SumPool,
)
from netwright.spec.types import FLOAT32_MAX, Array


def sliding(window: Window) -> dict[str, Sequence[int]]:
    kernel, stride, pad, dilation = window
    return {"kernel_shape": kernel, "strides": stride, "pads": pad * 2, "dilations": dilation}


@exports(Conv)
def conv(layer: Conv, b: Builder, x: str, *given: str) -> str:
    window, groups = sliding(layer.geometry(b.shape())), layer.groups_of(b.shape()[1])
    return b("Conv", x, *given or b.optional("weight"), *b.optional("bias"), group=groups, **window)


@exports(Deconv)
def deconv(layer: Deconv, b: Builder, x: str) -> str:
    b.fixes_size = b.fixes_size or bool(layer.size)
    starts, ends = np.transpose(layer.margins(b.shape())).tolist()
    window = sliding(layer.geometry(b.shape())) | {
        "pads": [*starts, *(max(end, 0) for end in ends)]
    }
    window |= {"output_padding": [max(-end, 0) for end in ends]} if min(ends) < 0 else {}
    return b(
        "ConvTranspose", x, b.stored("weight"), *b.optional("bias"), group=layer.groups, **window
    )


@exports(Unfold)
def unfold(layer: Unfold | Local, b: Builder, x: str) -> str:
    """A depthwise convolution whose filters each pick one place of the window."""
    window, channels = layer.geometry(b.shape()), b.shape()[1]
    picks = np.tile(np.eye(math.prod(window.kernel)), (channels, 1)).reshape(-1, 1, *window.kernel)
    return b("Conv", x, b.floats(picks), group=channels, **sliding(window))


@exports(Local)
def local(layer: Local, b: Builder, x: str) -> str:
    windows = b("Transpose", b.rows(unfold(layer, b, x), 2), perm=[2, 1, 0])
    y = b("Transpose", b("MatMul", b.stored("weight"), windows), perm=[2, 1, 0])
    b.fixes_size = True
    return b.reshape(b("Add", y, b.stored("bias")), [0, *b.node.outputs[0].shape[1:]])


@exports(Dense)
def dense(layer: Dense, b: Builder, x: str, *given: str) -> str:
    axis, (weight,) = len(layer.kept(b.shape())), given or b.optional("weight")
    rows = x if b.rank() == axis + 1 else b.rows(x, axis)
    if axis == 1:
        return b("Gemm", rows, weight, *b.optional("bias"), transB=int(not layer.transpose))
    weight = weight if layer.transpose else b("Transpose", weight)
    y = b("MatMul", rows, weight)
    return b("Add", y, b.stored("bias")) if layer.bias else y


@exports(Embedding, OneHot)
def lookup(layer: Embedding | OneHot, b: Builder, x: str) -> str:
    indices = b.as_ints(b.reshape(x, [-1]) if layer.flatten else x)
    if isinstance(layer, OneHot):
        return b("OneHot", indices, b.ints(layer.entries), b.floats([0, 1]))
    y = b("Gather", b.stored("weight"), indices)
    return b("Add", y, b.stored("bias")) if layer.bias else y


@exports(Variable)
def variable(layer: Variable, b: Builder, *like: str) -> str:
    return b.stored("weight")


def _pooled(
    operator: str, layer: Pool, b: Builder, x: str, *, zeros_count: bool = False, outputs: int = 1
) -> list[str]:
    """Rounding up is written as more padding at the end, which every runtime reads alike."""
    axes = zip(layer.end_pad, layer.kernel, layer.step, strict=True)
    before = list(layer.pad)
    after = [min(p + s - 1, max(k - 1, p)) if layer.rounding == "ceil" else p for p, k, s in axes]
    if zeros_count and any(layer.end_pad):
        x = b("Pad", x, b.ints([0, 0, *before, 0, 0, *layer.end_pad]))
        before, after = [0, 0], np.subtract(after, layer.end_pad).tolist()
    window = {"kernel_shape": layer.kernel, "strides": layer.step, "pads": before + after}
    return b.several(outputs, operator, x, **window)


def _over_padded(
    operator: str, layer: Pool, b: Builder, x: str, fill: float = 0, margin: float | None = None
) -> str:
    """With all the padding in the open, for windows that may lie wholly in it."""
    beyond = [(step - 1) * (layer.rounding == "ceil") for step in layer.step]
    x = b(
        "Pad",
        x,
        b.ints([0, 0, *layer.pad, 0, 0, *layer.end_pad]),
        fill if margin is None else margin,
    )
    x = b("Pad", x, b.ints([0] * 6 + beyond), fill)
    # ONNX Runtime would fold a padding of zeros into the pooling, which then refuses it.
    return b(operator, b("Max", x, -FLOAT32_MAX), kernel_shape=layer.kernel, strides=layer.step)


@exports(SumPool)
def sum_pool(layer: SumPool, b: Builder, x: str) -> str:
    return b("Mul", _over_padded("AveragePool", layer, b, x), math.prod(layer.kernel))


@exports(MaxPool)
def max_pool(layer: MaxPool, b: Builder, x: str) -> list[str]:
    if layer.may_be_empty:
        return [_over_padded("MaxPool", layer, b, x, -FLOAT32_MAX)]
    y, *places = _pooled("MaxPool", layer, b, x, outputs=len(layer.output_names))
    # ONNX counts the places through the whole batch.
    return [y, *(b.as_floats(b("Mod", each, b("ReduceProd", b.sizes(x, 2)))) for each in places)]


@exports(AvgPool)
def avg_pool(layer: AvgPool, b: Builder, x: str) -> list[str]:
    if layer.may_be_empty:
        ones = b("Expand", 1, b("Concat", b.ints([1, 1]), b.sizes(x, 2), axis=0))
        shares = _over_padded("AveragePool", layer, b, ones, margin=int(layer.count_padding))
        return [b("Div", _over_padded("AveragePool", layer, b, x), b("Max", shares, 1e-30))]
    return _pooled("AveragePool", layer, b, x, zeros_count=layer.count_padding)


@exports(StochasticPool)
def stochastic_pool(layer: StochasticPool, b: Builder, x: str) -> str:
    (squares,), (values,) = (_pooled("AveragePool", layer, b, y) for y in (b("Mul", x, x), x))
    return b("Div", squares, b("Add", values, float(np.finfo(np.float32).tiny)))


@exports(Blur)
def blur(layer: Blur, b: Builder, x: str) -> str:
    window = Window((len(layer.taps),) * 2, layer.stride, (layer.margin,) * 2, (1, 1))
    return b(
        "Conv", x, b.floats(layer.filters(b.shape()[1])), group=b.shape()[1], **sliding(window)
    )


@exports(GlobalPool)
def global_pool(layer: GlobalPool, b: Builder, x: str) -> str:
    return b("GlobalAveragePool" if layer.mode == "avg" else "GlobalMaxPool", x)


@exports(PyramidPool)
def pyramid_pool(layer: PyramidPool, b: Builder, x: str) -> str:
    b.fixes_size = True
    operator, is_avg = "MaxPool" if layer.mode == "max" else "AveragePool", layer.mode == "avg"
    levels = [
        _pooled(operator, pool, b, x, zeros_count=is_avg)[0] for pool in layer.pools(b.shape())
    ]
    return levels[0] if layer.levels == 1 else b("Concat", *map(b.rows, levels), axis=1)


@exports(BatchNorm)
def batch_norm(layer: BatchNorm, b: Builder, x: str) -> str:
    mean, variance = b.array("mean"), b.array("variance")
    weight, bias = (
        map(b.array, ("weight", "bias")) if layer.affine else (np.ones_like(mean), 0 * mean)
    )
    weight, axis = np.ones_like(mean) if layer.fixed_weight else weight, layer.axis % b.rank()
    if layer.summed:
        count = b.array("count").item()
        mean, variance = (sums / count if count else 0 * sums for sums in (mean, variance))
    if layer.acts_as != "train" and axis == 1:
        tensors = map(
            b.floats, (weight, bias, mean, variance), ("weight", "bias", "mean", "variance")
        )
        return b("BatchNormalization", x, *tensors, epsilon=layer.epsilon)

    def spread(values: Array) -> str:
        return b.floats(values.reshape(-1, *[1] * (b.rank() - axis - 1)))

    others, is_batch = [each for each in range(b.rank()) if each != axis], layer.acts_as == "train"
    centred = b("Sub", x, b("ReduceMean", x, axes=others) if is_batch else spread(mean))
    squares = (
        b("ReduceMean", b("Mul", centred, centred), axes=others) if is_batch else spread(variance)
    )
    y = b("Div", centred, b("Sqrt", b("Add", squares, layer.epsilon)))
    return b("Add", b("Mul", y, spread(weight)), spread(bias))


@exports(Standardize)
def standardize(layer: Standardize, b: Builder, x: str) -> str:
    if not (axes := list(range(1 if layer.across_channels else 2, b.rank()))):
        return b("Sub", x, x)
    y = b("Sub", x, b("ReduceMean", x, axes=axes))
    if not layer.divide:
        return y
    return b(
        "Div", y, b("Add", b("Sqrt", b("ReduceMean", b("Mul", y, y), axes=axes)), layer.epsilon)
    )


@exports(L2Norm)
def l2_norm(layer: L2Norm, b: Builder, x: str) -> str:
    sums = b("ReduceSum", b("Mul", x, x), b.ints(layer.axes(b.rank())))
    y = b("Div", x, b("Sqrt", b("Add", sums, layer.epsilon)))
    return (
        b("Mul", y, b.stored("weight", 0 if layer.shared else b.rank() - 2)) if layer.affine else y
    )


@exports(Lrn)
def lrn(layer: Lrn, b: Builder, x: str) -> str:
    size, margin = layer.size, layer.size // 2
    if layer.within_channel:
        squares = b("Pad", b("Mul", x, x), b.ints([0, 0, margin, margin] * 2))
        means = b("AveragePool", squares, kernel_shape=[size, size])
    elif b.rank() == 4 and min(layer.alpha, layer.beta) > 0:
        return b("LRN", x, size=size, alpha=layer.alpha, beta=layer.beta, bias=layer.k)
    else:  # which runtimes' own LRN refuses
        squares = b("Pad", b("Mul", x, x), b.ints([0, margin, *[0] * (b.rank() - 2)] * 2))
        shifted = (b.slice(squares, [i], [i + 1 - size or END], [1]) for i in range(size))
        means = b("Mean", *shifted)
    return b("Mul", x, b("Pow", b("Add", b("Mul", means, layer.alpha), layer.k), -layer.beta))
