"""Chains of layers that are fused into one operation, on PyTorch or on the CPU kernels.

A chain on the CPU kernels falls back to PyTorch for an input that is small or in float64.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from netwright.engine.cache import Cache
from netwright.engine.context import LayerContext
from netwright.engine.cpu import batch_norm, dense, lrn
from netwright.engine.cpu.convolution import FrozenConv, Geometry, convolve
from netwright.engine.cpu.pooling import Pooling
from netwright.engine.cpu.tensors import is_for_kernels
from netwright.engine.ops import OPS, normalization
from netwright.engine.ops.linear import torch_conv
from netwright.engine.ops.normalization import Norm, bessel
from netwright.engine.plan.operations import Stage
from netwright.engine.precision import widened
from netwright.kernels.batch_norm import BIAS, GAIN, ORIGIN
from netwright.spec.graph import Node
from netwright.spec.layers import Layer
from netwright.spec.layers.linear import Conv, Dense
from netwright.spec.layers.normalization import BatchNorm, Lrn
from netwright.spec.layers.pooling import AvgPool, MaxPool

_NEGLIGIBLE = 1e-18
"""Weights below this fraction of the largest give denormal products, which are very slow."""
_GEOMETRIES_KEPT = 4
"""A layer can have several geometries, since its padding can depend on its input's size."""


@dataclass(frozen=True)
class Chain:
    """A layer and those that are fused behind it, in the order of the fields.

    `slope` is that of a leaky ReLU, or 1 for none. A ReLU commutes with the max pooling. Each
    public method is one way to run the chain, which `fusion` picks.
    """

    first: Node
    norms: tuple[Node, ...] = ()
    """A batch norm, a per-channel scale, or both. They may include `first`."""
    add: Node | None = None
    pool: Node | None = None
    slope: float = 1.0

    @functools.cached_property
    def _pooling(self) -> Pooling:
        layer = (self.pool or self.first).layer
        assert isinstance(layer, MaxPool | AvgPool)
        return Pooling(layer)

    @functools.cached_property
    def geometry(self) -> Callable[[tuple[int, ...]], Geometry | None]:
        """A cached `Geometry.of` for the chain's convolution."""
        assert isinstance(self.first.layer, Conv)
        return functools.lru_cache(64)(functools.partial(Geometry.of, self.first.layer))

    def _relu_(self, y: Tensor) -> Tensor:
        """Apply the ReLU in place, since no gradient here needs the value before it."""
        if self.slope == 1:
            return y
        return F.leaky_relu_(y, self.slope) if self.slope else y.relu_()

    def plain(self, layer: Layer, call: LayerContext, *inputs: Tensor, **stored: Tensor) -> Tensor:
        """Run the layer's formula, the pooling and the ReLU on PyTorch."""
        y = OPS[type(layer)](layer, call, *inputs, **stored)
        y = OPS[MaxPool](self.pool.layer, call, y) if self.pool else y
        assert isinstance(y, Tensor)
        return self._relu_(y)

    def conv(
        self,
        layer: Conv,
        call: LayerContext,
        x: Tensor,
        *,
        weight: Tensor,
        bias: Tensor | None = None,
    ) -> Tensor:
        """Run a convolution with its bias, ReLU and pooling on the CPU kernels."""
        if x.dtype != torch.float32 or not (geometry := self.geometry(x.shape)):
            stored = {"weight": weight} if bias is None else {"weight": weight, "bias": bias}
            return self.plain(layer, call, x, **stored)
        if self.pool:
            return self._pooling(convolve(geometry, x, weight, None), bias, self.slope)
        return convolve(geometry, x, weight, bias, self.slope)

    @functools.cached_property
    def _gradient_buffer(self) -> dense.GradientBuffer:
        return dense.GradientBuffer()

    def linear(self, layer: Dense, call: LayerContext, x: Tensor, **stored: Tensor) -> Tensor:
        """Run a large dense layer and its ReLU, reusing the memory of its weight gradient."""
        if x.dtype != torch.float32 or layer.transpose or len(layer.kept(x.shape)) != 1:
            return self.plain(layer, call, x, **stored)
        rows = x.reshape(len(x), -1)
        y = dense.linear(rows, stored["weight"], stored.get("bias"), self._gradient_buffer)
        return self._relu_(y)

    def pooling(self, layer: MaxPool | AvgPool, call: LayerContext, x: Tensor) -> Tensor:
        """Run a pooling and its ReLU on the CPU kernels."""
        if is_for_kernels(x):
            return self._pooling(x, None, self.slope)
        return self.plain(layer, call, x)

    def lrn(self, layer: Lrn, call: LayerContext, x: Tensor) -> Tensor:
        """Run local response normalisation on the CPU kernel."""
        return lrn.normalise(layer, x) if is_for_kernels(x) else self.plain(layer, call, x)

    def batch_norm(
        self, layer: BatchNorm, call: LayerContext, x: Tensor, *shortcut: Tensor, **stored: Tensor
    ) -> Tensor:
        """Run a batch norm with its shortcut and ReLU on the CPU kernels."""
        if is_for_kernels(x):
            added = shortcut[0] if shortcut else None
            y = batch_norm.batch_norm(layer, call, x, added, Norm(**stored), self.slope)
            if y is not None:
                return y
        return self._relu_(sum(shortcut, normalization.batch_norm(layer, call, x, **stored)))

    def library_batch_norm(
        self, layer: BatchNorm, call: LayerContext, x: Tensor, *shortcut: Tensor, **stored: Tensor
    ) -> Tensor:
        """Run a batch norm with its shortcut and ReLU on PyTorch, which on CUDA is cuDNN."""
        norm = Norm(**stored)
        if call.training and call.shard:
            y = _sync_batch_norm(layer, call, x, norm)
        elif not layer.epsilon or (call.training and x.numel() == x.shape[1]):
            y = normalization.batch_norm(layer, call, x, **stored)
        elif call.training:
            mean, variance = torch.zeros_like(norm.mean), torch.zeros_like(norm.mean)
            y = F.batch_norm(x, mean, variance, *norm.affine(layer), True, 1, layer.epsilon)
            count = x.numel() // x.shape[1]  # PyTorch's variance is the unbiased one
            norm.keep(layer, call, mean, variance * ((count - 1) / count * bessel(layer, call, x)))
        else:
            y = F.batch_norm(x, *norm.statistics(), *norm.affine(layer), False, 0, layer.epsilon)
        return self._relu_(y.add_(*shortcut) if shortcut else y)

    def frozen_batch_norm(self, stage: Stage) -> Callable[..., Tensor]:
        """Prepare a batch norm for inference.

        If all gains are positive, the max pooling goes first and shrinks the feature map.
        """
        layer = self.first.layer
        pool = self.pool
        assert isinstance(layer, BatchNorm)
        stored = {role: x for node in self.norms for role, x in stage.stored(node).items()}
        coefficients = batch_norm.stored_coefficients(layer, Norm(**stored), self.slope)
        rows = coefficients.rows[[ORIGIN, GAIN, BIAS], :, None, None]
        origin, gain, bias = torch.from_numpy(rows)

        def normalise(x: Tensor, *shortcut: Tensor) -> Tensor:
            if is_for_kernels(x):
                return coefficients.apply(x, *shortcut)
            if x.ndim == 4:
                x = torch.addcmul(bias, x - origin, gain)
            else:
                for node in self.norms:
                    x = stage.formula(node, x)
            return self._relu_(sum(shortcut, x))

        if pool is None:
            return normalise
        if (coefficients.rows[GAIN] > 0).all():
            return lambda x: normalise(self._pooled(stage, x))
        return lambda x: self._pooled(stage, normalise(x))

    def frozen_conv(self, stage: Stage) -> Callable[..., Tensor]:
        """Prepare a convolution for inference, with the norms folded into its weights."""
        layer = self.first.layer
        assert isinstance(layer, Conv)
        weight, bias = self._folded(stage)
        frozen: Cache[FrozenConv] = Cache(_GEOMETRIES_KEPT)

        def run(x: Tensor, *shortcut: Tensor) -> Tensor:
            if (geometry := self.geometry(x.shape)) is None:
                y = torch_conv(layer, x, weight, bias)
                y = self._relu_(y.add_(*shortcut) if shortcut else y)
            else:
                conv = frozen.get(geometry, FrozenConv, geometry, weight, bias, self.slope)
                y = conv(x, *shortcut)
            return self._pooled(stage, y) if self.pool else y

        return run

    def _pooled(self, stage: Stage, x: Tensor) -> Tensor:
        assert self.pool
        return self._pooling(x) if is_for_kernels(x) else stage.formula(self.pool, x)

    def _folded(self, stage: Stage) -> tuple[Tensor, Tensor | None]:
        """Return the convolution's weight and bias with the norms folded in."""
        stored = stage.stored(self.first)
        weight, bias = stored["weight"].detach(), stored.get("bias")
        if self.norms:
            gain = torch.ones(len(weight), dtype=torch.float64)
            shift = 0 if bias is None else bias
            for node in self.norms:
                factor, offset = _as_affine(node.layer, stage.stored(node))
                gain = gain * factor
                shift = shift * factor + offset
            weight = weight * gain.float().view(-1, *[1] * (weight.ndim - 1))
            bias = torch.as_tensor(shift).float()
        return flush_negligible(weight), bias


def _sync_batch_norm(layer: BatchNorm, call: LayerContext, x: Tensor, norm: Norm) -> Tensor:
    """Normalise by the statistics of all workers' samples, in float32.

    Only the per-channel statistics are float64, which is how every worker sends them.
    """
    assert call.shard
    wide = widened(x).movedim(1, -1)
    variance, mean = torch.var_mean(wide, tuple(range(x.ndim - 1)), correction=0)
    mean, variance = call.shard.moments(mean.double(), variance.double())
    norm.keep(layer, call, mean, variance * bessel(layer, call, x))
    weight, bias = norm.affine(layer)
    gain = weight * (variance + layer.epsilon).rsqrt()
    y = torch.addcmul(bias, wide - mean.to(wide.dtype), gain.to(wide.dtype))
    return y.movedim(-1, 1).to(x.dtype)


def _as_affine(layer: Layer, stored: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
    """Return the per-channel gain and offset of a frozen batch norm or a scale, in float64."""
    wide = {role: x.double() for role, x in stored.items()}
    if not isinstance(layer, BatchNorm):
        return wide["weight"], wide.get("bias", torch.zeros_like(wide["weight"]))
    norm = Norm(**wide)
    mean, variance = norm.statistics()
    weight, bias = norm.affine(layer)
    gain = weight * (variance + layer.epsilon).rsqrt()
    return gain, bias - mean * gain


def flush_negligible(weight: Tensor) -> Tensor:
    """Return the weights with those flushed to zero that are negligible beside the largest."""
    magnitudes = weight.abs()
    is_tiny = (magnitudes > 0) & (magnitudes < _NEGLIGIBLE * magnitudes.max().nan_to_num(0, 0))
    return weight.masked_fill(is_tiny, 0) if is_tiny.any() else weight
