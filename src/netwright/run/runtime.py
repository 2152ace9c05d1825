"""ONNX Runtime as an engine: it runs what can be exported, and the tuned engine runs the rest."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
import onnxruntime
import torch
from torch import Tensor

from netwright.engine.call import Pass
from netwright.engine.chains import flushed
from netwright.engine.engine import Engine, Probe
from netwright.formats.onnx.builder import EXPORTERS
from netwright.formats.onnx.writer import Options, Writer
from netwright.spec.findings import InputError, note
from netwright.spec.graph import Graph, Node, Parameter, Value
from netwright.spec.layers.detection import Suppression
from netwright.spec.layers.random import Fill
from netwright.spec.types import Array, Arrays


def open_session(model: bytes | str) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # its errors come as exceptions too
    options.intra_op_num_threads = torch.get_num_threads()
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


class Stretch:
    """A session that makes some of a net's values from others, each under its name there."""

    def __init__(
        self, model: bytes, inputs: Mapping[Value, str], outputs: Mapping[Value, str]
    ) -> None:
        self.session, self.inputs, self.outputs = open_session(model), inputs, outputs
        self._sizes = {given.name: given.shape for given in self.session.get_inputs()}

    def takes(self, fed: Mapping[Value, Tensor]) -> bool:
        """Some exports hold only for the sizes that the file declares."""
        return all(
            len(self._sizes[name]) == fed[value].ndim
            and all(
                own == size or isinstance(own, str)
                for own, size in zip(self._sizes[name], fed[value].shape, strict=True)
            )
            for value, name in self.inputs.items()
        )

    def array(self, value: Value, x: Tensor) -> Array:
        return x.numpy()

    def __call__(self, fed: Mapping[Value, Tensor]) -> dict[Value, Tensor]:
        given = {name: self.array(value, fed[value]) for value, name in self.inputs.items()}
        made = self.session.run(list(self.outputs.values()), given)
        return {v: torch.from_numpy(np.asarray(x)) for v, x in zip(self.outputs, made, strict=True)}


class RuntimeEngine(Engine):
    def __init__(self, parameters: Mapping[str, Parameter], arrays: Arrays) -> None:
        super().__init__(parameters, arrays, "tuned", torch.device("cpu"))
        self.channels_last = False
        self._stretches: dict[object, Stretch | None] = {}

    @property
    def name(self) -> str:
        return "onnxruntime"

    def assign(self, values: Mapping[str, Array | Tensor]) -> None:
        self._stretches.clear()
        super().assign(values)

    def forward(
        self,
        graph: Graph,
        fed: Mapping[Value, Tensor],
        asked: Sequence[Value],
        during: Pass,
        probe: Probe | None = None,
    ) -> list[Tensor]:
        infers = not (probe or during.training or torch.is_grad_enabled())
        if infers and (stretch := self._stretch_for(graph, fed, asked)):
            fed = {**fed, **stretch(fed)}
        return super().forward(graph, fed, asked, during, probe)

    def results(
        self, graph: Graph, fed: Mapping[Value, Tensor], asked: Sequence[Value], during: Pass
    ) -> list[Array]:
        stretch = None if during.training else self._stretch_for(graph, fed, asked)
        if not (stretch and all(value in stretch.outputs for value in asked)):
            return super().results(graph, fed, asked, during)
        made = stretch(fed)  # new arrays, which need no copy
        return [made[value].float().numpy() for value in asked]

    def _stretch_for(
        self, graph: Graph, fed: Mapping[Value, Tensor], asked: Sequence[Value]
    ) -> Stretch | None:
        if (key := (graph, frozenset(fed), frozenset(asked))) not in self._stretches:
            self._stretches[key] = self.stretch(graph, list(fed), asked)
        return stretch if (stretch := self._stretches[key]) and stretch.takes(fed) else None

    def stretch(self, graph: Graph, fed: Sequence[Value], asked: Sequence[Value]) -> Stretch | None:
        nodes, known, own = graph.between(fed, asked)[0], set(fed), []
        for node in nodes:
            if _exports(node) and known.issuperset(node.inputs) and known.isdisjoint(node.outputs):
                own.append(node)
                known.update(node.outputs)
        if not (outputs := needed_beyond(own, nodes, asked)):
            return None
        inputs = [value for value in fed if any(value in node.inputs for node in own)]
        arrays = {name: flushed(x.detach()).numpy() for name, x in self.tensors.items()}
        try:
            writer = Writer(graph, own, inputs, arrays, Options(), [])
            model = writer.model(outputs, {}).SerializeToString()
            return Stretch(
                model, *({v: writer.names(v)[0] for v in vs} for vs in (inputs, outputs))
            )
        except Exception as error:  # its exceptions have no base of their own
            cause = error.findings[0].message if isinstance(error, InputError) else str(error)
            note("engine-changed", f"the tuned engine runs in place of ONNX Runtime: {cause:.200}")
            return None


def needed_beyond(
    own: Collection[Node], nodes: Sequence[Node], asked: Collection[Value]
) -> list[Value]:
    """The values that some of the nodes make for the others, or for the caller."""
    inside = set(own)
    wanted = {value for node in nodes if node not in inside for value in node.inputs}.union(asked)
    return [value for node in own for value in node.outputs if value in wanted]


def _exports(node: Node) -> bool:
    layer = node.layer
    is_special = isinstance(layer, Fill | Suppression) or layer.acts_as == "train"
    return type(layer) in EXPORTERS and not is_special
