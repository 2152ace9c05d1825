"""Binary layers at inference, and the steps in which their inputs travel as packed signs.

A step that is given floats where signs were planned takes them too. That happens after a region
has fallen back on the formulas, so as not to lose a NaN.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from netwright.engine.cpu import xnor
from netwright.engine.cpu.copies import flatten
from netwright.engine.cpu.epilogue_plan import EpiloguePlan
from netwright.engine.cpu.steps.base import EngineView, Shapes, Step, Unfit
from netwright.engine.cpu.steps.pooling import pool, window_of
from netwright.engine.cpu.tape import Tape, grid_of
from netwright.engine.ops import binary
from netwright.kernels import xnor as kernels
from netwright.kernels.feature_maps import FeatureMap
from netwright.kernels.jit.ir import ceil_div
from netwright.kernels.xnor_counts import methods
from netwright.spec.graph import Node, Value
from netwright.spec.layers.binary import BinaryConv, BinaryDense
from netwright.spec.layers.pooling import MaxPool


def _signs_after(engine: EngineView, chain: Sequence[Node], zero_sign: int) -> xnor.Signs:
    """Fold a monotonic chain and a sign into thresholds."""

    def function(x: Tensor) -> Tensor:
        y = x[:, :, None, None]
        for node in chain:
            y = engine.formula(node, y)
        return binary.quantized(y, 1, zero_sign)[:, :, 0, 0]

    if (signs := xnor.Signs.after(function, chain[0].inputs[0].shape[1])) is None:
        raise Unfit
    return signs


def _packed_output(tape: Tape, value: Value) -> FeatureMap:
    shape = tape.shapes[value]
    tape.packed.add(value)
    tape.views[value] = FeatureMap.new(grid_of(shape), ceil_div(shape[1], kernels.WORD))
    return tape.views[value]


def _frozen(tape: Tape, step: Step) -> Any:
    assert tape.frozen
    return tape.frozen.objects[step]


class Packing(Step):
    """The signs of a monotonic chain of layers."""

    def __init__(self, chain: Sequence[Node], zero_sign: int) -> None:
        self.nodes = tuple(chain)
        self._zero_sign = zero_sign

    def kernel(self, shapes: Shapes) -> str:
        return "packed signs"

    def freeze(self, engine: EngineView) -> xnor.Signs:
        return _signs_after(engine, self.nodes, self._zero_sign)

    def record(self, tape: Tape) -> None:
        x = tape.views[self.nodes[0].inputs[0]]
        signs = _frozen(tape, self).for_kernels(tape.non_finite_flag())
        words = _packed_output(tape, self.nodes[-1].outputs[0])
        tape.recorder.launch(kernels.pack, x.images * x.height)(x, signs, words)


class SignPooling(Step):
    """Max pooling of packed signs, which is the bitwise OR over each window."""

    def __init__(self, node: Node) -> None:
        self.nodes = (node,)

    def kernel(self, shapes: Shapes) -> str:
        return "packed signs"

    def record(self, tape: Tape) -> None:
        (node,) = self.nodes
        (source,), (value,) = node.inputs, node.outputs
        assert isinstance(node.layer, MaxPool)
        is_packed = source in tape.packed
        y = _packed_output(tape, value) if is_packed else tape.output(value)
        window = window_of(node.layer)
        pool(
            tape.recorder,
            tape.views[source],
            window,
            "or" if is_packed else "max",
            EpiloguePlan.storing(y),
        )


class BinaryLayer(Step):
    """A binary layer, fused with the chain to the next one's signs or with a shortcut."""

    def __init__(self, node: Node, chain: Sequence[Node], zero_sign: int, add: Node | None) -> None:
        self.nodes = (node, add) if add else (node, *chain)
        self._chain = chain
        self._zero_sign = zero_sign
        self._shortcuts = [x for x in add.inputs if x not in node.outputs] if add else []
        assert isinstance(node.layer, BinaryConv | BinaryDense)
        self._layer = node.layer

    def kernel(self, shapes: Shapes) -> str:
        return f"XNOR, {methods()[0]}"

    def fits(self, shapes: Shapes) -> bool:
        layer, shape = self._layer, shapes[self.nodes[0].inputs[0]]
        is_flat = isinstance(layer, BinaryDense) and len(layer.kept(shape)) == 1
        return super().fits(shapes) and (is_flat or isinstance(layer, BinaryConv))

    def freeze(self, engine: EngineView) -> xnor.BinaryFilters:
        layer, node = self._layer, self.nodes[0]
        stored = engine.stored(node)
        if not all(tensor.isfinite().all() for tensor in stored.values()):
            raise Unfit
        weight = stored["weight"]
        window, _, pad_value = binary.as_convolution(layer, node.inputs[0].shape)
        scale, gain = binary.scales(layer, weight)
        signs = binary.quantized(weight, 1, layer.zero_sign)
        signs = signs.reshape(*weight.shape[:2], *window.kernel)
        terms = scale, stored.get("bias"), gain
        filters = xnor.BinaryFilters(signs, window, pad_value, count=layer.count, terms=terms)
        if self._chain:
            filters.pack_output(_signs_after(engine, self._chain, self._zero_sign))
        return filters

    def record(self, tape: Tape) -> None:
        source, value = self.nodes[0].inputs[0], self.nodes[-1].outputs[0]
        filters: xnor.BinaryFilters = _frozen(tape, self)
        x = tape.views[source]
        if isinstance(self._layer, BinaryDense):
            x = flatten(tape.recorder, x)
        signs = None
        if source not in tape.packed:
            plain = xnor.Signs.plain(filters.channels, self._layer.zero_sign)
            signs = plain.for_kernels(tape.non_finite_flag())
        y = _packed_output(tape, value) if self._chain else tape.output(value)
        filters.convolve(tape.recorder, x, signs, y, *(tape.views[x] for x in self._shortcuts))
