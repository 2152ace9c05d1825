"""Layers that mix up the samples of a batch."""

from collections.abc import Iterator
from contextlib import suppress

import torch
from torch import Tensor

from netwright.diagnose.checks.trace import Trace
from netwright.diagnose.tensors import distance, seeded, size, spread
from netwright.engine.call import Pass
from netwright.findings import Finding, InputError, finding
from netwright.spec.graph import Node
from netwright.spec.layers.activation import Softmax
from netwright.spec.layers.plugin import Plugin

_ROUNDING = 1e-3
_DRAWS = 8
"""What holds in so many steps is not the work of chance, as a drop-path's empty samples are."""
_FIX = "look at how it indexes and reshapes: axis 0 holds the samples"


def check_neighbours(trace: Trace) -> Iterator[Finding]:
    """Of the built-in layers, all but softmax either keep samples apart or are there not to."""
    for node in trace.nodes:
        if node.is_score or not isinstance(node.layer, Plugin | Softmax) or trace.batch < 2:
            continue
        differ = any(trace.is_batch(v) and spread(trace.values[v]) for v in node.inputs)
        for index, value in enumerate(node.outputs):
            found = None
            with suppress(InputError):  # a plugin need not take what it never gets in a run
                if differ and trace.is_batch(value):
                    found = _Output(trace, node, index).judge()
            if found:
                yield found
                break


class _Output:
    """One output of a node, for the trace's samples in any order."""

    def __init__(self, trace: Trace, node: Node, index: int) -> None:
        self._trace, self._node, self._index = trace, node, index
        self._all = list(range(trace.samples))
        # What is random in training, as dropout or mixup is, is judged as it acts at test.
        self._training = trace.training and not trace.is_random(node, True)

    def judge(self) -> Finding | None:
        emptied = map(self._emptied, dict.fromkeys([self._training, self._trace.training]))
        return self._mixed() or next(filter(None, emptied), None) or self._merged()

    def _mixed(self) -> Finding | None:
        layer, count = self._node.layer, len(self._all)
        location, name = layer.at(), layer.name
        if not (leak := self._leak(self._training)):
            return None
        y = self._of(self._all)
        if (alike := _most_alike(y)) >= max(count - 1, 2):
            what = "are all 0" if not y[1:].any() or not y[:-1].any() else "are the same"
            message = (
                f"its {count} input samples differ, but {alike} of its {count} outputs {what}, "
                f"and {leak}"
            )
            return finding("samples-lost", message, location, layer=name, fix=_FIX)
        if self._minds_order():
            if self._training and self._normalises(True) and not self._leak(False):
                return None  # ghost batch norm, which has statistics for each part of the batch
            message = f"its samples depend on their neighbours: {leak}"
            return finding("samples-mixed", message, location, layer=name, fix=_FIX)
        if self._leak(False) and not self._normalises(False):
            message = f"at test too, a sample's result depends on the rest of its batch: {leak}"
            return finding(
                "samples-mixed", message, location, layer=name, fix=_FIX, severity="warning"
            )
        return None

    def _emptied(self, training: bool) -> Finding | None:
        """Some places of a whole batch are never written, whichever sample stands there."""
        layer, samples = self._node.layer, len(self._all)
        count = max(samples, self._trace.batch if isinstance(layer, Plugin) else 0)

        def empty(step: int) -> list[bool]:
            order = [(location + step) % samples for location in range(count)]
            return [not row.any() for row in self._of(order, training, step=step)]

        first = empty(0)
        if all(first) or not any(first) or any(empty(step) != first for step in range(1, _DRAWS)):
            return None
        message = (
            f"{sum(first)} of its {len(first)} outputs are all 0, "
            "whichever samples stand in those places of the batch"
        )
        return finding("samples-lost", message, layer.at(), layer=layer.name, fix=_FIX)

    def _merged(self) -> Finding | None:
        """A layer that is random in training makes its samples equal, whatever it draws."""
        trace, layer, count = self._trace, self._node.layer, len(self._all)
        if self._training == trace.training:
            return None
        given = max(_most_alike(trace.values[v]) for v in self._node.inputs if trace.is_batch(v))
        draws = (self._of(self._all, True, step=step) for step in range(_DRAWS))
        if any(_most_alike(y) < max(count - 1, given + 1) for y in draws):
            return None
        if not (leak := self._leak(True)):
            return None
        message = f"in training its {count} input samples differ, but not its outputs, and {leak}"
        return finding("samples-lost", message, layer.at(), layer=layer.name, fix=_FIX)

    def _leak(self, training: bool) -> str | None:
        """Put another sample in one place, and look at the other places."""
        before = self._of(self._all, training)
        for changed in self._all:
            order = [*self._all[:changed], changed - 1, *self._all[changed + 1 :]]
            after = self._of(order, training)
            moved = (after - before).reshape(len(before), -1).norm(dim=1)
            moved[changed] = 0
            scale = max(size(before), size(after)) * before[0].numel() ** 0.5
            if moved.max() > _ROUNDING * scale:
                return (
                    f"changing sample {changed} changes the output of sample {int(moved.argmax())}"
                )
        return None

    def _minds_order(self) -> bool:
        """A batch's statistics do not."""
        shuffled = torch.randperm(len(self._all), generator=seeded()).tolist()
        before = self._of(self._all)
        orders = shuffled, [1, 0, *self._all[2:]]
        return any(distance(self._of(order), before[order]) > 10 * _ROUNDING for order in orders)

    def _normalises(self, training: bool) -> bool:
        """As batch norm does, which forgets the size of its input."""
        usual = max(map(size, self._trace.inputs(self._node)))
        large, larger = (self._of(self._all, training, factor / usual) for factor in (3, 6))
        return isinstance(self._node.layer, Plugin) and distance(large, larger) < 10 * _ROUNDING

    def _of(
        self, order: list[int], training: bool | None = None, factor: float = 1, step: int = 0
    ) -> Tensor:
        trace = self._trace
        context = Pass(self._training if training is None else training, step=step)
        inputs = [
            factor * trace.values[value][order] if trace.is_batch(value) else trace.values[value]
            for value in self._node.inputs
        ]
        return trace.apply(self._node, inputs, context=context)[self._index].float()


def _most_alike(y: Tensor) -> int:
    """The size of the largest group of equal samples, where that is all but one at least."""
    return max(sum(torch.equal(row, other) for other in y) for row in (y[0], y[-1]))
