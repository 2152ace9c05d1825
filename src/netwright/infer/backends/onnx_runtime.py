"""ONNX Runtime as an engine: it runs what can be exported, and the tuned engine runs the rest."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from netwright.engine.call import Pass
from netwright.engine.engine import Engine, Probe, as_array
from netwright.engine.plan.chains import flushed
from netwright.findings import InputError, note
from netwright.formats.onnx.builder import EXPORTERS
from netwright.formats.onnx.writer import Options, Writer
from netwright.infer.backends.sessions import SessionCache, open_session
from netwright.spec.graph import Graph, Node, Parameter, Value
from netwright.spec.layers.detection import Suppression
from netwright.spec.layers.random import Fill
from netwright.spec.types import Array, Arrays


class Stretch:
    """A session that makes some of a net's values from others, each under its name there.

    `sentinels` are further outputs, which are non-finite when the others cannot be trusted.
    """

    def __init__(
        self,
        model: bytes,
        inputs: Mapping[Value, str],
        outputs: Mapping[Value, str],
        sentinels: Sequence[str] = (),
    ) -> None:
        self.session, self.inputs, self.outputs = open_session(model), inputs, outputs
        self._sentinels = sentinels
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
        """Return the outputs, or none of them if an operator may have hidden a non-finite value."""
        given = {name: self.array(value, fed[value]) for value, name in self.inputs.items()}
        made = iter(self.session.run([*self.outputs.values(), *self._sentinels], given))
        outputs = {value: torch.from_numpy(np.asarray(next(made))) for value in self.outputs}
        return outputs if all(np.isfinite(sentinel).all() for sentinel in made) else {}


class RuntimeEngine(Engine):
    def __init__(self, parameters: Mapping[str, Parameter], arrays: Arrays) -> None:
        super().__init__(parameters, arrays, "tuned", torch.device("cpu"))
        self.channels_last = False
        self._stretches: SessionCache[Stretch | None] = SessionCache()

    @property
    def name(self) -> str:
        return "onnxruntime"

    def assign(self, values: Mapping[str, Array | Tensor]) -> None:
        super().assign(values)
        self._stretches.clear()

    def forward(
        self,
        graph: Graph,
        fed: Mapping[Value, Tensor],
        asked: Sequence[Value],
        context: Pass,
        probe: Probe | None = None,
    ) -> list[Tensor]:
        if not (probe or context.training or torch.is_grad_enabled()):
            fed = {**fed, **self._run_stretch(graph, fed, asked)}
        return super().forward(graph, fed, asked, context, probe)

    def results(
        self, graph: Graph, fed: Mapping[Value, Tensor], asked: Sequence[Value], context: Pass
    ) -> list[Array]:
        made = {} if context.training else self._run_stretch(graph, fed, asked)
        if all(value in made for value in asked):
            return [made[value].float().numpy() for value in asked]  # new, so they need no copy
        with torch.no_grad(), self.running():
            outputs = super().forward(graph, {**fed, **made}, asked, context)
            return [as_array(x.float()) for x in outputs]

    def _run_stretch(
        self, graph: Graph, fed: Mapping[Value, Tensor], asked: Sequence[Value]
    ) -> dict[Value, Tensor]:
        """Return the values that ONNX Runtime makes. The tuned engine has to make the rest."""
        key = graph, frozenset(fed), frozenset(asked)
        stretch = self._stretches.get(key, lambda: self.stretch(graph, list(fed), asked))
        return stretch(fed) if stretch and stretch.takes(fed) else {}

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
            model = writer.model(outputs, {})
            sentinels = writer.add_sentinels(model)
            input_names = {value: writer.names(value)[0] for value in inputs}
            output_names = {value: writer.names(value)[0] for value in outputs}
            return Stretch(model.SerializeToString(), input_names, output_names, sentinels)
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
