"""Exporters of pooling."""

import math

import numpy as np

from netwright.formats.onnx.builder import Builder, exports
from netwright.formats.onnx.ops.linear import sliding
from netwright.spec.layers.linear import Window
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
from netwright.spec.types import FLOAT32_MAX


def _pooled(
    operator: str, layer: Pool, b: Builder, x: str, *, zeros_count: bool = False, outputs: int = 1
) -> list[str]:
    """Add a pooling. Rounding up becomes more padding at the end, which runtimes read alike."""
    before = list(layer.pad)
    after = np.add(layer.end_pad, layer.overhang).tolist()
    if zeros_count and any(layer.end_pad):  # OpenCV 4 ignores `count_include_pad`
        x = b("Pad", x, b.ints([0, 0, *before, 0, 0, *layer.end_pad]))
        if any(np.greater_equal(after, layer.kernel)):
            x = _unfused(b, x)
        before, after = [0, 0], list(layer.overhang)
    window = {"kernel_shape": layer.kernel, "strides": layer.step, "pads": before + after}
    return b.several(outputs, operator, x, **window)


def _over_padded(
    operator: str, layer: Pool, b: Builder, x: str, fill: float = 0, margin: float | None = None
) -> str:
    """Add a pooling after explicit padding, for windows that may lie wholly in the padding."""
    x = b(
        "Pad",
        x,
        b.ints([0, 0, *layer.pad, 0, 0, *layer.end_pad]),
        fill if margin is None else margin,
    )
    x = b("Pad", x, b.ints([0] * 6 + list(layer.overhang)), fill)
    return b(operator, _unfused(b, x), kernel_shape=layer.kernel, strides=layer.step)


def _unfused(b: Builder, padded: str) -> str:
    """Keep ONNX Runtime from folding a wide padding into the pooling, which would refuse it."""
    return b("Max", padded, -math.inf)


@exports(SumPool)
def sum_pool(layer: SumPool, b: Builder, x: str) -> str:
    return b("Mul", _over_padded("AveragePool", layer, b, x), math.prod(layer.kernel))


@exports(MaxPool)
def max_pool(layer: MaxPool, b: Builder, x: str) -> list[str]:
    if layer.may_be_empty and len(layer.output_names) > 1:
        raise b.refuse("it gives indices, and a window may have none")
    if layer.may_be_empty:
        return [_over_padded("MaxPool", layer, b, x, -FLOAT32_MAX)]
    y, *indices = _pooled("MaxPool", layer, b, x, outputs=len(layer.output_names))
    # ONNX counts the indices through the whole batch.
    return [y, *(b.as_floats(b("Mod", each, b("ReduceProd", b.sizes(x, 2)))) for each in indices)]


@exports(AvgPool)
def avg_pool(layer: AvgPool, b: Builder, x: str) -> list[str]:
    if layer.may_be_empty:
        ones = b("Expand", 1, b("Concat", b.ints([1, 1]), b.sizes(x, 2), axis=0))
        shares = _over_padded("AveragePool", layer, b, ones, margin=int(layer.count_padding))
        return [b("Div", _over_padded("AveragePool", layer, b, x), b("Max", shares, 1e-30))]
    return _pooled("AveragePool", layer, b, x, zeros_count=layer.count_padding)


@exports(StochasticPool)
def stochastic_pool(layer: StochasticPool, b: Builder, x: str) -> str:
    squares = _over_padded("AveragePool", layer, b, b("Mul", x, x))
    values = _over_padded("AveragePool", layer, b, x)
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
    operator = "MaxPool" if layer.mode == "max" else "AveragePool"
    is_avg = layer.mode == "avg"
    levels = [
        _pooled(operator, pool, b, x, zeros_count=is_avg)[0] for pool in layer.pools(b.shape())
    ]
    return levels[0] if layer.levels == 1 else b("Concat", *map(b.rows, levels), axis=1)
