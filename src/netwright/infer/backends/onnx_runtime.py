"""ONNX Runtime as a backend, which never compiles a kernel.

It runs what can be exported. A detector's suppression then runs on NumPy, and only what is left
after that needs PyTorch, for the reference engine.
"""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from netwright.findings import InputError, note
from netwright.formats.onnx.builder import EXPORTERS
from netwright.formats.onnx.writer import Options, Writer
from netwright.infer.backends.base import Backend
from netwright.infer.backends.sessions import SessionCache, open_session
from netwright.model.denormals import without_denormals
from netwright.spec.graph import Graph, Node, Parameter, Value
from netwright.spec.layers.detection import Suppression
from netwright.spec.layers.random import Fill
from netwright.spec.types import Array, Arrays
from netwright.tasks.final_boxes import final_boxes


class Partition:
    """A session that computes some values of a net. Each value maps to its name in the session.

    `sentinels` are further outputs, which are non-finite when the others cannot be trusted.
    `external` has the constants that the model only declares.
    """

    def __init__(
        self,
        model: bytes,
        inputs: Mapping[Value, str],
        outputs: Mapping[Value, str],
        sentinels: Sequence[str] = (),
        external: Mapping[str, Array] = {},
    ) -> None:
        self._session = open_session(model, external)
        self._inputs, self._outputs = inputs, outputs
        self._sentinels = sentinels
        self._declared = {each.name: each.shape for each in self._session.get_inputs()}

    def accepts(self, inputs: Mapping[Value, Array]) -> bool:
        """Whether it holds for these shapes. Some exports are for the declared sizes alone."""
        return all(
            _fits(inputs[value].shape, self._declared[name]) for value, name in self._inputs.items()
        )

    def run(self, inputs: Mapping[Value, Array]) -> dict[Value, Array]:
        """Return the outputs, or none of them if an operator may have hidden a non-finite value."""
        named = {name: np.require(inputs[x], "f4", ["C", "A"]) for x, name in self._inputs.items()}
        results = iter(self._session.run([*self._outputs.values(), *self._sentinels], named))
        outputs = {value: np.asarray(next(results), np.float32) for value in self._outputs}
        return outputs if all(np.isfinite(sentinel).all() for sentinel in results) else {}


class OnnxRuntimeBackend:
    """Exports the layers that a call needs, and keeps the sessions of the latest kinds of call."""

    name = "onnxruntime"
    device = None
    prefers_chunks = True

    def __init__(self, parameters: Mapping[str, Parameter], arrays: Arrays) -> None:
        self._parameters = parameters
        self._weights = {name: np.array(arrays[name], np.float32) for name in parameters}
        self._partitions: SessionCache[Partition | None] = SessionCache()
        self._fallback: SessionCache[Backend] = SessionCache()

    def arrays(self) -> Arrays:
        return {name: array.copy() for name, array in self._weights.items()}

    def assign(self, values: Mapping[str, Array]) -> None:
        shapes = {name: self._weights[name].shape for name in values}
        new = {name: np.array(x, np.float32).reshape(shapes[name]) for name, x in values.items()}
        self._weights = self._weights | new
        self._partitions.clear()
        self._fallback.clear()

    def infer(
        self,
        graph: Graph,
        inputs: Mapping[Value, Array],
        outputs: Sequence[Value],
        *,
        training: bool = False,
        step: int = 0,
        first_sample: int = 0,
    ) -> list[Array]:
        computed = {} if training else self.run_exportable(graph, inputs, outputs)
        computed |= _run_suppressions(graph, {**inputs, **computed}, outputs)
        if all(value in computed for value in outputs):
            return [computed[value] for value in outputs]
        engine = self._fallback.get("reference", self._start_reference_engine)
        known = {**inputs, **computed}
        return engine.infer(
            graph, known, outputs, training=training, step=step, first_sample=first_sample
        )

    def run_exportable(
        self, graph: Graph, inputs: Mapping[Value, Array], outputs: Sequence[Value]
    ) -> dict[Value, Array]:
        """Return the values that ONNX Runtime can compute on the way to the outputs."""
        key = graph, frozenset(inputs), frozenset(outputs)
        partition = self._partitions.get(key, lambda: self._export(graph, list(inputs), outputs))
        return partition.run(inputs) if partition and partition.accepts(inputs) else {}

    def _start_reference_engine(self) -> Backend:
        from netwright.infer.backends import pytorch

        return pytorch.reference_on_cpu(self._parameters, self._weights)

    def _export(
        self, graph: Graph, inputs: Sequence[Value], outputs: Sequence[Value]
    ) -> Partition | None:
        nodes, _ = graph.nodes_between(inputs, outputs)
        exported = _exportable_prefix(nodes, inputs)
        if not (results := needed_beyond(exported, nodes, outputs)):
            return None
        used = [value for value in inputs if any(value in node.inputs for node in exported)]
        weights = {name: without_denormals(array) for name, array in self._weights.items()}
        try:
            writer = Writer(graph, exported, used, weights, Options(), [])
            external = writer.large_constants()
            model = writer.model(results, {}, external)
            sentinels = writer.add_sentinels(model)
            input_names = {value: writer.names(value)[0] for value in used}
            output_names = {value: writer.names(value)[0] for value in results}
            data = model.SerializeToString()
            return Partition(data, input_names, output_names, sentinels, external)
        except Exception as error:  # ONNX Runtime's exceptions have no base class of their own
            cause = error.findings[0].message if isinstance(error, InputError) else str(error)
            message = f"the reference engine runs in place of ONNX Runtime: {cause:.200}"
            note("engine-changed", message)
            return None


def needed_beyond(
    part: Collection[Node], nodes: Sequence[Node], outputs: Collection[Value]
) -> list[Value]:
    """Return the values that a part of the nodes computes for the others, or as outputs."""
    inside = set(part)
    wanted = {value for node in nodes if node not in inside for value in node.inputs}.union(outputs)
    return [value for node in part for value in node.outputs if value in wanted]


def _run_suppressions(
    graph: Graph, known: Mapping[Value, Array], outputs: Sequence[Value]
) -> dict[Value, Array]:
    """Return the final boxes that the outputs need, wherever the layer's inputs are known."""
    nodes, _ = graph.nodes_between(known, outputs)
    return {
        node.outputs[0]: final_boxes(node.layer, *(known[x] for x in node.inputs)).astype("f4")
        for node in nodes
        if isinstance(node.layer, Suppression) and all(x in known for x in node.inputs)
    }


def _exportable_prefix(nodes: Sequence[Node], inputs: Sequence[Value]) -> list[Node]:
    """Return the nodes that can be exported, and that come after none that cannot."""
    known = set(inputs)
    prefix = []
    for node in nodes:
        if (
            _is_exportable(node)
            and known.issuperset(node.inputs)
            and known.isdisjoint(node.outputs)
        ):
            prefix.append(node)
            known.update(node.outputs)
    return prefix


def _is_exportable(node: Node) -> bool:
    layer = node.layer
    differs_in_export = isinstance(layer, Fill | Suppression) or layer.acts_as == "train"
    return type(layer) in EXPORTERS and not differs_in_export


def _fits(shape: Sequence[int], declared: Sequence[int | str]) -> bool:
    """Whether a shape is a declared one, in which a free size has a name."""
    return len(shape) == len(declared) and all(
        size == wanted or isinstance(wanted, str)
        for size, wanted in zip(shape, declared, strict=True)
    )
