"""`netwright.load` and the net that it returns."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike

from netwright.engine.call import Pass
from netwright.engine.devices import choose_device
from netwright.engine.engine import Engine, as_array
from netwright.engine.module import NetModule
from netwright.formats.files import exists
from netwright.run import saving
from netwright.run.feeding import Feeder
from netwright.run.model import Model, PathLike, Shapes, Source, Weights, open_model
from netwright.run.pictures import Picture, Preparation
from netwright.run.weights import Start, fits, listing
from netwright.spec.findings import refusal, suggestion, warn
from netwright.spec.graph import Graph, Value
from netwright.spec.types import Arrays, Phase, Shape, shape_text
from netwright.tasks.classes import Answer, answer_value, best_classes


def load(
    model: Source,
    weights: Weights = None,
    *,
    shapes: Shapes | None = None,
    phase: Phase = "test",
    engine: str = "auto",
    device: str | torch.device = "auto",
) -> "Net":
    """Open a net. No data store need exist, unless the job leaves its shape to the data.

    Args:
        model: A net or job file of any dialect, a run folder, or a native job as a dict.
        weights: A file, or several of which later ones win. Without any, those that the model
            names; the initialisers fill what is left.
        shapes: Of inputs or a data layer's output, by name, in place of the file's.
        phase: `test`, `val` or `train`: which layers the net has, and how dropout and batch norm
            behave.
        engine: `auto`, `tuned` or `reference`.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.
    """
    opened = open_model(model, phase, weights=weights, shapes=shapes)
    job = opened.job
    for file in job.weights:
        if not exists(Path(file)):
            warn("missing-file", f"{file} does not exist, and is not loaded", job.at("weights"))
    opened.job = job.but(weights=tuple(file for file in job.weights if exists(Path(file))))
    start = Start.of(opened)
    if start.loaded and (fresh := start.fresh(opened.graph(phase).nodes)):
        layers = listing(parameter.layer.name for parameter in fresh)
        warn("missing-weights", f"no file holds the weights of {layers}", job.at())
    return Net(opened, start_engine(start, engine, device), phase)


def start_engine(start: Start, kind: str, device: str | torch.device) -> Engine:
    model = start.model
    return Engine(model.parameters, start.arrays(), kind, choose_device(device, model.job.cluster))


class Net:
    """A net with its weights, as `netwright.load` and `Trainer.net` give it."""

    def __init__(self, model: Model, engine: Engine, phase: Phase) -> None:
        self._model, self._engine, self._phase = model, engine, phase
        self._feeder: Feeder | None = None
        self._position = self._passes = 0

    @property
    def _graph(self) -> Graph:
        return self._model.graph(self._phase)

    @property
    def shapes(self) -> dict[str, Shape]:
        """Of every named value, with the file's batch size."""
        return self._graph.shapes

    def weights(self) -> Arrays:
        """Copies of all stored tensors, running statistics too, as `{"conv1.weight": ...}`."""
        return self._engine.arrays()

    def set_weights(self, arrays: Mapping[str, ArrayLike]) -> None:
        """Replace some or all of `weights()`. If one is refused, none is set."""
        parameters = self._model.parameters
        given = {name: np.asarray(array, np.float32) for name, array in arrays.items()}
        for name, array in given.items():
            if name not in parameters:
                message = f"the net has no tensor '{name}'"
                raise refusal("unknown-name", message, fix=suggestion(name, parameters))
            if not fits(array.shape, shape := parameters[name].shape):
                message = f"{name} is {shape_text(shape)}, not {shape_text(array.shape)}"
                raise parameters[name].layer.fault("weights-mismatch", message)
        self._engine.assign(given)

    def predict(
        self, inputs: Mapping[str, ArrayLike], outputs: Sequence[str] | None = None
    ) -> Arrays:
        """Run what lies between the fed values and those asked for, by default the net's last.

        The arrays are taken as pre-processed. A feed that is needed gives its next batch.
        """
        graph = self._graph
        feeder = self._feeder = self._feeder or Feeder(graph, self._engine)
        arrays = feeder.given(inputs)
        names = [outputs] if isinstance(outputs, str) else outputs
        asked = self._last_values(arrays) if names is None else list(map(graph.asked, names))
        nodes, sources = graph.between(arrays, asked)
        read = {value for node in nodes for value in node.inputs}
        feeder.check_indices({value: arrays[value] for value in read.intersection(arrays)})
        if any(array.shape != value.shape for value, array in arrays.items()):
            graph.check_shapes(nodes, {value: array.shape for value, array in arrays.items()})

        fed = {value: self._engine.tensor(array) for value, array in arrays.items()}
        fed |= feeder.take(sources, self._position)
        self._position += feeder.batch if sources else 0
        during = Pass(self._phase == "train", graph.job.solver.seed, self._passes)
        self._passes += 1
        with torch.no_grad(), self._engine.running():
            results = self._engine.forward(graph, fed, asked, during)
        return {v.name: as_array(x.float()) for v, x in zip(asked, results, strict=True)}

    def classify(self, pictures: Picture | Iterable[Picture], top: int = 5) -> list[list[Answer]]:
        """For each picture its best classes, as `{label, name, score}`.

        A picture is a file, or an array of H x W or H x W x 3 in RGB with values up to 255. It is
        resized and normalised as the job states.
        """
        if top < 1:
            raise refusal("bad-value", f"top should be at least 1, but is {top}")
        answer, softened = answer_value(self._graph)
        prepare = Preparation(self._graph, answer)
        given, batch, answers = prepare.each(pictures), min(prepare.feed.batch, 64), []
        for first in range(0, len(given), batch):
            inputs = {prepare.input.name: prepare(given[first : first + batch])}
            scores = self.predict(inputs, [answer.name])[answer.name]
            answers += best_classes(
                scores, self._model.job.classes, top, are_probabilities=softened
            )
        return answers

    def save(
        self,
        file: PathLike,
        *,
        inputs: Sequence[str] | None = None,
        outputs: Sequence[str] | None = None,
    ) -> None:
        """Write `.yaml` with `.safetensors` beside it, `.safetensors` alone, or SINGA's `.ckpt`.

        With `inputs` or `outputs`, only the layers between those values are kept.
        """
        model, arrays = self._model, self.weights()
        if inputs or outputs:
            model, old_names = saving.cut(model, self._phase, inputs, outputs)
            arrays = {
                name: arrays[old_names[name]].reshape(parameter.shape)
                for name, parameter in model.parameters.items()
            }
        saving.save(model, arrays, Path(file))

    def module(self) -> torch.nn.Module:
        """The net without its losses and accuracies, with a copy of these weights."""
        module = NetModule(self._graph, self.weights(), self._graph.ends(scores=False))
        return module.to(self._engine.device)

    def _last_values(self, fed: Iterable[Value]) -> list[Value]:
        """The net's results and its scores, without those that the fed values do not settle."""
        graph, fed = self._graph, list(fed)
        ends = list(dict.fromkeys([*graph.ends(scores=False), *graph.ends(scores=True)]))
        return [value for value in ends if not graph.between(fed, [value])[1]] or ends
