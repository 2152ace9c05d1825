"""The backward pass of a fused expression, which is one pass or one epilogue too."""

from collections.abc import Callable
from typing import NamedTuple

from netwright.engine.cpu.epilogue_plan import EpiloguePlan, PartialSums, Producer
from netwright.engine.cpu.tape import Gradient, Key, Tape, grid_of
from netwright.kernels.expressions import Expr, gradients, load, nodes_of, substitute
from netwright.kernels.feature_maps import FeatureMap, Grid
from netwright.spec.graph import Value

_SEED = Expr("variable")
Sums = Callable[[Expr], list[Expr]]


class Inner(NamedTuple):
    """The gradient of an adjoint's inner node, once it has been recorded."""

    gradient: FeatureMap | None
    is_private: bool
    """Whether nothing else refers to that map, so that it can be overwritten."""
    sums: PartialSums
    """The first of these are the sums that were asked for."""


class _Stores(dict[Expr, FeatureMap]):
    """The expressions that a pass stores, each once."""

    def place(self, expr: Expr, like: FeatureMap, spare: FeatureMap | None = None) -> FeatureMap:
        """Return where an expression will be. One that only loads a map is there already."""
        if expr.op == "load" and expr.detail.channels == like.channels:
            view: FeatureMap = expr.detail
            return view.broadcast(like.grid)
        return self.setdefault(expr, spare or FeatureMap.new(like.grid, like.channels))


class Adjoint:
    """The gradients of an expression's tracked operands, and of one `inner` node.

    An operand of the expression's own shape has its gradient stored. One that is repeated, such as
    a bias or a gate, has it summed.
    """

    def __init__(self, tape: Tape, y: Expr, inner: Expr | None) -> None:
        self._tape = tape
        self._inner = inner
        leaves = [node for node in nodes_of([y]) if tape.leaves.get(node) in tape.tracked]
        self._gradients = gradients(y, _SEED, [*leaves, *filter(None, [inner])])

    def replace(self, node: Expr, stored: Expr) -> None:
        """Have the backward pass read a node's value, and not compute it again."""
        self._substitute({node: stored})

    def needs(self, node: Expr) -> bool:
        return node in nodes_of(self._gradients.values())

    def record(self, gradient: Gradient, like: FeatureMap, sums: Sums = lambda _: []) -> Inner:
        """Record the pass from the output's gradient, with some `sums` of the inner node's."""
        if gradient.producer and self._sums_per_image(like.grid):
            stored = FeatureMap.new(like.grid, like.channels)
            gradient.evaluate(self._tape.recorder, EpiloguePlan.storing(stored, gradient.expr))
            gradient = Gradient([stored])
        return self.record_from(gradient.expr, like, gradient.producer, sums)

    def record_from(
        self,
        seed: Expr,
        like: FeatureMap,
        producer: Producer | None = None,
        sums: Sums = lambda _: [],
        spare: FeatureMap | None = None,
    ) -> Inner:
        """Record the pass from an expression of the output's gradient, as `record` does.

        The inner node's gradient goes into the `spare` map, if there is one.
        """
        tape = self._tape
        self._substitute({_SEED: seed, **self._saved_operands()})
        stores = _Stores()
        inner = self._gradients.get(self._inner) if self._inner else None
        result = stores.place(inner, like, spare) if inner else None
        summed = sums(inner) if inner else []
        terms: list[tuple[Value, FeatureMap]] = []
        totals: dict[int, Value | Key] = {}
        for leaf, expr in self._gradients.items():
            source = tape.leaves.get(leaf)
            if isinstance(source, Value) and leaf.detail.grid == like.grid:
                terms.append((source, stores.place(expr, like)))
            elif source:
                totals[len(summed)] = source
                summed.append(expr)

        plan = EpiloguePlan.of(like.grid, like.channels, list(stores.items()), summed)
        if producer:
            producer(plan)
        elif stores or summed:
            plan.run(tape.recorder, per_image=self._sums_per_image(like.grid))
        for value, term in terms:
            tape.add_gradient(value, Gradient([term]))
        for index, source in totals.items():
            self._record_total(plan, index, source)
        is_private = inner in stores and all(term != result for _, term in terms)
        return Inner(result, is_private, plan.sums)

    def _saved_operands(self) -> dict[Expr, Expr]:
        """Return where the backward pass finds the values that the gradients read."""
        sources = {x: self._tape.leaves.get(x) for x in nodes_of(self._gradients.values())}
        return {x: load(self._tape.saved(v)) for x, v in sources.items() if isinstance(v, Value)}

    def _record_total(self, plan: EpiloguePlan, index: int, source: Value | Key) -> None:
        """Write the gradient of a repeated operand, which is one of the plan's sums."""
        tape = self._tape
        if isinstance(source, Value):
            place = tape.new_map(source)
        else:
            address = tape.tensor_gradient(source, plan.channels)
            assert address is not None
            place = FeatureMap.vector(address, plan.channels)
        plan.sums.total(tape.recorder, index, EpiloguePlan.storing(place))
        if isinstance(source, Value):
            tape.add_gradient(source, Gradient([place]))

    def _substitute(self, replacements: dict[Expr, Expr]) -> None:
        exprs = substitute(list(self._gradients.values()), replacements)
        self._gradients = dict(zip(self._gradients, exprs, strict=True))

    def _sums_per_image(self, grid: Grid) -> bool:
        sources = (self._tape.leaves.get(leaf) for leaf in self._gradients)
        grids = (grid_of(self._tape.shapes[x]) for x in sources if isinstance(x, Value))
        return any(each != grid and each.images > 1 for each in grids)
