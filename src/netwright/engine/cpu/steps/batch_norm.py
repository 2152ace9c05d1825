"""Batch norm in training, within a chain."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from netwright.engine.context import PassContext
from netwright.engine.cpu.epilogue_plan import PartialSums
from netwright.engine.cpu.steps.base import EngineView, keyed
from netwright.engine.cpu.tape import Key, Tape
from netwright.kernels import batch_norm as kernels
from netwright.kernels.batch_norm import BIAS, GAIN, OFFSET, ORIGIN, SLOPE, TERMS
from netwright.kernels.expressions import Expr, load
from netwright.kernels.feature_maps import FeatureMap
from netwright.kernels.jit.ir import ceil_div
from netwright.kernels.jit.memory import Address, allocate
from netwright.kernels.jit.vectors import Pointer
from netwright.spec.graph import Node
from netwright.spec.layers.normalization import BatchNorm
from netwright.spec.types import Array

_STATISTICS = "mean", "variance", "count"


def tensors(nodes: Sequence[Node], engine: EngineView, context: PassContext) -> dict[Key, Tensor]:
    """Return the tensors of a batch norm, and of the scale that may follow it, under the first."""
    layer = nodes[0].layer
    assert isinstance(layer, BatchNorm)
    stored = {role: x for node in nodes for role, x in engine.stored(node, context).items()}
    if layer.fixed_weight:
        stored.pop("weight", None)
    return keyed(nodes[0], stored)


class Normalisation:
    """One batch norm on one tape, whose input `x` has been stored."""

    def __init__(self, tape: Tape, node: Node, x: FeatureMap) -> None:
        assert isinstance(node.layer, BatchNorm)
        self._tape = tape
        self._node = node
        self._layer = node.layer
        self._x = x
        self._moments = allocate(4 * x.channels)
        table = allocate(len(TERMS) * x.channels)
        self._norm = kernels.Norm(x.channels, float(node.layer.epsilon), self._moments, table)
        self._shard = shard = tape.shards.get(node)
        self._count = (shard.total if shard else x.images) * x.height * x.width
        self._centred = load(x) - self._term(ORIGIN)
        self.output = self._centred * self._term(GAIN) + self._term(BIAS)

    def forward(self, sums: PartialSums, shift: Pointer | None) -> None:
        """Turn the sums of `x - shift` and of its square into the coefficients of `output`."""
        tape, layer = self._tape, self._layer
        totals = sums.exact_totals(tape.recorder, 2)
        self._launch(kernels.moments, self._x, totals, sums.pitch, shift)
        if self._shard:
            tape.recorder.pause(functools.partial(_share_moments, self._node), self._moments)

        old, new = [], []
        for role in (role for role in _STATISTICS if role in self._node.params):
            name = self._node.params[role]
            # A statistic that an earlier layer shares goes on from where that one left it.
            earlier = tape.statistics.offsets.get(name)
            block = Address(tape.statistics.slot)
            old.append(tape.tensors[self._node, role] if earlier is None else block + earlier)
            new.append(tape.statistics.add(name, self._x.channels))
        weight = 1.0 if layer.summed else float(layer.momentum)
        bessel = self._count / max(self._count - 1, 1) if layer.unbiased else 1
        weights = 1.0 - layer.momentum, weight, weight * bessel
        affine = (tape.tensors.get((self._node, role)) for role in ("weight", "bias"))
        self._launch(kernels.coefficients, *affine, kernels.Running((*old,), (*new,), *weights))

    def gradient_sums(self, dy: Expr) -> list[Expr]:
        """Return what `backward` needs summed, given the gradient of `output`."""
        return [dy, dy * self._centred]

    def backward(self, sums: PartialSums, dy: FeatureMap, *, to_input: bool) -> Expr:
        """Write the gradients of the weight and the bias, and return that of `x`."""
        tape = self._tape
        totals = sums.exact_totals(tape.recorder, 2)
        places = (tape.tensor_gradient((self._node, role)) for role in ("weight", "bias"))
        d_moments = allocate(4 * self._x.channels)
        self._launch(kernels.gradients, totals, sums.pitch, *places, d_moments)
        if to_input:
            if self._shard:
                tape.recorder.pause(functools.partial(_sum_gradients, self._node), d_moments)
            self._launch(kernels.backward_coefficients, d_moments, float(self._count))
        rest = self._centred * self._term(SLOPE) + self._term(OFFSET)
        return load(dy) * self._term(GAIN) + rest

    def _term(self, row: int) -> Expr:
        return load(FeatureMap.vector(self._norm.term(row, 0), self._x.channels))

    def _launch(self, kernel: Callable[..., None], *arguments: Any) -> None:
        jobs = ceil_div(self._x.channels, kernels.SPAN)
        self._tape.recorder.launch(kernel, jobs)(self._norm, *arguments)


def _as_rows(buffer: Array) -> Tensor:
    return torch.from_numpy(buffer.view(np.float64).reshape(2, -1))


def _share_moments(node: Node, context: PassContext, buffer: Array) -> None:
    """Replace this worker's moments by those of the whole batch."""
    rows = _as_rows(buffer)
    rows.copy_(torch.stack(context.shards[node].moments(*rows)))


def _sum_gradients(node: Node, context: PassContext, buffer: Array) -> None:
    """Make the same all-reduce as the backward pass of `BatchShard.moments`."""
    rows = _as_rows(buffer)
    rows.copy_(context.shards[node].all_reduce(rows))
