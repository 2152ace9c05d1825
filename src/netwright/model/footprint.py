"""How much memory a pass over a net takes, worked out from its shapes."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Self

from netwright.spec.graph import Graph, Node, Parameter, Value
from netwright.spec.layers.binary import Quantized
from netwright.spec.types import Shape

BYTES_PER_VALUE = 4
_VIEWS = {"crop_like", "flatten", "identity", "narrow", "pad", "permute", "reshape", "slice"}
"""Kinds that some engine runs without a copy."""
_KEEP_INPUT = {"batch_norm", "conv", "deconv", "gelu", "lrn", "mish", "prelu", "silu", "softplus"}
_KEEP_MASK = {"dropout", "max_pool"}
_TWO_STATES = {"adadelta", "adam", "adamax", "adamw"}

_AMPLE_WEIGHTS, _AMPLE_INPUTS = 4, 8
"""Copies that leave room for a checkpoint, and for the batches that are read ahead."""
_AMPLE_TUNED, _AMPLE_PLAIN = 3, 7
"""The same for values, of which each term of a plain formula keeps one more."""


class _Moment(NamedTuple):
    """What is held while one layer runs, in numbers of values."""

    gradients: int
    values: int


class Footprint:
    """`least` is what no engine can do without, so that nothing is refused which would fit.

    It takes every layer to work in place if it could, and to keep only what its gradient needs.
    `samples_within` errs on the other side. Both are for one of the `workers`.
    """

    def __init__(
        self,
        graph: Graph,
        nodes: Sequence[Node] | None = None,
        shapes: Mapping[Value, Shape] = {},
        *,
        backward: bool = False,
        updates: bool = False,
        workers: int = 1,
    ) -> None:
        """`shapes` take the place of the declared ones."""
        self.graph, self.backward, self.workers = graph, backward, workers
        self.nodes = graph.nodes if nodes is None else nodes
        made = {value for node in self.nodes for value in node.outputs}
        touched = (value for node in self.nodes for value in (*node.inputs, *node.outputs))
        self.shapes = {value: shapes.get(value, value.shape) for value in touched}
        self.batch = max(next((shape[0] for shape in self.shapes.values() if shape), 1), 1)
        self._inputs = {v: self._size(v) for v in self.shapes if v not in made}
        self._moments = [_Moment(0, 0), *self._walk()]

        solver, parameters = graph.job.solver, graph.parameters.values()
        by_feature = any(node.layer.partition == "feature" for node in self.nodes)
        self._gradient_parts = workers if by_feature else 1
        states = 1 + (solver.optimizer in _TWO_STATES) + bool(solver.averaging) if updates else 0
        trained = count(own for own in parameters if own.trainable)
        state_parts = workers if by_feature or graph.job.cluster.servers > 1 else 1
        self._stored = count(parameters) + states * trained // state_parts
        self._bits = 16 if updates and solver.precision in ("fp16", "bf16") else 32
        if not backward and any(isinstance(node.layer, Quantized) for node in self.nodes):
            self._bits = 1  # the XNOR kernels pass bits on

    @classmethod
    def of_training(cls, graph: Graph, workers: int, fed: Mapping[Value, Shape] = {}) -> Self:
        nodes = graph.between(fed, graph.losses)[0]
        shapes = graph.check_shapes(nodes, fed) if fed else {}
        return cls(graph, nodes, shapes, backward=True, updates=True, workers=workers)

    def least(self, samples: int) -> int:
        """In bytes."""
        return BYTES_PER_VALUE * self._stored + max(
            BYTES_PER_VALUE * gradients // self._gradient_parts
            + self._bits * values * samples // (8 * self.batch)
            for gradients, values in self._moments
        )

    def samples_within(self, room: float, *, tuned: bool = True) -> int:
        """As many as fit in these bytes, with some to spare."""
        gradients, values = map(max, zip(*self._moments, strict=True))
        left = int(room) // BYTES_PER_VALUE - _AMPLE_WEIGHTS * self._stored - gradients
        copies = _AMPLE_TUNED if tuned else _AMPLE_PLAIN
        whole = copies * values + _AMPLE_INPUTS * sum(self._inputs.values())
        augments = (
            data_source.augment for data_source in self.graph.job.data_sources(self.graph.phase)
        )
        side = max((max(each.sizes, 1 / each.sizes) for each in augments if each), default=1)
        return max(int(left * self.batch // max(whole, 1) / side / side), 0)

    def _size(self, value: Value) -> int:
        return math.prod(self.shapes[value])

    def _walk(self) -> Iterator[_Moment]:
        """A value lives in a buffer, which is known by the first value that it held."""
        last = {value: index for index, node in enumerate(self.nodes) for value in node.inputs}
        homes = {value: value for value in self._inputs}
        ends: dict[Value, int] = {}  # the buffers in use, each with its last reader
        kept, held = dict(self._inputs), sum(self._inputs.values())
        to_come = {n: math.prod(own.shape) for n, own in self._trained().items()}
        gradients, needy = sum(to_come.values()), set[Value]()

        for index, node in enumerate(self.nodes):
            learns = any(name in to_come for name in node.params.values())
            passes = not node.layer.detach and not needy.isdisjoint(node.inputs)
            if (learns or passes) and self._keeps_input(node, learns=learns):
                home, size = homes[node.inputs[0]], self._size(node.inputs[0])
                held += (more := max(size - kept.get(home, 0), 0))
                kept[home] = kept.get(home, 0) + more

            multiplies = node.layer.multiply_adds([self.shapes[value] for value in node.inputs])
            spare = [h for h in map(homes.__getitem__, node.inputs) if ends.get(h) == index]
            spare = [] if multiplies else [home for home in spare if home not in kept]
            for value in node.outputs:
                alike = (home for home in spare if self._size(home) == self._size(value))
                home = homes[node.inputs[0]] if self._is_view(node) else next(alike, value)
                homes[value], ends[home] = home, max(ends.get(home, 0), last.get(value, index))
            made = sum(map(self._size, node.outputs))
            held += made if passes and self._keeps_mask(node) else 0
            yield _Moment(0, held + sum(max(self._size(h) - kept.get(h, 0), 0) for h in ends))

            if learns or passes:  # going back, with the gradients of this layer and all later ones
                flowing = made + passes * self._size(node.inputs[0]) if multiplies else 0
                yield _Moment(gradients, held + flowing)
                gradients -= sum(to_come.get(name, 0) for name in node.params.values())
                to_come.update((name, 0) for name in node.params.values() if name in to_come)
                needy.update(node.outputs)
            ends = {home: end for home, end in ends.items() if end > index}

    def _trained(self) -> dict[str, Parameter]:
        names = {name for node in self.nodes if self.backward for name in node.params.values()}
        return {name: own for name in names if (own := self.graph.parameters[name]).trainable}

    def _is_view(self, node: Node) -> bool:
        is_idle = node.layer.kind == "dropout" and not self._keeps_mask(node)
        return is_idle or node.layer.kind in _VIEWS

    def _keeps_input(self, node: Node, *, learns: bool) -> bool:
        layer = node.layer
        multiplies = layer.multiply_adds([self.shapes[value] for value in node.inputs])
        return layer.acts_as != "test" and (
            layer.kind in _KEEP_INPUT or bool(learns and multiplies)
        )

    def _keeps_mask(self, node: Node) -> bool:
        is_active = self.backward and node.layer.acts_as != "test"
        return is_active and node.layer.kind in _KEEP_MASK and getattr(node.layer, "ratio", 1) > 0


def count(parameters: Iterable[Parameter]) -> int:
    return sum(math.prod(parameter.shape) for parameter in parameters)
