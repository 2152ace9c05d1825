"""The gradient check: each backward pass against differences of its forward pass, in float64."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise

import torch
from torch import Tensor

from netwright.diagnose.checks.trace import Trace
from netwright.diagnose.tensors import (
    backward,
    distance,
    is_finite,
    jittered,
    noise,
    seeded,
    size,
)
from netwright.findings import Finding, InputError, Severity, finding
from netwright.spec.graph import Node, Value
from netwright.spec.layers.plugin import Plugin
from netwright.spec.layers.routing import Gather

TOLERANCE = 0.01
_STEPS = {torch.float64: (1e-7, 1e-5, 1e-4, 1e-3), torch.float32: (1e-4, 1e-3, 1e-2)}
"""Shares of a tensor's size. One that agrees is enough: a long one may cross a kink, and a short
one drown in rounding."""
_FLAT = 1e-4
"""Slopes below this share of the output, as in a saturated softmax, are lost in its rounding."""
_DIRECTIONS = 4


def check_derivatives(trace: Trace, *, built_in: bool) -> Iterator[Finding]:
    """Of every plugin, and with `built_in` of the smallest layer of each other kind."""
    kinds = {
        node.layer.kind: node
        for node in sorted(trace.nodes, key=_cost, reverse=True)
        if not (node.is_score or node.layer.states_gradient or isinstance(node.layer, Plugin))
    }
    varying = varying_values(trace)
    for node in trace.nodes:
        is_due = isinstance(node.layer, Plugin) or (built_in and node in kinds.values())
        if is_due and (found := _check(trace, node, varying)):
            yield found


def varying_values(trace: Trace) -> set[Value]:
    """The net's first input and what follows from it or from weights, unlike labels."""
    varying = set(list(trace.graph.sources)[:1])
    for node in trace.nodes:
        varying.update(node.outputs if node.params or varying.intersection(node.inputs) else ())
    return varying


def _cost(node: Node) -> int:
    shapes = [value.shape for value in node.inputs] + [slot.shape for slot in node.slots.values()]
    return sum(map(math.prod, shapes))


def _check(trace: Trace, node: Node, varying: set[Value]) -> Finding | None:
    """A plugin also gets inputs of size 1: at tiny ones, most functions look like lines."""
    layer, is_plugin = node.layer, isinstance(node.layer, Plugin)
    for made_up in (False, True) if is_plugin else (False,):
        for dtype in _STEPS:  # a plugin may take float32 alone
            try:
                found = _Point(trace, node, varying, dtype, made_up).judge()
            except Exception as error:
                if not is_plugin:
                    raise
                if dtype == torch.float32 and type(error) is type(trace.failure):
                    first_line, *_ = str(error).partition("\n")
                    cause = f"{type(error).__name__}: {first_line}"
                    message = f"its backward pass raised {cause}"
                    return finding("plugin-failed", message, layer.at(), layer=layer.name)
                continue
            if found:
                return found
            break
    return None


def _inputs(trace: Trace, node: Node) -> list[Tensor]:
    """For a built-in layer, a corner of three samples will do, if it takes that."""
    whole = trace.inputs(node)
    if isinstance(node.layer, Plugin | Gather):
        return whole
    few = [x[:3] if trace.is_batch(v) else x for v, x in zip(node.inputs, whole, strict=True)]
    for inputs in ([x[:, :, :24, :24] if x.ndim == 4 else x for x in few], few):
        with suppress(InputError):
            shapes = {v: tuple(x.shape) for v, x in zip(node.inputs, inputs, strict=True)}
            trace.graph.check_shapes([node], shapes)
            return inputs
    return whole


class _Point:
    """A node as a function of its inputs and tensors, near some values of them."""

    def __init__(
        self, trace: Trace, node: Node, varying: set[Value], dtype: torch.dtype, made_up: bool
    ) -> None:
        self._trace, self._node, self._dtype, self._random = trace, node, dtype, seeded()
        self._names = [f"its input '{value.name}'" for value in node.inputs]
        self._names += [f"its {role}" for role in node.slots]
        free = [v in varying and i not in node.layer.detach for i, v in enumerate(node.inputs)]
        free += [slot.learned for slot in node.slots.values()]
        self._at = []
        for index, x in enumerate([*_inputs(trace, node), *trace.stored(node).values()]):
            x = x.to(dtype) if x.is_floating_point() else x
            if moves := free[index] and x.is_floating_point():
                is_drawn = made_up and index < len(node.inputs)
                x = noise(x, self._random) if is_drawn else jittered(x, self._random)
            self._at.append(x.detach().requires_grad_(moves))

    def judge(self) -> Finding | None:
        free = [index for index, x in enumerate(self._at) if x.requires_grad]
        with torch.enable_grad():
            y = self._outputs(self._at)
            if not free or not y.requires_grad or not is_finite(y.detach()):
                return None
            dy, by_hand = noise(y, self._random), _has_own_backward(y)
            found = backward([y], [dy], [self._at[i] for i in free])
        self._at, y = [x.detach() for x in self._at], y.detach()
        for index, gradient in zip(free, found, strict=True):
            if gradient is None or not is_finite(gradient):
                continue
            if (error := self._error(index, gradient, y, dy)) and not self._is_meant(index, y):
                return self._wrong(index, error, self._habit(gradient, y, dy), by_hand)
        return None

    def _outputs(self, at: Sequence[Tensor]) -> Tensor:
        count = len(self._node.inputs)
        stored = dict(zip(self._node.slots, at[count:], strict=True))
        outputs = self._trace.apply(self._node, at[:count], stored, dtype=self._dtype)
        return torch.cat([y.double().flatten() for y in outputs])

    def _moved(self, index: int, by: Tensor) -> Tensor:
        return self._outputs([x + by if i == index else x for i, x in enumerate(self._at)])

    def _error(self, index: int, gradient: Tensor, y: Tensor, dy: Tensor) -> float | None:
        """How far the gradient is off, if the differences agree with each other and not with it."""
        x, scale = self._at[index], size(self._at[index])
        directions = [scale * noise(x, self._random) for _ in range(_DIRECTIONS)]
        stated = torch.stack([(gradient.double() * d).sum() for d in directions])
        usual = scale * size(gradient) * math.sqrt(x.numel())  # of a slope in a random direction
        floor = _FLAT * size(y) * math.sqrt(y.numel())
        measured: list[Tensor] = []
        for step in _STEPS[self._dtype]:
            rises = (
                self._moved(index, step * d) - self._moved(index, -step * d) for d in directions
            )
            measured.append(torch.stack([rise @ dy for rise in rises]) / (2 * step))
            if size(measured[-1] - stated) <= max(TOLERANCE * usual, floor):
                return None
        for short, long in pairwise(measured):
            if short.any() and 10 * size(short - long) < (gap := size(short - stated)):
                return gap / size(short)
        return None

    def _is_meant(self, index: int, y: Tensor) -> bool:
        """A layer that only changes gradients, or one with steps, has no use for its derivative."""
        x = self._at[index]
        is_identity = x.numel() == y.numel() and torch.equal(x.double().flatten(), y)
        return is_identity or self._jumps(index)

    def _jumps(self, index: int) -> bool:
        """Halve a long way again and again: only across a step does the change stay."""
        way = size(self._at[index]) * noise(self._at[index], self._random)
        low, high = 0.0, 1.0
        first, last = self._moved(index, 0 * way), self._moved(index, way)
        whole, rounds = size(last - first), 36 if self._dtype == torch.float64 else 20
        for _ in range(rounds):
            between = self._moved(index, (middle := (low + high) / 2) * way)
            if size(between - first) >= size(last - between):
                high, last = middle, between
            else:
                low, first = middle, between
        return size(last - first) > max(100 * 2.0**-rounds, 1e-5) * whole

    def _habit(self, gradient: Tensor, y: Tensor, dy: Tensor) -> str:
        """The mistake, if it is a common one."""
        if gradient.numel() != y.numel() or len(self._at) > 1:
            return ""
        flat, x = gradient.double().flatten(), self._at[0]
        if distance(flat, dy * y) < 1e-4:
            return "; it multiplies by the function's value, where its derivative belongs"
        if distance(flat, self._outputs([dy.reshape(x.shape).to(x.dtype)])) < 1e-4:
            return "; it applies the function to the gradient, instead of its derivative"
        return "; it passes the gradient on unchanged" if distance(flat, dy) < 1e-4 else ""

    def _wrong(self, index: int, error: float, habit: str, by_hand: bool) -> Finding:
        layer = self._node.layer
        message = (
            f"its backward pass is not the derivative of its forward pass: the gradient of "
            f"{self._names[index]} is {error:.0%} off finite differences in "
            f"{str(self._dtype).removeprefix('torch.')}{habit}"
        )
        # Autograd's own gradient is only off where a part was detached, which may be meant.
        severity: Severity = "error" if by_hand or not isinstance(layer, Plugin) else "warning"
        fix = "correct its backward, or leave that to autograd"
        fix = fix if severity == "error" else "look for a detach, a hook or no_grad in it"
        return finding(
            "wrong-gradient", message, layer.at(), layer=layer.name, fix=fix, severity=severity
        )


def _has_own_backward(y: Tensor) -> bool:
    """Whether a `torch.autograd.Function` had a part in making it."""
    waiting, seen = [y.grad_fn], set()
    while waiting:
        if isinstance(step := waiting.pop(), torch.autograd.function.BackwardCFunction):
            return True
        if step is not None and step not in seen:
            seen.add(step)
            waiting += [earlier for earlier, _ in step.next_functions]
    return False
