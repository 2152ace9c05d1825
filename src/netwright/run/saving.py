"""Writing a net to a file of the kind that its suffix names."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from netwright.data.statistics import read_values, write_mean
from netwright.formats.dialects import WEIGHT_WRITERS
from netwright.formats.files import exists
from netwright.formats.native import tensors, writer
from netwright.run.model import Model
from netwright.run.weights import listing
from netwright.spec.feed import Data, P
from netwright.spec.findings import Place, refusal, suggestion
from netwright.spec.graph import Graph, Node, Value
from netwright.spec.job import Job
from netwright.spec.layers import Layer
from netwright.spec.params import Param
from netwright.spec.types import PHASES, Arrays
from netwright.tasks.boxes import boxes_value

JOB_SUFFIXES = (".yaml", ".yml")
ONNX_SUFFIX = ".onnx"


def suffix_of(path: Path) -> str:
    known = [*JOB_SUFFIXES, ONNX_SUFFIX, *WEIGHT_WRITERS]
    if suffix := next(filter(re.sub(r"\.\d+$", ".N", path.name).endswith, known), None):
        return suffix
    message = f"no format has the suffix '{path.suffix}'"
    raise refusal("unknown-format", message, Place(path), fix=suggestion("", known))


def files_of(path: Path) -> list[Path]:
    """The file, and the weights that go beside a job."""
    return [path, path.with_suffix(".safetensors")] if suffix_of(path) in JOB_SUFFIXES else [path]


def save(
    model: Model,
    arrays: Arrays | None,
    path: Path,
    weights_file: Path | None = None,
    *,
    one_bit: bool = False,
) -> None:
    """Write a job or weights. Without `arrays`, a job is written alone."""
    path, *beside = (file.absolute() for file in files_of(path))
    if one_bit and not beside:
        tensors.write_weights(path, arrays or {}, model.layout, one_bit=True)
        return
    if not beside:
        WEIGHT_WRITERS[suffix_of(path)](path, arrays or {}, model.layout)
        return
    job = model.job.but(weights=(), fine_tune=False)
    if arrays:
        file = (weights_file or beside[0]).absolute()
        tensors.write_weights(file, arrays, model.layout, one_bit=one_bit)
        job = job.but(weights=(str(file),))
    writer.write(path, _with_own_statistics(job, path))


def _with_own_statistics(job: Job, path: Path) -> Job:
    """Copy mean and std files beside the job: a net gives other answers without them."""
    copies: dict[str, str] = {}

    def bundled(feed: P) -> P:
        for name in ("mean", "std"):
            file = getattr(feed, name)
            if isinstance(file, str) and exists(Path(file)):
                if file not in copies:
                    copy = path.with_suffix(f".{name}{len(copies) or ''}.npy")
                    write_mean(copy, read_values(Path(file)))
                    copies[file] = str(copy)
                feed = feed.but(**{name: copies[file]})
        return feed

    return job.with_feeds(bundled).but(preprocess=bundled(job.preprocess))


class Part(NamedTuple):
    """The layers of a net that lie between some values."""

    graph: Graph
    fed: list[Value]
    sources: list[Value]
    """The net's own inputs that it needs, if nothing is fed."""
    nodes: list[Node]
    asked: list[Value]

    @classmethod
    def of(
        cls, graph: Graph, inputs: Sequence[str] | None, outputs: Sequence[str] | None
    ) -> "Part":
        inputs, outputs = (
            [names] if isinstance(names, str) else names for names in (inputs, outputs)
        )
        fed = [graph.fed(name) for name in inputs or ()]
        asked = (
            list(map(graph.asked, dict.fromkeys(outputs))) if outputs else graph.ends(scores=False)
        )
        nodes, sources = graph.between(fed, asked)
        if not nodes:
            raise refusal("bad-value", "no layer lies between these inputs and outputs")
        if fed and sources:
            message = f"the outputs also need {listing(value.name for value in sources)}"
            raise refusal("missing-data", message, fix="add that to the inputs")
        return cls(graph, fed, sources, nodes, asked)

    @classmethod
    def exported(
        cls, graph: Graph, inputs: Sequence[str] | None, outputs: Sequence[str] | None
    ) -> "Part":
        """A detector that names its raw maps as its outputs is exported with its boxes."""
        boxes = boxes_value(graph) if graph.job.outputs and not inputs else None
        return cls.of(graph, inputs, outputs or ([boxes.name] if boxes else None))

    @property
    def inputs(self) -> list[Value]:
        read = {value for node in self.nodes for value in node.inputs}.union(self.asked)
        return [value for value in (*self.fed, *self.sources) if value in read]


def cut(part: Part, arrays: Arrays | None) -> tuple[Model, Arrays | None]:
    """A part as a model of its own, with the arrays under its names."""
    graph, fed, sources, nodes, _ = part
    kept = {node.layer.name for node in nodes}
    owners = {name: name for name, p in graph.parameters.items() if p.layer.name in kept}
    layers = tuple(_standing_alone(node, graph, owners) for node in nodes)
    feeds = tuple(dict.fromkeys(filter(None, (graph.sources[value] for value in sources))))
    given = [*fed, *(value for value in sources if not graph.sources[value])]
    shapes = {value.name: value.shape for value in given}
    data = Data().but(**{graph.phase: feeds})
    model = Model(graph.job.but(layers=layers, inputs=shapes, outputs=(), data=data), graph.phase)
    return model, arrays and {
        new: arrays[old].reshape(model.parameters[new].shape) for old, new in owners.items()
    }


def _standing_alone(node: Node, graph: Graph, owners: dict[str, str]) -> Layer:
    """A tensor whose owner is cut away passes to the first layer that shares it."""
    params = node.layer.settings_for(list(node.slots))
    for role, name in node.params.items():
        if name not in owners:
            owners[name], params[role] = (
                f"{node.layer.name}.{role}",
                graph.parameters[name].settings,
            )
        elif params[role].share:
            params[role] = params[role].but(share=owners[name])
    stated = {role: param for role, param in params.items() if param != Param()}
    return node.layer.but(phases=PHASES, params=stated)
