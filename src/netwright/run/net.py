"""`netwright.load` and the net that it returns."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike

from netwright.engine.call import Pass
from netwright.engine.engine import Engine
from netwright.engine.module import NetModule
from netwright.formats.files import exists
from netwright.run import saving
from netwright.run.detecting import Detector
from netwright.run.engines import start_engine
from netwright.run.feeding import Feeder, require_indices
from netwright.run.footprint import Footprint
from netwright.run.memory import require_room, samples_that_fit
from netwright.run.model import (
    Model,
    PathLike,
    Shapes,
    Source,
    Weights,
    open_model,
    unshaped_weights,
)
from netwright.run.parts import Part, cut
from netwright.run.pictures import Picture, Preparation
from netwright.run.portions import portion
from netwright.run.weights import Start, fits
from netwright.spec.findings import InputError, listing, refusal, suggestion, warn
from netwright.spec.graph import Graph, Value
from netwright.spec.types import Array, Arrays, Phase, Shape, shape_text
from netwright.tasks.boxes import Box, found_boxes
from netwright.tasks.classes import (
    Answer,
    IndexLimit,
    answer_value,
    best_classes,
    index_limits,
    require_one_answer,
)

_PICTURES_AT_ONCE = 64


def load(
    model: Source,
    weights: Weights = None,
    *,
    shapes: Shapes | None = None,
    phase: Phase = "test",
    engine: str = "auto",
    device: str | torch.device = "auto",
) -> "Net":
    """Open a net. No data store need exist.

    If nothing gives the shape of an input, the first arrays that are fed to `predict` do.

    Args:
        model: A net or job file of any dialect, a run folder, or a native job as a dict.
        weights: A file, or several of which later ones win. Without any, those that the model
            names; the initialisers fill what is left.
        shapes: Of inputs or a data layer's output, by name, in place of the file's.
        phase: `test`, `val` or `train`: which layers the net has, and how dropout and batch norm
            behave.
        engine: `auto`, `tuned`, `reference` or `onnxruntime`.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.
    """

    def opened(fed: Shapes) -> tuple[Model, Engine]:
        shaped = open_model(model, phase, weights=weights, shapes=shapes, fed=fed)
        start = _forgiving_start(shaped, phase)
        return start.model, start_engine(start, engine, device, phase)

    try:
        return Net(*opened({}), phase)
    except InputError as error:
        if not lacks_shape(error):
            raise
    unshaped = functools.partial(unshaped_weights, model, weights)
    return ShapelessNet(opened, unshaped, phase)


def lacks_shape(error: InputError) -> bool:
    return all(found.code == "missing-shape" for found in error.findings)


def _forgiving_start(model: Model, phase: Phase) -> Start:
    """It warns of what the commands refuse: absent files, and layers without weights."""
    job = model.job
    for file in job.weights:
        if not exists(Path(file)):
            warn("missing-file", f"{file} does not exist, and is not loaded", job.at("weights"))
    model.job = job.but(weights=tuple(file for file in job.weights if exists(Path(file))))
    start = Start.of(model)
    if start.loaded and (fresh := start.fresh(model.graph(phase).nodes)):
        layers = listing(parameter.layer.name for parameter in fresh)
        warn("missing-weights", f"no file holds the weights of {layers}", job.at())
    return start


class _Question(NamedTuple):
    """What was worked out for the last shapes that were fed and the values that were asked for."""

    key: object
    limits: dict[Value, IndexLimit]
    portion: int | None


class Net:
    """A net with its weights, as `netwright.load` and `Trainer.net` give it."""

    _question: _Question | None = None

    def __init__(self, model: Model, engine: Engine, phase: Phase) -> None:
        self._model, self._engine, self._phase = model, engine, phase
        self._position = self._passes = 0

    @property
    def _graph(self) -> Graph:
        return self._model.graph(self._phase)

    @functools.cached_property
    def _feeder(self) -> Feeder:
        return Feeder(self._graph, self._engine)

    @functools.cached_property
    def _ends(self) -> list[Value]:
        graph = self._graph
        scores = (value for value in graph.ends(scores=True) if graph.makers[value].is_score)
        return list(dict.fromkeys([*graph.ends(scores=False), *scores]))

    @functools.cached_property
    def _pictures_at_once(self) -> int:
        footprint = Footprint(
            self._graph, self._graph.between((), self._graph.ends(scores=False))[0]
        )
        require_room(footprint, self._engine.device, 1)
        return max(min(samples_that_fit(footprint, self._engine.device), _PICTURES_AT_ONCE), 1)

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
        arrays, names = (
            self._feeder.given(inputs),
            [outputs] if isinstance(outputs, str) else outputs,
        )
        asked = self._last_values(arrays) if names is None else list(map(self._graph.asked, names))
        return dict(zip((value.name for value in asked), self._run(arrays, asked), strict=True))

    def classify(self, pictures: Picture | Iterable[Picture], top: int = 5) -> list[list[Answer]]:
        """For each picture its best classes, as `{label, name, score}`.

        A picture is a file, or an array of H x W or H x W x 3 in RGB with values up to 255. It is
        resized and normalised as the job states.
        """
        if top < 1:
            raise refusal("bad-value", f"top should be at least 1, but is {top}")
        answer, softened = answer_value(self._graph)
        require_one_answer(self._graph, answer)
        prepare, names, answers = Preparation(self._graph, answer), self._model.job.classes, []
        for batch in prepare.batches(pictures, self._pictures_at_once):
            (scores,) = self._run({prepare.input: prepare(batch)}, [answer])
            answers += best_classes(scores, names, top, are_probabilities=softened)
        return answers

    def detect(
        self, pictures: Picture | Iterable[Picture], threshold: float = 0.25
    ) -> list[list[Box]]:
        """For each picture the boxes that score at least `threshold`, best first.

        They are as `classify`'s answers, with `box`: left, top, right and bottom in its pixels.
        """
        detector, names, boxes = Detector(self._graph), self._model.job.classes, []
        prepare = Preparation(self._graph, detector.answer)
        for batch in prepare.batches(pictures, self._pictures_at_once):
            frames = list(map(prepare.frame, batch))
            spans = [
                (f[2] / x.shape[1], f[3] / x.shape[0]) for f, x in zip(frames, batch, strict=True)
            ]
            arrays = self._run({prepare.input: prepare(batch)}, detector.asked)
            for rows, frame in zip(detector.rows(arrays, threshold, spans), frames, strict=True):
                boxes.append(found_boxes(rows, frame, names))
        return boxes

    def save(
        self,
        file: PathLike,
        *,
        inputs: Sequence[str] | None = None,
        outputs: Sequence[str] | None = None,
    ) -> None:
        """Write the format of the file's suffix.

        That is `.onnx`; `.yaml`, with `.safetensors` beside it; or weights alone as `.safetensors`,
        `.caffemodel`, `.h5`, `.weights`, `.params` or `.ckpt`. With `inputs` or `outputs`, only the
        layers between those values are kept.
        """
        path, arrays = Path(file), self.weights()
        if saving.suffix_of(path) == saving.ONNX_SUFFIX:
            from netwright.run.exporting import Export  # onnx is slow to import

            Export(Part.exported(self._graph, inputs, outputs), arrays).write(path)
        elif inputs or outputs:
            saving.save(*cut(Part.of(self._graph, inputs, outputs), arrays), path)
        else:
            saving.save(self._model, arrays, path)

    def module(self) -> torch.nn.Module:
        """The net without its losses and accuracies, with a copy of these weights."""
        module = NetModule(self._graph, self.weights(), self._graph.ends(scores=False))
        return module.to(self._engine.device)

    def _run(self, arrays: Mapping[Value, Array], asked: Sequence[Value]) -> list[Array]:
        graph, feeder = self._graph, self._feeder
        nodes, sources = graph.between(arrays, asked)
        shapes = {value: array.shape for value, array in arrays.items()}
        key = *shapes.items(), *asked
        if not self._question or self._question.key != key:
            found = graph.check_shapes(nodes, shapes)
            may_cut = self._engine.own_kernels and self._phase != "train" and not sources
            size = portion(nodes, found) if may_cut else None
            footprint = Footprint(graph, nodes, found)
            require_room(footprint, self._engine.device, size and min(size, footprint.batch))
            self._question = _Question(key, index_limits(nodes, shapes), size)
        require_indices(arrays, self._question.limits)

        taken = feeder.take(sources, self._position)
        self._position += feeder.batch if sources else 0
        during = Pass(self._phase == "train", graph.job.solver.seed, self._passes)
        self._passes += 1

        def run(part: Mapping[Value, Array]) -> list[Array]:
            fed = {value: self._engine.tensor(array) for value, array in part.items()} | taken
            return self._engine.results(graph, fed, asked, during)

        size, batch = (
            self._question.portion,
            max((len(x) for x in arrays.values() if x.ndim), default=0),
        )
        if size is None or size >= batch:
            return run(arrays)
        parts = ({v: x[i : i + size] for v, x in arrays.items()} for i in range(0, batch, size))
        return list(map(np.concatenate, zip(*map(run, parts), strict=True)))

    def _last_values(self, fed: Iterable[Value]) -> list[Value]:
        """The net's results and its scores, without those that the fed values do not settle."""
        graph, fed = self._graph, list(fed)
        ends = self._ends
        return [value for value in ends if not graph.between(fed, [value])[1]] or ends


class ShapelessNet(Net):
    """A net that is built when it is first used. Only `predict` can supply the missing shapes."""

    def __init__(
        self,
        opened: Callable[[Shapes], tuple[Model, Engine]],
        unshaped: Callable[[], Arrays | None],
        phase: Phase,
    ) -> None:
        self._opened, self._unshaped, self._phase = opened, unshaped, phase
        self._position = self._passes = 0

    def weights(self) -> Arrays:
        try:
            return super().weights()
        except InputError as error:
            if not lacks_shape(error) or (arrays := self._unshaped()) is None:
                raise
            return arrays

    def predict(
        self, inputs: Mapping[str, ArrayLike], outputs: Sequence[str] | None = None
    ) -> Arrays:
        if "_model" not in vars(self):
            self._model, self._engine = self._opened({n: np.shape(x) for n, x in inputs.items()})
        return super().predict(inputs, outputs)

    def __getattr__(self, name: str) -> object:
        if name not in ("_model", "_engine"):
            raise AttributeError(name)
        self._model, self._engine = self._opened({})
        return getattr(self, name)
