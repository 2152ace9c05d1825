"""Convolution, transposed convolution and dense layers, as the head of a chain."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from netwright.engine.context import PassContext
from netwright.engine.cpu import idle_taps, methods, windows
from netwright.engine.cpu.copies import flatten, unflatten
from netwright.engine.cpu.epilogue_plan import EpiloguePlan
from netwright.engine.cpu.methods import Filters, Problem
from netwright.engine.cpu.steps.base import EngineView, Shapes, keyed
from netwright.engine.cpu.steps.head import Head, Passes
from netwright.engine.cpu.tape import Gradient, Key, Tape, grid_of
from netwright.engine.ops.normalization import Norm
from netwright.kernels.expressions import RESULT
from netwright.kernels.feature_maps import FeatureMap, Window
from netwright.kernels.jit.program import Recorder
from netwright.kernels.jit.vectors import Pointer
from netwright.model.denormals import without_denormals
from netwright.spec.graph import Node
from netwright.spec.layers import Layer
from netwright.spec.layers.linear import Conv, Deconv, Dense
from netwright.spec.layers.normalization import BatchNorm

MAX_DENSE_WEIGHTS = 4_000_000
"""A larger dense layer is bound by memory, and packing its weights would only add to that."""


class Convolution(Head):
    """A product with stored weights. At inference, the affine layers behind it are `folded` in.

    A dense layer is a 1x1 convolution of its flattened input. A transposed convolution is the
    input gradient of the convolution that leads from its output to its input.
    """

    def __init__(self, node: Node, folded: tuple[Node, ...] = (), *, frozen: bool = False) -> None:
        self.nodes = (node, *folded)
        self._node = node
        self._frozen = frozen
        self._is_transposed = isinstance(node.layer, Deconv)

    @staticmethod
    def takes(node: Node) -> bool:
        layer = node.layer
        return type(layer) in (Conv, Deconv, Dense) and len(node.inputs) == 1

    def kernel(self, shapes: Shapes) -> str:
        if self._is_transposed:
            return "transposed"
        return methods.choose(self.problem(shapes), 1, is_frozen=self._frozen).name

    def fits(self, shapes: Shapes) -> bool:
        layer, shape = self._node.layer, shapes[self._node.inputs[0]]
        if isinstance(layer, Dense):
            is_small = math.prod(self._node.slots["weight"].shape) <= MAX_DENSE_WEIGHTS
            return is_small and len(layer.kept(shape)) == 1
        return len(shape) == 4

    def tensors(self, engine: EngineView, context: PassContext) -> dict[Key, Tensor]:
        stored = engine.stored(self._node, context)
        return keyed(self._node, self._folded(engine, stored) if self._frozen else stored)

    def passes(self, tape: Tape) -> Passes:
        node = self._node
        (value,) = node.inputs
        x = tape.views[value]
        is_flattened = isinstance(node.layer, Dense) and x.height * x.width > 1
        x = flatten(tape.recorder, x) if is_flattened else x
        problem = self.problem(tape.shapes)
        filters = self._filters(tape.tensors[node, "weight"], problem)

        def direct(source: FeatureMap, plan: EpiloguePlan) -> None:
            for rows, columns in idle_taps.zones(problem, source, is_frozen=self._frozen):
                sizes, taps = idle_taps.dropped(problem, filters, source, rows, columns)
                self.convolve(tape, tape.recorder, sizes, source, plan.sliced(rows, columns), taps)

        def transposed(source: FeatureMap, plan: EpiloguePlan) -> None:
            def phase(window: Window, rows: range, columns: range, part: EpiloguePlan) -> None:
                swapped = problem.groups, problem.filters, problem.channels
                taps = filters.transposed(rows, columns)
                sizes = Problem(part.grid, *swapped, window)
                self.convolve(tape, tape.recorder, sizes, source, part, taps)

            windows.transposed(tape.recorder, problem.window, plan, phase)

        forward, back = (transposed, direct) if self._is_transposed else (direct, transposed)

        def backward(dy: FeatureMap) -> None:
            if (place := tape.tensor_gradient((node, "weight"))) is not None:
                saved = x if is_flattened else tape.saved(value)
                pair = (dy, saved) if self._is_transposed else (saved, dy)
                gradient = self._filters(place, problem)
                method = methods.choose(problem, tape.recorder.threads, is_frozen=False)
                method.weight_gradient(tape.recorder, *pair, gradient)
            if not is_flattened:
                tape.add_gradient(value, Gradient(producer=lambda plan: back(dy, plan)))
            elif value in tape.tracked:
                back(dy, EpiloguePlan.storing(flat := FeatureMap.new(x.grid, x.channels)))
                unflatten(tape.recorder, flat, dx := tape.new_map(value))
                tape.add_gradient(value, Gradient([dx]))

        has_bias = (node, "bias") in tape.tensors
        output = RESULT + tape.load((node, "bias")) if has_bias else RESULT
        return Passes(lambda plan: forward(x, plan), output, backward)

    def convolve(
        self,
        tape: Tape,
        recorder: Recorder,
        problem: Problem,
        x: FeatureMap,
        plan: EpiloguePlan,
        filters: Filters | None = None,
    ) -> None:
        """Record a convolution with the layer's weights, or with another view of them."""
        filters = filters or self._filters(tape.tensors[self._node, "weight"], problem)
        method = methods.choose(problem, recorder.threads, is_frozen=self._frozen)
        key = self, filters, problem.window.height, problem.window.width, method.layout
        packed = tape.derived(key, method.packed_size, lambda r, at: method.pack(r, filters, at))
        method.convolve(recorder, x, packed, plan)

    def problem(self, shapes: Shapes) -> Problem:
        """Return the convolution's sizes, or for a transposed one those of its transpose."""
        layer = self._node.layer
        x, y = shapes[self._node.inputs[0]], shapes[self._node.outputs[0]]
        if isinstance(layer, Dense):
            return Problem(grid_of(y), 1, math.prod(x[1:]), y[1], Window(1, 1))
        assert isinstance(layer, Conv | Deconv)
        kernel, stride, pad, dilation = layer.geometry(x)
        groups = layer.groups_of(x[1])
        if isinstance(layer, Deconv):
            pad = tuple(start for start, _ in layer.margins(x))
            x, y = y, x
        # With one output the stride is free, and this one spares the transpose most of its taps.
        stride = tuple(k if n == 1 else s for k, n, s in zip(kernel, y[2:], stride, strict=True))
        window = Window(*kernel, *stride, *pad, *dilation)
        return Problem(grid_of(y), groups, x[1] // groups, y[1] // groups, window)

    def _filters(self, data: Pointer, problem: Problem) -> Filters:
        """Return the view of the weights, which for a convolution are channels-last."""
        layer = self._node.layer
        _, _, channels, filters, window = problem
        size = window.taps * channels
        if isinstance(layer, Dense) and layer.transpose:
            return Filters(data, 0, 1, 0, 0, filters)
        return Filters(data, filters * size, size, window.width * channels, channels, 1)

    def _folded(self, engine: EngineView, stored: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the weight and the bias with the affine layers folded in."""
        weight = stored["weight"].detach()
        if len(self.nodes) > 1:
            gain = torch.ones(len(weight), dtype=torch.float64)
            shift = stored.get("bias", 0)
            for node in self.nodes[1:]:
                factor, offset = _as_affine(node.layer, engine.stored(node))
                gain = gain * factor
                shift = shift * factor + offset
            weight = weight * gain.float().view(-1, *[1] * (weight.ndim - 1))
            stored = {"bias": torch.as_tensor(shift).float()}
        return stored | {"weight": torch.from_numpy(without_denormals(weight.numpy()))}


def _as_affine(layer: Layer, stored: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
    """Return the per-channel gain and offset of a frozen batch norm or a scale, in float64."""
    wide = {role: x.double() for role, x in stored.items()}
    if not isinstance(layer, BatchNorm):
        return wide["weight"], wide.get("bias", torch.zeros_like(wide["weight"]))
    mean, gain, bias = Norm(**wide).frozen(layer)
    return gain, bias - mean * gain
