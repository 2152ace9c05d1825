"""An export in 8-bit integers, by ONNX Runtime's quantiser, with what that costs and gains."""

import logging
import statistics
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import onnx
import onnxruntime
import torch
from onnxruntime import quantization
from torch import Tensor

from netwright.data.completion import has_store
from netwright.engine.engine import Engine
from netwright.formats.files import replacing
from netwright.run.evaluation import Evaluator, Scores
from netwright.run.exporting import Export
from netwright.run.feeding import Feeder
from netwright.run.observer import Observer
from netwright.run.proof import reference, relative_error
from netwright.run.runtime import RuntimeEngine, Stretch, needed_beyond, open_session
from netwright.run.sinks import Sinks
from netwright.spec.findings import refusal
from netwright.spec.graph import Graph, Node, Value
from netwright.spec.layers.binary import Quantized
from netwright.spec.layers.linear import Conv, Dense
from netwright.spec.types import Array

SAMPLES = 256
_AT_ONCE = 8
_OPERATORS = ["Conv", "Gemm", "MatMul", "Add", "Concat", "MaxPool", "AveragePool", "Resize"]
_OPERATORS += ["GlobalAveragePool", "Relu", "LeakyRelu", "Clip"]
_TRAILING = ("batch_norm", "scale", "relu")
"""Kinds that a runtime folds into the product before them."""


class LayerLoss(NamedTuple):
    layer: str
    error: float
    """Of its output, relative to the float net's."""
    added: float
    """How much more that is than the error of its inputs."""


class Int8:
    """Layers after the last convolution or dense layer stay in float, as do pinned ones."""

    def __init__(self, export: Export) -> None:
        self._export, part = export, export.part
        self._graph, self._body = part.graph, _body(part.nodes)
        self._ends = needed_beyond(self._body, part.nodes, part.asked)
        self._batches = list(self._calibration())
        self.samples = sum(len(next(iter(batch.values()))) for batch in self._batches)
        self._float = export.model()
        self._model = self._quantized(export.model(self._ends))

    def write(self, path: Path) -> None:
        with replacing(path) as partial:
            partial.write_bytes(self._without_ends().SerializeToString())

    def scores(self, graph: Graph, observer: Observer) -> tuple[Scores, Scores]:
        """Of the float net and of this one, on the data of the graph's phase."""
        arrays, twins = self._export.arrays, _twins(self._graph, graph)
        inputs = {twins[value]: value.name for value in self._export.part.inputs}
        outputs = {twins[value]: self._export.writer.names(value)[0] for value in self._ends}
        stretch = _ExportStretch(self._export, self._model, inputs, outputs)
        engines = RuntimeEngine(graph.parameters, arrays), _Int8Engine(graph, arrays, stretch)
        before, after = (
            Evaluator(graph, each, Sinks(enabled=False)).measure(observer).scores
            for each in engines
        )
        return before, after

    def speed_ratio(self, turns: int = 9) -> float:
        """How many times as fast it is at a batch of 1, with the two taking turns."""
        models = self._float, self._without_ends()
        sessions = [open_session(model.SerializeToString()) for model in models]
        times: list[list[float]] = [[], []]
        free = self._export.writer.frees_batch
        given = {name: x[:1] if free else x for name, x in self._given(self._batches[0]).items()}
        for _ in range(turns):
            for session, own in zip(sessions, times, strict=True):
                time.sleep(0.02)  # for the other's threads to stop spinning
                for _ in range(4):
                    start = time.perf_counter()
                    session.run(None, given)
                own.append(time.perf_counter() - start)
        return float(statistics.median(times[0]) / statistics.median(times[1]))

    def losses(self) -> list[LayerLoss]:
        """The layers whose output is in integers, by falling `added`."""
        model, names = onnx.ModelProto(), self._export.writer.names
        model.CopyFrom(self._model)
        made = {
            name
            for node in model.graph.node
            if node.op_type == "DequantizeLinear"
            for name in node.output
        }
        seen = {
            value: name
            for node in self._body
            for value in node.outputs
            for name in made.intersection(
                [names(value)[0], f"{names(value)[0]}_DequantizeLinear_Output"]
            )
        }
        _set_outputs(model, list(seen.values()))
        batch = self._batches[len(self._batches) // 2]
        got = open_session(model.SerializeToString()).run(list(seen.values()), self._given(batch))
        want = reference(self._graph, self._export.arrays)(batch, list(seen))
        measured = {v: relative_error(x, want[v]) for v, x in zip(seen, got, strict=True)}

        errors: dict[Value, float] = {}
        blamed: dict[Value, str] = {}
        losses = []
        for node in self._body:  # a layer that was folded away passes its name on
            before = max((errors.get(value, 0) for value in node.inputs), default=0)
            name = next(
                (blamed[value] for value in node.inputs if value in blamed), node.layer.name
            )
            for value in node.outputs:
                errors[value] = measured.get(value, before)
                if value in measured:
                    losses.append(LayerLoss(name, errors[value], errors[value] - before))
                elif isinstance(node.layer, Conv | Dense) or name != node.layer.name:
                    blamed[value] = (
                        node.layer.name if isinstance(node.layer, Conv | Dense) else name
                    )
        return sorted(losses, key=lambda loss: -loss.added)

    def _calibration(self) -> Iterator[dict[Value, Array]]:
        """Spread over the training data if that is here, and prepared as for a test."""
        job, inputs = self._graph.job, self._export.part.inputs
        feeds = job.feeds("test")
        if len(job.data.train) == len(feeds) and all(map(has_store, job.data.train)):
            where = {"source", "labels", "root", "format"}
            feeds = tuple(
                own.but(**other.model_dump(include=where))
                for own, other in zip(feeds, job.data.train, strict=True)
            )
        feeds = tuple(feed.but(shuffle=True, difficult=None) for feed in feeds)
        graph = Graph(job.but(data=job.data.but(test=feeds)), "test")
        feeder = Feeder(graph, Engine({}, {}, "reference", torch.device("cpu")))
        count, own = min(feeder.records(), SAMPLES), [graph.fed(value.name) for value in inputs]
        for position in range(0, count, feeder.batch):
            fed = feeder.take(own, position, max(count, feeder.batch))
            step = _AT_ONCE if self._export.writer.frees_batch else feeder.batch
            for first in range(0, len(fed[own[0]]), step):
                yield {
                    v: fed[twin].numpy()[first : first + step]
                    for v, twin in zip(inputs, own, strict=True)
                }

    def _given(self, batch: Mapping[Value, Array]) -> dict[str, Array]:
        return {value.name: self._export.as_input(value.name, x) for value, x in batch.items()}

    def _quantized(self, model: onnx.ModelProto) -> onnx.ModelProto:
        with tempfile.TemporaryDirectory() as folder, _quietly():
            folded, result = Path(folder, "folded.onnx"), Path(folder, "int8.onnx")
            options = onnxruntime.SessionOptions()
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
            options.optimized_model_filepath, options.log_severity_level = str(folded), 4
            onnxruntime.InferenceSession(
                model.SerializeToString(), options, ["CPUExecutionProvider"]
            )
            quantization.quantize_static(
                folded,
                result,
                _Reader(map(self._given, self._batches)),
                op_types_to_quantize=_OPERATORS,
                nodes_to_quantize=self._chosen(onnx.load(folded)),
                per_channel=True,
                reduce_range=True,  # or sums overflow on x86 CPUs without VNNI
                activation_type=quantization.QuantType.QUInt8,
            )
            return onnx.load(result)

    def _chosen(self, model: onnx.ModelProto) -> list[str]:
        """The operators that lead to the body's ends, but for those of the pinned layers."""
        wanted, chosen = {self._export.writer.names(value)[0] for value in self._ends}, []
        pinned = tuple(f"{node.layer.name}/" for node in self._body if node.layer.precision)
        for node in reversed(model.graph.node):
            if wanted.intersection(node.output):
                wanted.update(node.input)
                chosen += (
                    [] if f"{node.name}/".startswith((*pinned, "preprocess/")) else [node.name]
                )
        if not chosen:
            raise refusal("bad-option", "all its layers are pinned to fp32", self._graph.job.at())
        return chosen

    def _without_ends(self) -> onnx.ModelProto:
        model = onnx.ModelProto()
        model.CopyFrom(self._model)
        del model.graph.output[len(self._float.graph.output) :]
        used = [each for each in model.opset_import if not each.domain]
        del model.opset_import[:]
        model.opset_import.extend(used)
        return model


def _body(nodes: Sequence[Node]) -> list[Node]:
    """The convolutions and dense layers, what leads to them, and what is folded into them."""
    if binary := next((node for node in nodes if isinstance(node.layer, Quantized)), None):
        raise binary.layer.fault("not-exportable", "a binary net has fewer bits than int8 already")
    body: set[Node] = set()
    wanted: set[Value] = set()
    for node in reversed(nodes):
        if isinstance(node.layer, Conv | Dense) or wanted.intersection(node.outputs):
            body.add(node)
            wanted.update(node.inputs)
    if not body:
        raise refusal("not-exportable", "the net has no convolution or dense layer to quantise")
    made = {value for node in body for value in node.outputs}
    for node in nodes:
        if node.layer.kind in _TRAILING and made.issuperset(node.inputs):
            body.add(node)
            made.update(node.outputs)
    return [node for node in nodes if node in body]


def _twins(graph: Graph, other: Graph) -> dict[Value, Value]:
    """The same values in another phase's net."""
    nodes = {node.layer.name: node for node in other.nodes}
    twins = {value: other.fed(value.name) for value in graph.sources if value.name in other.shapes}
    for node in (node for node in graph.nodes if node.layer.name in nodes):
        twins.update(zip(node.outputs, nodes[node.layer.name].outputs, strict=True))
    return twins


def _set_outputs(model: onnx.ModelProto, names: Sequence[str]) -> None:
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)


@contextmanager
def _quietly() -> Iterator[None]:
    """The quantiser logs advice for those who call it by hand."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)


class _Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, batches: Iterator[dict[str, Array]]) -> None:
        self._batches = batches

    def get_next(self) -> dict[str, Array] | None:
        return next(self._batches, None)


class _ExportStretch(Stretch):
    def __init__(
        self,
        export: Export,
        model: onnx.ModelProto,
        inputs: Mapping[Value, str],
        outputs: Mapping[Value, str],
    ) -> None:
        super().__init__(model.SerializeToString(), inputs, outputs)
        self._export = export

    def takes(self, fed: Mapping[Value, Tensor]) -> bool:
        return True  # or the float net would be measured in its place

    def array(self, value: Value, x: Tensor) -> Array:
        return self._export.as_input(value.name, x.numpy())


class _Int8Engine(RuntimeEngine):
    def __init__(self, graph: Graph, arrays: Mapping[str, Array], stretch: Stretch) -> None:
        super().__init__(graph.parameters, dict(arrays))
        self._stretch = stretch

    def stretch(self, graph: Graph, fed: Sequence[Value], asked: Sequence[Value]) -> Stretch:
        return self._stretch
