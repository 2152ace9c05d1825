"""The backward pass of a fused expression, which is one pass or one epilogue too."""

from collections.abc import Callable

from netwright.engine.cpu.fused import Fused
from netwright.engine.cpu.tape import Gradient, Key, Tape, grid_of
from netwright.kernels.expressions import Expr, gradients, load, nodes_of, substitute
from netwright.kernels.feature_maps import FeatureMap, Grid
from netwright.spec.graph import Value

_SEED = Expr("variable")
Sums = Callable[[Expr], list[Expr]]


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
        self._private: set[FeatureMap] = set()

    def replace(self, node: Expr, stored: Expr) -> None:
        """Have the backward pass read a node's value, and not compute it again."""
        self._substitute({node: stored})

    def needs(self, node: Expr) -> bool:
        return node in nodes_of(self._gradients.values())

    def spare(self, gradient: FeatureMap) -> FeatureMap | None:
        """Return the inner node's gradient if nothing else refers to it, to be overwritten."""
        return gradient if gradient in self._private else None

    def record(
        self, gradient: Gradient, like: FeatureMap, sums: Sums = lambda _: []
    ) -> tuple[FeatureMap | None, Fused]:
        """Record the pass from the output's gradient, and return the inner node's gradient.

        Also return the expressions, whose first sums are the `sums` of that gradient.
        """
        recorder = self._tape.recorder
        if gradient.producer and self._sums_per_image(like.grid):
            stored = FeatureMap.new(like.grid, like.channels)
            gradient.evaluate(recorder, Fused.storing(stored, gradient.expr))
            gradient = Gradient([stored])
        return self.record_from(gradient.expr, like, gradient, sums)

    def record_from(
        self,
        seed: Expr,
        like: FeatureMap,
        gradient: Gradient | None = None,
        sums: Sums = lambda _: [],
        reuse: FeatureMap | None = None,
    ) -> tuple[FeatureMap | None, Fused]:
        """Record the pass from an expression of the output's gradient, as `record` does."""
        tape = self._tape
        recomputed = {
            node: load(tape.saved(source))
            for node in nodes_of(self._gradients.values())
            if isinstance(source := tape.leaves.get(node), Value)
        }
        self._substitute({_SEED: seed, **recomputed})
        stores: dict[Expr, FeatureMap] = {}

        def stored(expr: Expr, place: FeatureMap | None = None) -> FeatureMap:
            if expr.op == "load" and expr.detail.channels == like.channels:
                view: FeatureMap = expr.detail
                return view.broadcast(like.grid)
            if expr not in stores:
                stores[expr] = place or FeatureMap.new(like.grid, like.channels)
            return stores[expr]

        inner = self._gradients.pop(self._inner, None) if self._inner else None
        result = stored(inner, reuse) if inner else None
        summed = sums(inner) if inner else []
        totals: list[tuple[int, Value | Key]] = []
        terms: list[tuple[Value, FeatureMap]] = []
        for leaf, expr in self._gradients.items():
            source = tape.leaves[leaf]
            if isinstance(source, Value) and leaf.detail.grid == like.grid:
                terms.append((source, stored(expr)))
            else:
                totals.append((len(summed), source))
                summed.append(expr)
        self._private = set(stores.values()).difference(term for _, term in terms)

        fused = Fused.of(like.grid, like.channels, list(stores.items()), summed)
        if gradient and gradient.producer:
            gradient.producer(fused)
        elif stores or summed:
            fused.run(tape.recorder, per_image=self._sums_per_image(like.grid))
        for index, source in totals:
            if isinstance(source, Value):
                terms.append((source, place := tape.new_map(source)))
            else:
                address = tape.tensor_gradient(source, like.channels)
                assert address is not None
                place = FeatureMap.vector(address, like.channels)
            fused.sums.total(tape.recorder, index, Fused.storing(place))
        for value, term in terms:
            tape.add_gradient(value, Gradient([term]))
        return result, fused

    def _substitute(self, replacements: dict[Expr, Expr]) -> None:
        exprs = substitute(list(self._gradients.values()), replacements)
        self._gradients = dict(zip(self._gradients, exprs, strict=True))

    def _sums_per_image(self, grid: Grid) -> bool:
        sources = (self._tape.leaves.get(leaf) for leaf in self._gradients)
        grids = (grid_of(self._tape.shapes[x]) for x in sources if isinstance(x, Value))
        return any(each != grid and each.images > 1 for each in grids)
