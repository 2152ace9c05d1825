"""How much memory a pass over a net takes, worked out from its shapes."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Self

from netwright.spec.graph import Graph, Node, Parameter, Value
from netwright.spec.layers.binary import Quantized
from netwright.spec.layers.normalization import BatchNorm
from netwright.spec.solver import OPTIMIZER_STATE
from netwright.spec.types import Shape

BYTES_PER_VALUE = 4

# The generous estimate allows this many copies of each kind of tensor.
_WEIGHT_COPIES = 4  # leaves space for a checkpoint
_INPUT_COPIES = 8  # for the batches that are read ahead
_TUNED_ACTIVATION_COPIES = 3
_REFERENCE_ACTIVATION_COPIES = 7  # each term of a plain formula keeps one more


class _Usage(NamedTuple):
    """The numbers of values that are held while one layer runs."""

    weight_gradients: int
    activations: int


class Footprint:
    """The memory that one of the `workers` needs for a pass over some nodes of a graph.

    `lower_bound` refuses nothing that would fit, since it assumes that each layer
    works in place where it could, and saves only what its gradient needs. `samples_within` errs on
    the other side. `shapes` override the shapes that the graph declares, and `updates` adds the
    optimizer's state.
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
        self.graph = graph
        self.backward = backward
        self.workers = workers
        self.nodes = graph.nodes if nodes is None else nodes
        produced = {value for node in self.nodes for value in node.outputs}
        touched = (value for node in self.nodes for value in (*node.inputs, *node.outputs))
        self.shapes = {value: shapes.get(value, value.shape) for value in touched}
        self.batch = max(next((shape[0] for shape in self.shapes.values() if shape), 1), 1)
        self._input_sizes = {v: self._size(v) for v in self.shapes if v not in produced}
        self._usages = [_Usage(0, 0), *self._simulate()]

        solver = graph.job.solver
        parameters = graph.parameters.values()
        by_feature = any(node.layer.partition == "feature" for node in self.nodes)
        self._gradient_shards = workers if by_feature else 1
        state_shards = workers if by_feature or graph.job.cluster.servers > 1 else 1
        states = len(OPTIMIZER_STATE[solver.optimizer]) + bool(solver.averaging) if updates else 0
        trainable = count(parameter for parameter in parameters if parameter.trainable)
        self._stored = count(parameters) + states * trainable // state_shards
        self._bits = 16 if updates and solver.precision in ("fp16", "bf16") else 32
        if not backward and any(isinstance(node.layer, Quantized) for node in self.nodes):
            self._bits = 1  # the XNOR kernels pass bits on

    @classmethod
    def of_training(
        cls, graph: Graph, workers: int, input_shapes: Mapping[Value, Shape] = {}
    ) -> Self:
        """Return the footprint of a training step: both passes and the update."""
        nodes, _ = graph.nodes_between(input_shapes, graph.losses)
        shapes = graph.check_shapes(nodes, input_shapes) if input_shapes else {}
        return cls(graph, nodes, shapes, backward=True, updates=True, workers=workers)

    def lower_bound(self, samples: int) -> int:
        """Return the bytes that no engine can do without, for a batch of this many samples."""
        return BYTES_PER_VALUE * self._stored + max(
            BYTES_PER_VALUE * gradients // self._gradient_shards
            + self._bits * activations * samples // (8 * self.batch)
            for gradients, activations in self._usages
        )

    def samples_within(self, limit: float, *, tuned: bool = True) -> int:
        """Return how many samples fit in `limit` bytes, with some memory to spare."""
        gradients, activations = map(max, zip(*self._usages, strict=True))
        available = int(limit) // BYTES_PER_VALUE - _WEIGHT_COPIES * self._stored - gradients
        copies = _TUNED_ACTIVATION_COPIES if tuned else _REFERENCE_ACTIVATION_COPIES
        per_batch = copies * activations + _INPUT_COPIES * sum(self._input_sizes.values())
        sources = self.graph.job.data_sources(self.graph.phase)
        factors = [source.augment.sizes for source in sources if source.augment]
        zoom = max((max(factor, 1 / factor) for factor in factors), default=1)
        return max(int(available * self.batch // max(per_batch, 1) / zoom / zoom), 0)

    def _size(self, value: Value) -> int:
        return math.prod(self.shapes[value])

    def _simulate(self) -> Iterator[_Usage]:
        """Yield what is held during each layer's forward pass, and during its backward pass.

        Each value lives in a buffer, which is identified by the first value that it held.
        """
        last_reader = {value: i for i, node in enumerate(self.nodes) for value in node.inputs}
        buffer_of = {value: value for value in self._input_sizes}
        live: dict[Value, int] = {}  # the buffers in use, each with the index of its last reader
        saved = dict(self._input_sizes)  # how much of each buffer stays until the backward pass
        total_saved = sum(saved.values())
        trainable = self._trainable_sizes()
        remaining = dict(trainable)  # the weights whose first layer has not been reached yet
        gradients = sum(remaining.values())
        needs_gradient: set[Value] = set()
        recomputed: set[Value] = (
            set()
        )  # the backward pass can derive these from a batch norm's input

        for index, node in enumerate(self.nodes):
            layer = node.layer
            is_product = layer.multiply_adds([self.shapes[value] for value in node.inputs]) > 0
            learns = any(name in trainable for name in node.params.values())
            propagates = not layer.detach and not needs_gradient.isdisjoint(node.inputs)
            training = self.backward and layer.acts_as != "test"
            is_identity = layer.is_identity(training=training)

            saves_input = layer.saves_for_backward == "input" or (learns and is_product)
            saves_input = saves_input and buffer_of[node.inputs[0]] not in recomputed
            if training and (learns or propagates) and saves_input:
                buffer = buffer_of[node.inputs[0]]
                growth = max(self._size(node.inputs[0]) - saved.get(buffer, 0), 0)
                saved[buffer] = saved.get(buffer, 0) + growth
                total_saved += growth

            # Any layer but a product may overwrite an input that nothing else needs.
            read = [] if is_product else [buffer_of[value] for value in node.inputs]
            free = [buffer for buffer in read if live.get(buffer) == index and buffer not in saved]
            for value in node.outputs:
                if layer.is_view or is_identity:
                    buffer = buffer_of[node.inputs[0]]
                else:
                    buffer = next((b for b in free if self._size(b) == self._size(value)), value)
                buffer_of[value] = buffer
                if isinstance(layer, BatchNorm):
                    recomputed.add(buffer)
                live[buffer] = max(live.get(buffer, 0), last_reader.get(value, index))
            output_size = sum(map(self._size, node.outputs))
            if training and propagates and layer.saves_for_backward == "mask" and not is_identity:
                total_saved += output_size // BYTES_PER_VALUE
            unsaved = sum(max(self._size(buffer) - saved.get(buffer, 0), 0) for buffer in live)
            yield _Usage(0, total_saved + unsaved)

            if learns or propagates:  # the gradients of this layer and all later ones exist by then
                flowing = output_size + propagates * self._size(node.inputs[0]) if is_product else 0
                yield _Usage(gradients, total_saved + flowing)
                gradients -= sum(remaining.pop(name, 0) for name in node.params.values())
                needs_gradient.update(node.outputs)
            live = {buffer: reader for buffer, reader in live.items() if reader > index}

    def _trainable_sizes(self) -> dict[str, int]:
        """Return the size of each weight that gets a gradient in this pass, by name."""
        if not self.backward:
            return {}
        used = (self.graph.parameters[name] for node in self.nodes for name in node.params.values())
        return {weight.name: math.prod(weight.shape) for weight in used if weight.trainable}


def count(parameters: Iterable[Parameter]) -> int:
    """Return the total number of values in these parameters."""
    return sum(math.prod(parameter.shape) for parameter in parameters)
