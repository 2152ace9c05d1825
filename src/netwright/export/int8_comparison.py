"""What an export in 8-bit integers costs and gains, against the one in float."""

import statistics
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import onnx
from torch import Tensor

from netwright.export.int8 import Int8
from netwright.export.onnx import Export
from netwright.export.verification import reference, relative_error, twins_of
from netwright.infer.backends.onnx_runtime import RuntimeEngine, Stretch
from netwright.infer.backends.sessions import open_session
from netwright.infer.evaluation import Evaluator, OnProgress, Scores
from netwright.infer.sinks import Sinks
from netwright.spec.graph import Graph, Value
from netwright.spec.layers.linear import Conv, Dense
from netwright.spec.types import Array


class LayerLoss(NamedTuple):
    layer: str
    error: float
    """Of its output, relative to the float net's."""
    added: float
    """How much more that is than the error of its inputs."""


class Comparison:
    def __init__(self, int8: Int8) -> None:
        self._int8, self._export, self._graph = int8, int8.export, int8.export.subgraph.graph

    def scores(self, graph: Graph, on_progress: OnProgress | None) -> tuple[Scores, Scores]:
        """Of the float net and of this one, on the data of the graph's phase."""
        arrays, twins = self._export.arrays, twins_of(self._graph, graph)
        inputs = {twins[value]: value.name for value in self._export.subgraph.inputs}
        outputs = {twins[value]: self._export.writer.names(value)[0] for value in self._int8.ends}
        stretch = _ExportStretch(self._export, self._int8.with_ends, inputs, outputs)
        engines = RuntimeEngine(graph.parameters, arrays), _Int8Engine(graph, arrays, stretch)
        before, after = (
            Evaluator(graph, each, Sinks(enabled=False)).measure(on_progress).scores
            for each in engines
        )
        return before, after

    def speed_ratio(self, turns: int = 9) -> float:
        """How many times as fast it is at a batch of 1, with the two taking turns."""
        models = self._int8.float_model, self._int8.model()
        sessions = [open_session(model.SerializeToString()) for model in models]
        times: list[list[float]] = [[], []]
        free = self._export.writer.frees_batch
        given = {
            name: x[:1] if free else x
            for name, x in self._int8.given(self._int8.batches[0]).items()
        }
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
        model.CopyFrom(self._int8.with_ends)
        made = {
            name
            for node in model.graph.node
            if node.op_type == "DequantizeLinear"
            for name in node.output
        }
        seen = {
            value: name
            for node in self._int8.body
            for value in node.outputs
            for name in made.intersection(
                [names(value)[0], f"{names(value)[0]}_DequantizeLinear_Output"]
            )
        }
        _set_outputs(model, list(seen.values()))
        batch = self._int8.batches[len(self._int8.batches) // 2]
        got = open_session(model.SerializeToString()).run(
            list(seen.values()), self._int8.given(batch)
        )
        want = reference(self._graph, self._export.arrays)(batch, list(seen))
        measured = {v: relative_error(x, want[v]) for v, x in zip(seen, got, strict=True)}

        errors: dict[Value, float] = {}
        blamed: dict[Value, str] = {}
        losses = []
        for node in self._int8.body:  # a layer that was folded away passes its name on
            before = max((errors.get(value, 0) for value in node.inputs), default=0)
            name = next(
                (blamed[value] for value in node.inputs if value in blamed), node.layer.name
            )
            for value in node.outputs:
                errors[value] = measured.get(value, before)
                if value in measured:
                    losses.append(LayerLoss(name, errors[value], errors[value] - before))
                elif isinstance(node.layer, Conv | Dense):
                    blamed[value] = node.layer.name
                elif name != node.layer.name:
                    blamed[value] = name
        return sorted(losses, key=lambda loss: -loss.added)


def _set_outputs(model: onnx.ModelProto, names: Sequence[str]) -> None:
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)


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
