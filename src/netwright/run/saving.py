"""Writing a net to a file of the kind that its suffix names."""

from collections.abc import Sequence
from pathlib import Path

from netwright.data.statistics import read_statistic, write_mean
from netwright.formats.dialects import WEIGHT_WRITERS
from netwright.formats.files import exists
from netwright.formats.native import tensors, writer
from netwright.run.model import Model
from netwright.run.weights import listing
from netwright.spec.feed import Data, Feed
from netwright.spec.findings import Place, refusal, suggestion
from netwright.spec.graph import Graph, Node
from netwright.spec.job import Job
from netwright.spec.layers import Layer
from netwright.spec.params import Param
from netwright.spec.types import PHASES, Arrays, Phase

JOB_SUFFIXES = (".yaml", ".yml")


def files_of(path: Path) -> list[Path]:
    """The file, and the weights that go beside a job."""
    known = [*JOB_SUFFIXES, *WEIGHT_WRITERS]
    if path.suffix not in known:
        message = f"no format has the suffix '{path.suffix}'"
        raise refusal("unknown-format", message, Place(path), fix=suggestion("", known))
    return [path, path.with_suffix(".safetensors")] if path.suffix in JOB_SUFFIXES else [path]


def save(model: Model, arrays: Arrays | None, path: Path) -> None:
    """Without `arrays`, a job is written alone."""
    path, *beside = (file.absolute() for file in files_of(path))
    if not beside:
        WEIGHT_WRITERS[path.suffix](path, arrays or {}, model.parameters)
        return
    job = model.job.but(weights=(), fine_tune=False)
    if arrays:
        tensors.write(beside[0], arrays)
        job = job.but(weights=(str(beside[0]),))
    writer.write(path, _with_own_statistics(job, path))


def _with_own_statistics(job: Job, path: Path) -> Job:
    """Copy mean and std files beside the job: a net gives other answers without them."""
    copies: dict[str, str] = {}

    def bundled(feed: Feed) -> Feed:
        for name in ("mean", "std"):
            file = getattr(feed, name)
            if isinstance(file, str) and exists(Path(file)):
                if file not in copies:
                    copy = path.with_suffix(f".{name}{len(copies) or ''}.npy")
                    write_mean(copy, read_statistic(feed, name))
                    copies[file] = str(copy)
                feed = feed.but(**{name: copies[file]})
        return feed

    return job.with_feeds(bundled)


def cut(
    model: Model,
    phase: Phase,
    inputs: Sequence[str] | None,
    outputs: Sequence[str] | None,
) -> tuple[Model, dict[str, str]]:
    """The part of a net between some values, and the old name of each of its parameters."""
    graph = model.graph(phase)
    fed = [graph.fed(name) for name in inputs or ()]
    asked = [graph.asked(name) for name in outputs] if outputs else graph.ends(scores=False)
    nodes, sources = graph.between(fed, asked)
    if not nodes:
        raise refusal("bad-value", "no layer lies between these inputs and outputs")
    if fed and sources:
        message = f"the outputs also need {listing(value.name for value in sources)}"
        raise refusal("missing-data", message, fix="add that to the inputs")

    kept = {node.layer.name for node in nodes}
    owners = {name: name for name, p in graph.parameters.items() if p.layer.name in kept}
    layers = tuple(_standing_alone(node, graph, owners) for node in nodes)
    feeds = tuple(dict.fromkeys(filter(None, (graph.sources[value] for value in sources))))
    given = [*fed, *(value for value in sources if not graph.sources[value])]
    shapes = {value.name: value.shape for value in given}
    job = model.job.but(layers=layers, inputs=shapes, data=Data().but(**{phase: feeds}))
    return Model(job, [phase]), {new: old for old, new in owners.items()}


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
