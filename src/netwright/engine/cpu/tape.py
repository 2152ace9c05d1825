"""The tape on which a region's steps record their forward pass, and then their backward pass."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

from netwright.engine.context import BatchShard
from netwright.engine.cpu.epilogue_plan import EpiloguePlan, Producer
from netwright.kernels.expressions import RESULT, Expr, as_expr, load, nodes_of, substitute
from netwright.kernels.feature_maps import FeatureMap, Grid
from netwright.kernels.jit.ir import round_up
from netwright.kernels.jit.memory import CACHE_LINE, Address, Slot, aligned, allocate, constant
from netwright.kernels.jit.program import Recorder
from netwright.kernels.jit.vectors import Pointer
from netwright.spec.graph import Node, Value
from netwright.spec.types import Array, Shape

Key = tuple[Node, str]
"""A tensor that a step takes besides its inputs, by its node and its role."""
_MOST_REREAD = 3
"""The most feature maps that the backward pass reads to compute a value again."""


def is_map(shape: Shape) -> bool:
    """Return whether the kernels can take a value as a feature map. A matrix has 1x1 pixels."""
    return len(shape) in (2, 4) and math.prod(shape) > 0


def grid_of(shape: Shape) -> Grid:
    return Grid(shape[0], *(shape[2:] or (1, 1)))


@dataclass
class Frozen:
    """What is derived from weights that do not change, and is shared by the tapes of all shapes."""

    tensors: dict[Key, Address]
    objects: dict[Hashable, Any] = field(default_factory=dict)
    arrays: MutableMapping[Hashable, Array] = field(default_factory=WeakValueDictionary)
    """Packed weights, each for as long as a program uses it."""


class StatisticsSlot:
    """Many running statistics in one slot, each at the start of a cache line."""

    def __init__(self, slot: Slot) -> None:
        self.slot = slot
        self.offsets: dict[str, int] = {}
        self.size = 0

    def add(self, key: str, size: int) -> Address:
        self.offsets[key] = self.size
        self.size += round_up(size, CACHE_LINE)
        return Address(self.slot, self.offsets[key])


@dataclass
class Gradient:
    """A value's gradient, as the sum of stored terms and of one that is yet to be computed.

    That one is put off, so that the sum, and what is done with it next, can be its epilogue.
    """

    terms: list[FeatureMap] = field(default_factory=list)
    producer: Producer | None = None

    def __bool__(self) -> bool:
        return bool(self.terms or self.producer)

    @property
    def expr(self) -> Expr:
        return as_expr(sum([RESULT] * bool(self.producer) + list(map(load, self.terms))))

    def evaluate(self, recorder: Recorder, plan: EpiloguePlan) -> None:
        """Run expressions that are built on `expr`."""
        if self.producer:
            self.producer(plan)
        else:
            plan.run(recorder)


class Tape:
    """Where a region's values, tensors and gradients lie, for one set of shapes.

    `tracked` holds the inputs and the tensors whose gradients are wanted.
    """

    def __init__(
        self,
        shapes: Mapping[Value, Shape],
        tensor_shapes: Mapping[Key, Shape],
        tracked: Collection[Value | Key],
        shards: Mapping[Node, BatchShard],
        frozen: Frozen | None = None,
    ) -> None:
        self.recorder = Recorder()
        self.shapes = shapes
        self.tensor_shapes = tensor_shapes
        self.tracked = set(tracked)
        self.shards = shards
        self.frozen = frozen
        self.tensors = dict(frozen.tensors if frozen else {})
        self.slots = 0
        self.statistics = StatisticsSlot(self.new_slot())
        """The new running statistics, by the names of their parameters."""
        self.tensor_gradients: dict[Key, Address] = {}
        self.views: dict[Value, FeatureMap] = {}
        """Where each value has been written."""
        self.places: dict[Value, FeatureMap] = {}
        """Where a value had best be written, such as within a concatenation."""
        self.leaves: dict[Expr, Value | Key] = {}
        """What each result of `load` stands for."""
        self.packed: set[Value] = set()
        """The values that are signs, packed into words along their channels."""
        self.non_finite: Slot | None = None
        """A flag that a kernel sets if its results would hide a value that is not finite."""
        self._recipes: dict[object, Expr] = {}
        """The values that the backward pass computes again, so that they need not be kept."""
        self._gradients: dict[Value, Gradient] = defaultdict(Gradient)
        self._backward: list[Callable[[], None]] = []

    def new_slot(self) -> Slot:
        self.slots += 1
        return Slot(self.slots - 1)

    def non_finite_flag(self) -> Address:
        self.non_finite = self.non_finite or self.new_slot()
        return Address(self.non_finite)

    def new_map(self, value: Value) -> FeatureMap:
        """Return a new buffer in the shape of a value."""
        shape = self.shapes[value]
        return FeatureMap.new(grid_of(shape), shape[1])

    def output(self, value: Value) -> FeatureMap:
        """Return the place that a value is to be written to."""
        self.views[value] = self.places.get(value) or self.new_map(value)
        return self.views[value]

    def offer_recipe(self, value: Value, y: Expr) -> None:
        """Have the backward pass compute a value again, if that reads few enough feature maps."""
        sources = {node: self.leaves.get(node) for node in nodes_of([y])}
        known = {node: self._recipes[x] for node, x in sources.items() if x in self._recipes}
        (y,) = substitute([y], known)
        maps = {x.detail for x in nodes_of([y]) if x.op == "load" and x.detail.grid.size > 1}
        if value not in self.places and len(maps) <= _MOST_REREAD:
            self._recipes[value] = y

    def saved(self, value: Value) -> FeatureMap:
        """Return a value for the backward pass."""
        if recipe := self._recipes.pop(value, None):
            EpiloguePlan.storing(self.output(value), recipe).run(self.recorder)
        return self.views[value]

    def load(self, source: Value | Key) -> Expr:
        """Return a value, or a tensor with one number or one for each channel, as an operand."""
        if isinstance(source, Value):
            view = self.views[source]
        else:
            view = FeatureMap.vector(self.tensors[source], math.prod(self.tensor_shapes[source]))
        self.leaves[leaf := load(view)] = source
        return leaf

    def derived(
        self, key: Hashable, size: int, write: Callable[[Recorder, Pointer], None]
    ) -> Pointer:
        """Return `size` floats that `write` derives from the tensors, such as packed weights."""
        if self.frozen is None:
            write(self.recorder, address := allocate(size))
            return address
        if (array := self.frozen.arrays.get(key)) is None:
            write(recorder := Recorder(), constant(array := aligned(size)))
            recorder.finish().run()
            self.frozen.arrays[key] = array
        return constant(array)

    def on_backward(self, record: Callable[[], None]) -> None:
        """Have a step's backward pass recorded in its turn."""
        self._backward.append(record)

    def backward_steps(self) -> Iterator[Callable[[], None]]:
        return reversed(self._backward)

    def add_gradient(self, value: Value, gradient: Gradient) -> None:
        """Add to a value's gradient, if that is wanted."""
        if value not in self.tracked:
            return
        total = self._gradients[value]
        if total.producer and gradient.producer:
            total = self._gradients[value] = Gradient([self.stored_gradient(value)])
        total.terms += gradient.terms
        total.producer = total.producer or gradient.producer

    def has_gradient(self, value: Value) -> bool:
        return bool(self._gradients.get(value))

    def take_gradient(self, value: Value) -> Gradient:
        """Return a value's gradient, once all its readers have added to it."""
        return self._gradients.pop(value, Gradient())

    def stored_gradient(self, value: Value, place: FeatureMap | None = None) -> FeatureMap:
        """Take a value's gradient as one feature map, in a given place or else in any."""
        gradient = self.take_gradient(value)
        if place is None and len(gradient.terms) == 1 and not gradient.producer:
            return gradient.terms[0]
        place = place or self.new_map(value)
        gradient.evaluate(self.recorder, EpiloguePlan.storing(place, gradient.expr))
        return place

    def tensor_gradient(self, key: Key, size: int | None = None) -> Address | None:
        """Return the place for a tensor's gradient, or None if that is not wanted."""
        if key not in self.tracked:
            return None
        self.tensor_gradients[key] = allocate(size or math.prod(self.tensor_shapes[key]))
        return self.tensor_gradients[key]
