"""A fused chain: a head, a batch norm in training, and element-wise layers, or any part of that.

Without the batch norm it is one kernel with an epilogue. With it, the head's epilogue gathers the
statistics, and a second pass does the rest.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from netwright.engine.context import PassContext
from netwright.engine.cpu import formulas
from netwright.engine.cpu.adjoint import Adjoint
from netwright.engine.cpu.epilogue_plan import EpiloguePlan
from netwright.engine.cpu.steps import batch_norm, operands
from netwright.engine.cpu.steps.base import EngineView, Shapes, Step
from netwright.engine.cpu.steps.head import Head, Passes
from netwright.engine.cpu.tape import Gradient, Key, Tape
from netwright.kernels.expressions import RESULT, Expr, load, nodes_of
from netwright.kernels.feature_maps import FeatureMap
from netwright.kernels.jit.vectors import Pointer
from netwright.spec.graph import Node, Value


@dataclass(eq=False)
class Chain(Step):
    head: Head | None
    norm: tuple[Node, ...]
    """A batch norm that uses the batch's statistics, and the scale that may hold its weights."""
    tail: tuple[Node, ...]

    def __post_init__(self) -> None:
        self.nodes = (*(self.head.nodes if self.head else ()), *self.norm, *self.tail)

    def kernel(self, shapes: Shapes) -> str:
        if self.head:
            return self.head.kernel(shapes)
        return "batch norm" if self.norm else "element-wise"

    def fits(self, shapes: Shapes) -> bool:
        output = shapes[self.nodes[0].outputs[0]]
        return (
            super().fits(shapes)
            and (self.head is None or self.head.fits(shapes))
            and all(
                shapes[node.outputs[0]] == output
                and formulas.has_formula(node, [shapes[x] for x in node.inputs], output)
                for node in self.tail
            )
        )

    def tensors(self, engine: EngineView, context: PassContext) -> dict[Key, Tensor]:
        tensors = self.head.tensors(engine, context) if self.head else {}
        if self.norm:
            tensors |= batch_norm.tensors(self.norm, engine, context)
        for node in self.tail:
            tensors |= operands.tensors(node, engine, context)
        return tensors

    def record(self, tape: Tape) -> None:
        head = self.head.passes(tape) if self.head else None
        if self.norm:
            self._record_with_norm(tape, head)
        else:
            self._record_in_one(tape, head)

    def epilogue(self, tape: Tape) -> EpiloguePlan:
        """Return what follows the head at inference, for a caller that launches the head itself."""
        y = self._output(tape, self.head.passes(tape) if self.head else None)
        return EpiloguePlan.storing(tape.output(self.nodes[-1].outputs[0]), y)

    def _output(self, tape: Tape, head: Passes | None) -> Expr:
        known = {self.head.nodes[-1].outputs[0]: head.output} if self.head and head else {}
        return self._expression(tape, known)

    def _record_in_one(self, tape: Tape, head: Passes | None) -> None:
        value = self.nodes[-1].outputs[0]
        y = self._output(tape, head)
        place = tape.output(value)
        stores = [(y, place)]
        adjoint = Adjoint(tape, y, RESULT if head and self._is_head_tracked(tape) else None)
        adjoint.replace(y, load(place))
        if adjoint.needs(RESULT):
            stores.append((RESULT, result := tape.new_map(value)))
            adjoint.replace(RESULT, load(result))
        plan = EpiloguePlan.of(place.grid, place.channels, stores)
        if head:
            head.forward(plan)
        else:
            plan.run(tape.recorder)

        def backward() -> None:
            if gradient := tape.take_gradient(value):
                d_result = adjoint.record(gradient, place).gradient
                if head and d_result:
                    head.backward(d_result)

        tape.on_backward(backward)

    def _record_with_norm(self, tape: Tape, head: Passes | None) -> None:
        recorder = tape.recorder
        value, source = self.nodes[-1].outputs[0], self.norm[0].inputs[0]
        shift: Pointer | None
        if head:
            x = tape.new_map(source)
            gathering = _with_moments(x, RESULT, [(head.output, x)])
            head.forward(gathering)
            shift = tape.tensors.get((self.nodes[0], "bias"))
        else:
            # The first pixel is likely to be near the mean, so the sums keep their digits.
            x = tape.views[source]
            gathering = _with_moments(x, load(x) - load(FeatureMap.vector(x.data, x.channels)), [])
            gathering.run(recorder)
            shift = x.data
        norm = batch_norm.Normalisation(tape, self.norm[0], x)
        norm.forward(gathering.sums, shift)

        y = self._expression(tape, {self.norm[-1].outputs[0]: norm.output})
        place = tape.output(value)
        EpiloguePlan.storing(place, y).run(recorder)
        adjoint = Adjoint(tape, y, norm.output)
        if any(isinstance(tape.leaves.get(node), Value) for node in nodes_of([y])):
            adjoint.replace(y, tape.load(value))  # which is less to read than what it came from
        tape.offer_recipe(value, y)
        to_input = self._is_head_tracked(tape) if head else source in tape.tracked

        def backward() -> None:
            if not (gradient := tape.take_gradient(value)):
                return
            dy, is_private, sums = adjoint.record(gradient, place, norm.gradient_sums)
            assert dy
            dx = norm.backward(sums, dy, to_input=to_input)
            if to_input:
                first = Adjoint(tape, head.output if head else RESULT, RESULT)
                d_result = first.record_from(dx, place, spare=dy if is_private else None).gradient
                assert d_result
                if head:
                    head.backward(d_result)
                else:
                    tape.add_gradient(source, Gradient([d_result]))

        tape.on_backward(backward)

    def _is_head_tracked(self, tape: Tape) -> bool:
        first = self.nodes[0]
        return not tape.tracked.isdisjoint([*first.inputs, *((first, x) for x in first.params)])

    def _expression(self, tape: Tape, known: dict[Value, Expr]) -> Expr:
        """Return the chain's output, given the value that the element-wise layers start from."""
        for node in self.tail:
            for value in (value for value in node.inputs if value not in known):
                known[value] = tape.load(value)
            inputs = [known[value] for value in node.inputs]
            known[node.outputs[0]] = formulas.apply(node, inputs, operands.loads(node, tape))
        return known[self.nodes[-1].outputs[0]]


def _with_moments(
    x: FeatureMap, values: Expr, stores: Sequence[tuple[Expr, FeatureMap]]
) -> EpiloguePlan:
    return EpiloguePlan.of(x.grid, x.channels, stores, [values, values * values])
