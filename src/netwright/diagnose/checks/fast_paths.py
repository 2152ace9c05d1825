"""Each fast path against the plain one, on equal inputs: values and gradients."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from netwright.diagnose.checks.derivatives import varying_values
from netwright.diagnose.checks.trace import Trace
from netwright.diagnose.tensors import (
    backward,
    distance,
    jittered,
    noise,
    plain_copy,
    seeded,
    size,
)
from netwright.engine import flags
from netwright.engine.call import Pass
from netwright.engine.cpu import xnor
from netwright.engine.engine import Engine
from netwright.engine.ops.binary import quantized
from netwright.engine.plan.operations import Operation
from netwright.findings import Finding, finding, listening
from netwright.spec.graph import Node, Value
from netwright.spec.layers.activation import Relu
from netwright.spec.layers.binary import Quantized
from netwright.spec.layers.normalization import BatchNorm
from netwright.spec.layers.plugin import Plugin
from netwright.spec.layers.pooling import MaxPool
from netwright.spelling import option

TOLERANCE = 2e-3
_PLUGIN_TRIES = 4
"""Rounding may flip a tie within a plugin, where it cannot be masked, but not at every try."""


class Gap(NamedTuple):
    distance: float
    what: str
    at_border: bool = False


def check_fast_paths(trace: Trace, engine: Engine) -> Iterator[Finding]:
    """`engine` is in float32, and has the trace's tensors."""
    for operation, gap in gaps(trace, engine):
        if gap.distance > TOLERANCE:
            yield _differs(operation, gap, engine)


def gaps(trace: Trace, engine: Engine) -> Iterator[tuple[Operation, Gap]]:
    """The widest of each operation, in the plan for training and in that for inference."""
    varying, failed, seen = varying_values(trace), set[Node](), set[tuple[Node, ...]]()
    is_plain = not engine.tuned and engine.device.type == "cpu"
    for training in (True, False) if trace.training else (False,):
        for operation, inputs in _operations(trace, engine, training):
            node = operation.nodes[0]
            acts_alike = not operation.prepare and not isinstance(node.layer, BatchNorm | Plugin)
            if not failed.isdisjoint(operation.nodes) or (acts_alike and operation.nodes in seen):
                continue
            seen.add(operation.nodes)
            trial = _Trial(trace, engine, operation, varying, training)
            if isinstance(node.layer, Plugin):
                gap = trial.of_plugin()
            elif is_plain or node.is_score or _chooses(node):
                continue
            else:
                gap = trial.gap(inputs)
            failed.update(operation.nodes if gap.distance > TOLERANCE else ())
            yield operation, gap


def _chooses(node: Node) -> bool:
    """Rounding could tip its choice. A layer of signs is exact on equal inputs, and is compared."""
    return node.layer.jumps and not node.layer.states_gradient


def _operations(
    trace: Trace, engine: Engine, training: bool
) -> list[tuple[Operation, list[Tensor]]]:
    """With the inputs of the trace, or those of the plan where it packs them into bits."""
    graph, found = trace.graph, []

    def probe(operation: Operation, inputs: Sequence[Tensor]) -> None:
        pairs = zip(operation.inputs, inputs, strict=True)
        found.append((operation, [x if _is_packed(v, x) else trace.values[v] for v, x in pairs]))

    fed = {value: engine.tensor(trace.values[value].numpy()) for value in graph.sources}
    asked = [*graph.ends(scores=False), *(graph.losses if training else ())]
    # Statistics that training has yet to fill may overflow this pass, which is no fault.
    with torch.set_grad_enabled(training), engine.running(), listening(lambda _: None):
        engine.forward(graph, fed, list(dict.fromkeys(asked)), Pass(training), probe)
    return found


def _is_packed(value: Value, x: Tensor) -> bool:
    return not x.is_floating_point() and tuple(x.shape[1:]) != value.shape[1:]


def _unpacked(value: Value, x: Tensor) -> Tensor:
    return xnor.unpacked(x.numpy(), value.shape[1]) if _is_packed(value, x) else x


class _Trial:
    """One operation, run both ways."""

    def __init__(
        self,
        trace: Trace,
        engine: Engine,
        operation: Operation,
        varying: set[Value],
        training: bool,
    ) -> None:
        self._trace, self._engine, self._operation = trace, engine, operation
        self._varying, self._training, self._random = varying, training, seeded()
        self._dtype = torch.float32

    def of_plugin(self) -> Gap:
        """Its plain path is the one that it takes in float64, without cuDNN and oneDNN."""
        node, best = self._operation.nodes[0], Gap(math.inf, "")
        if self._trace.is_random(node, self._training):
            return Gap(0, "")
        self._dtype, inputs = torch.float64, self._trace.inputs(node)
        for _ in range(_PLUGIN_TRIES):
            moved = [
                jittered(x, self._random) if value in self._varying and x.is_floating_point() else x
                for value, x in zip(node.inputs, inputs, strict=True)
            ]
            try:
                best = min(best, self.gap(moved))
            except Exception:  # it takes float32 alone, or the gradient check has named the error
                return Gap(0, "")
            if best.distance <= TOLERANCE:
                break
        return best

    def gap(self, inputs: Sequence[Tensor]) -> Gap:
        operation, engine = self._operation, self._engine
        fast, plain = [], {}
        for value, x in zip(operation.inputs, inputs, strict=True):
            moves = self._training and value in self._varying and x.is_floating_point()
            if value not in plain:
                plain[value] = self._leaf(_unpacked(value, x), moves)
            own = engine.tensor(x.numpy()).clone() if x.is_floating_point() else x.to(engine.device)
            fast.append(own.requires_grad_(moves))
        names = [name for node in operation.nodes for name in node.params.values()]
        tensors = {
            name: self._leaf(self._trace.tensors[name], engine.tensors[name].requires_grad)
            for name in names
        }
        with torch.set_grad_enabled(self._training):
            with _libraries(self._dtype == torch.float32):
                values = self._formulas(operation.nodes, plain, tensors)
            with engine.running():
                outputs = engine.run(operation, fast, Pass(self._training))
            found = [
                self._output_gap(value, y, values[value])
                for value, y in zip(operation.outputs, outputs, strict=True)
            ]
            wanted = values[operation.outputs[0]]
            if max(found).distance > TOLERANCE or not wanted.requires_grad or self._is_degenerate():
                return max(found)
            dy = noise(wanted, self._random) * self._clear_of_ties(values, tensors)
            with _libraries(self._dtype == torch.float32):
                expected = _gradients(wanted, [*plain.values(), *tensors.values()], dy)
            with engine.running():
                got = _gradients(outputs[0], [*fast, *(engine.tensors[n] for n in tensors)], dy)
        # A value that is read twice has one gradient, the sum of both.
        keys: list[Value | str] = [*operation.inputs, *tensors]
        floor = _floor(expected)
        for key, want in zip(dict.fromkeys(keys), expected, strict=True):
            total = torch.stack([x for own, x in zip(keys, got, strict=True) if own is key]).sum(0)
            name = key if isinstance(key, str) else f"its input '{key.name}'"
            found.append(_gap(total, want, f"gradient of {name}", floor))
        return max(found)

    def _output_gap(self, value: Value, got: Tensor, wanted: Tensor) -> Gap:
        """Packed bits are held to the signs that the binary layers which get them would take."""
        if _is_packed(value, got):
            reached = {value}
            for node in self._trace.nodes:
                if reached.isdisjoint(node.inputs):
                    continue
                if isinstance(node.layer, Quantized):
                    wanted = quantized(wanted, 1, node.layer.zero_sign)
                    break
                reached.update(node.outputs)
        return _gap(_unpacked(value, got), wanted, "output")

    def _leaf(self, x: Tensor, moves: bool) -> Tensor:
        x = x.to(self._dtype) if x.is_floating_point() else x
        return x.detach().requires_grad_(moves and self._training)

    def _formulas(
        self, nodes: Sequence[Node], given: Mapping[Value, Tensor], tensors: Mapping[str, Tensor]
    ) -> dict[Value, Tensor]:
        values = dict(given)
        for node in nodes:
            inputs = [values[value] for value in node.inputs]
            stored = {
                r: tensors[name].reshape(node.slots[r].shape) for r, name in node.params.items()
            }
            outputs = self._trace.apply(node, inputs, stored, Pass(self._training), self._dtype)
            values.update(zip(node.outputs, outputs, strict=True))
        return values

    def _is_degenerate(self) -> bool:
        """Over two values batch norm gives -1 and 1, and its input's gradient is all rounding."""
        layer, inputs = self._operation.nodes[0].layer, self._trace.inputs(self._operation.nodes[0])
        return isinstance(layer, BatchNorm) and inputs[0].numel() <= 2 * inputs[0].shape[layer.axis]

    @torch.no_grad()
    def _clear_of_ties(
        self, values: Mapping[Value, Tensor], tensors: Mapping[str, Tensor]
    ) -> Tensor:
        """The outputs for which rounding cannot flip a ReLU or a maximum.

        From the first of those on the operation is linear in pieces. So an output is clear if it
        stays on a line while that layer's input moves by far more than any rounding.
        """
        nodes, output = self._operation.nodes, self._operation.outputs[0]
        clear = torch.ones_like(values[output], dtype=torch.bool)
        for index, node in enumerate(nodes):
            if isinstance(node.layer, Relu | MaxPool):
                z, y = values[node.inputs[0]], values[output]
                scale = size(z) or 1
                for _ in range(3):
                    way = 0.01 * scale * noise(z, self._random)
                    moved = ({**values, node.inputs[0]: x} for x in (z + way, z - way))
                    ahead, back = (self._formulas(nodes[index:], x, tensors)[output] for x in moved)
                    clear &= (ahead + back - 2 * y).abs() <= 2e-6 * (scale + y.abs())
                break
        return clear


def _gradients(y: Tensor, leaves: Sequence[Tensor], dy: Tensor) -> list[Tensor]:
    """On the CPU, with zeros where there is none."""
    found = zip(leaves, backward([y], [dy.to(y)], leaves), strict=True)
    return [torch.zeros(x.shape) if dx is None else plain_copy(dx) for x, dx in found]


def _floor(gradients: Sequence[Tensor]) -> float:
    """A gradient that cancels, as that of a bias before a batch norm does, is all rounding."""
    return 1e-5 * max(map(size, gradients))


def _gap(got: Tensor, wanted: Tensor, what: str, floor: float = 0) -> Gap:
    got = plain_copy(got)
    wanted = plain_copy(wanted if wanted.is_floating_point() else wanted.float())
    far = distance(got, wanted)
    if far <= TOLERANCE:
        return Gap(far, what)
    if max(size(got), size(wanted)) < floor:
        return Gap(0, what)
    if got.ndim != 4 or got.shape != wanted.shape:
        return Gap(far, what)
    margins = range(1, min((min(got.shape[2:]) + 1) // 2, 6))
    insides = ((..., slice(margin, -margin), slice(margin, -margin)) for margin in margins)
    return Gap(far, what, any(distance(got[at], wanted[at]) < far / 1000 for at in insides))


def _differs(operation: Operation, gap: Gap, engine: Engine) -> Finding:
    layer = operation.nodes[0].layer
    if isinstance(layer, Plugin):
        fast, plain = f"in float32 on {engine.device}", "in float64, without cuDNN and oneDNN"
        fix = "correct its fast path, or have it take the plain one"
    else:
        fused = " + ".join(node.layer.name for node in operation.nodes)
        fast, plain = f"as {fused} ({operation.kernel}) on {engine.device}", "by its plain formula"
        slow_path = option("engine", "reference") if engine.tuned else option("device", "cpu")
        fix = f"run with {slow_path}"
        if engine.device.type == "cuda":
            fix = f"set cudnn_off (natively `cudnn: false`) on it, or {fix}"
    amount = "is not finite, unlike" if gap.distance == math.inf else f"is {gap.distance:.1%} off"
    message = f"{fast}, the {gap.what} {amount} the one {plain}, on equal inputs"
    if gap.at_border:
        message += "; only the border of the map differs, so look at the padding"
    return finding("fast-path-differs", message, layer.at(), layer=layer.name, fix=fix)


@contextmanager
def _libraries(allowed: bool) -> Iterator[None]:
    with flags.cudnn(allowed=allowed), flags.onednn(allowed=allowed):
        yield
