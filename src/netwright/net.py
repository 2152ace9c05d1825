"""`netwright.load` and the net that it returns."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from netwright.engine.module import NetModule
from netwright.findings import Finding, InputError, finding, input_error, listing, suggestion, warn
from netwright.infer.backends.choice import start_engine
from netwright.infer.preprocessing import Image, ImageBatch, OnError, Preprocessor, image_outputs
from netwright.infer.runner import Runner
from netwright.io.files import exists
from netwright.model import saving
from netwright.model.opening import (
    Model,
    PathLike,
    Shapes,
    Source,
    Weights,
    open_model,
    unshaped_weights,
)
from netwright.model.subgraph import Subgraph, cut
from netwright.model.weights import InitialWeights, fits
from netwright.spec.graph import Graph, Value
from netwright.spec.types import Array, Arrays, Phase, Shape, shape_text
from netwright.tasks.box_decoding import Detector
from netwright.tasks.boxes import Box, found_boxes
from netwright.tasks.class_scores import Answer, require_class_scores

Images = Image | Iterable[Image]


def load(
    model: Source,
    weights: Weights = None,
    *,
    settings: Mapping[str, Any] | None = None,
    shapes: Shapes | None = None,
    phase: Phase = "test",
    engine: str = "auto",
    device: str | torch.device = "auto",
) -> "Net":
    """Open a net. No data store need exist.

    If nothing gives the shape of an input, the first arrays that are fed to `predict` do.

    Args:
        model: A net or job file of any dialect, a run folder, or a native job as a dict.
        weights: A file, or several of which later ones win; by default those that the model names.
            A layer that they leave out cannot run until `set_weights` supplies it. Without any
            file, the initialisers fill the net.
        settings: Changes to the job, by the keys of `--set`: `{"layers.crop.align": True}`.
        shapes: Of inputs or a data layer's output, by name, in place of the file's.
        phase: `test`, `val` or `train`: which layers the net has, and how dropout and batch norm
            behave.
        engine: `auto`, `tuned`, `reference` or `onnxruntime`.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.
    """
    opener = functools.partial(_open, model, weights, settings, shapes, phase, engine, device)
    try:
        return Net(opener({}))
    except InputError as error:
        if not lacks_shape(error):
            raise
    return Net(opener, functools.partial(unshaped_weights, model, weights))


def lacks_shape(error: InputError) -> bool:
    return all(found.code == "missing-shape" for found in error.findings)


def _open(
    source: Source,
    weights: Weights,
    settings: Mapping[str, Any] | None,
    shapes: Shapes | None,
    phase: Phase,
    engine: str,
    device: str | torch.device,
    fed: Shapes,
) -> Runner:
    model = open_model(source, phase, weights=weights, settings=settings, shapes=shapes, fed=fed)
    start, missing = _partial_start(model, phase)
    return Runner(model, start_engine(start, engine, device, phase), phase, missing)


def _partial_start(model: Model, phase: Phase) -> tuple[InitialWeights, dict[str, Finding]]:
    """Load the weights that there are, and return them with an error for each that is missing.

    Those are only warnings so far, since a caller may want the shapes, or the layers that loaded.
    """
    job = model.job
    absent = [file for file in job.weights if not exists(Path(file))]
    for file in absent:
        warn("missing-file", f"{file} does not exist, and is not loaded", job.at("weights"))
    model.job = job.but(weights=tuple(file for file in job.weights if file not in absent))
    start = InitialWeights.of(model)
    fresh = start.fresh(model.graph(phase).nodes) if job.weights else []
    if absent:
        error = finding("missing-file", f"the weights {absent[0]} do not exist", job.at("weights"))
        return start, {parameter.name: error for parameter in fresh}
    if fresh:
        layers = listing(parameter.layer.name for parameter in fresh)
        warn("missing-weights", f"no file holds the weights of {layers}", job.at())
    return start, start.missing(x for x in fresh if not start.is_defined_by_job(x))


class Net:
    """A net with its weights, as `netwright.load` and `Trainer.net` give it.

    Any number of threads may run it at once. It can be pickled, and a forked child can go on
    using it.
    """

    def __init__(
        self,
        runner: Runner | Callable[[Shapes], Runner],
        unshaped_weights: Callable[[], Arrays | None] | None = None,
    ) -> None:
        """A net whose shapes are not known yet has a function that builds its runner from them."""
        self._source, self._unshaped_weights = runner, unshaped_weights

    @property
    def shapes(self) -> dict[str, Shape]:
        """The shape of every named value, with the file's batch size."""
        return self._runner().graph.shapes

    def weights(self) -> Arrays:
        """Copies of all stored tensors, running statistics too, as `{"conv1.weight": ...}`."""
        try:
            return self._runner().engine.arrays()
        except InputError as error:
            read = self._unshaped_weights
            if not lacks_shape(error) or not read or (arrays := read()) is None:
                raise
            return arrays

    def set_weights(self, arrays: Mapping[str, ArrayLike]) -> None:
        """Replace some or all of `weights()`. If one is refused, none is set."""
        runner = self._runner()
        parameters = runner.model.parameters
        given = {name: np.asarray(array, np.float32) for name, array in arrays.items()}
        for name, array in given.items():
            if name not in parameters:
                message = f"the net has no tensor '{name}'"
                raise input_error("unknown-name", message, fix=suggestion(name, parameters))
            if not fits(array.shape, shape := parameters[name].shape):
                message = f"{name} is {shape_text(shape)}, not {shape_text(array.shape)}"
                raise parameters[name].layer.fault("weights-mismatch", message)
        runner.engine.assign(given)
        runner.missing = {name: x for name, x in runner.missing.items() if name not in given}

    def predict(
        self, inputs: Mapping[str, ArrayLike], outputs: Sequence[str] | None = None
    ) -> Arrays:
        """Run what lies between the fed values and those asked for, by default the net's last.

        The arrays are taken as pre-processed. A feed that is needed gives its next batch.
        """
        runner = self._runner(inputs)
        arrays = runner.checked(inputs)
        values = runner.last_values(arrays) if outputs is None else _named(runner.graph, outputs)
        return dict(zip((value.name for value in values), runner.run(arrays, values), strict=True))

    def infer(
        self,
        images: Images,
        outputs: Sequence[str] | None = None,
        *,
        on_error: OnError | None = None,
    ) -> Arrays:
        """Return the raw outputs by name, with a row for each image: embeddings, landmarks, maps.

        The images and `on_error` are as for `classify`.
        """
        graph = self._runner().graph
        values = image_outputs(graph) if outputs is None else _named(graph, outputs)
        parts: dict[Value, list[Array]] = {value: [] for value in values}
        for batch, arrays in self._run_on_images(images, list(parts), on_error):
            for value, array in zip(parts, arrays, strict=True):
                if array.shape[:1] != batch.values.shape[:1]:
                    message = f"'{value.name}' is {shape_text(array.shape)}, not a row per image"
                    fix = "name other outputs, or use predict"
                    raise input_error("shape-mismatch", message, graph.job.at(), fix=fix)
                parts[value].append(array)
        return {
            value.name: np.concatenate(own or [np.empty((0, *value.shape[1:]), np.float32)])
            for value, own in parts.items()
        }

    def classify(
        self, pictures: Images, top: int = 5, *, on_error: OnError | None = None
    ) -> list[list[Answer]]:
        """For each image its best classes, as `{label, name, score}`.

        An image is a file, or an array of H x W or H x W x 3 in RGB with values up to 255. It is
        resized and normalised as the job states. One that cannot be read raises InputError, unless
        `on_error` is given: that is called with the image and the error, and the image is left
        out of the result.

        A score is a probability where the job shows how to get one, and otherwise the raw value.
        """
        if top < 1:
            raise input_error("bad-value", f"top should be at least 1, but is {top}")
        graph = self._runner().graph
        scores, answers = require_class_scores(graph), []
        for _, (array,) in self._run_on_images(pictures, [scores.value], on_error):
            answers += scores.best(array, graph.job.classes, top)
        return answers

    def detect(
        self, pictures: Images, threshold: float = 0.25, *, on_error: OnError | None = None
    ) -> list[list[Box]]:
        """For each image the boxes that score at least `threshold`, best first.

        They are as `classify`'s answers, with `box`: left, top, right and bottom in its pixels.
        """
        graph = self._runner().graph
        detector, boxes = Detector(graph), []
        for batch, arrays in self._run_on_images(pictures, detector.asked, on_error):
            spans = [
                (frame[2] / width, frame[3] / height)
                for frame, (height, width) in zip(batch.frames, batch.sizes, strict=True)
            ]
            found = detector.rows(arrays, threshold, spans)
            for rows, frame in zip(found, batch.frames, strict=True):
                boxes.append(found_boxes(rows, frame, graph.job.classes))
        return boxes

    def save(
        self,
        file: PathLike,
        *,
        inputs: Sequence[str] | None = None,
        outputs: Sequence[str] | None = None,
        overwrite: bool = False,
        verify: bool = True,
    ) -> None:
        """Write the format of the file's suffix.

        That is `.onnx`; `.yaml`, with `.safetensors` beside it; or weights alone as `.safetensors`,
        `.caffemodel`, `.h5`, `.weights`, `.params` or `.ckpt`. With `inputs` or `outputs`, only the
        layers between those values are kept.

        An existing file is replaced only if it is an earlier output of its kind, or with
        `overwrite`.

        Unless `verify` is false, an ONNX export is first run beside the reference engine. If the
        two differ, TrainingFault names the layer and nothing is written.
        """
        runner, path = self._runner(), Path(file)
        is_whole = not (inputs or outputs)
        saving.require_savable(runner.model.job, path, is_whole=is_whole, overwrite=overwrite)
        if saving.suffix_of(path) == saving.ONNX_SUFFIX:
            from netwright.export.onnx import Export  # onnx is slow to import
            from netwright.export.onnx_verification import write_verified

            subgraph = Subgraph.exported(runner.graph, inputs, outputs)
            runner.require_weights(subgraph.nodes)
            write = write_verified if verify else Export.write
            write(Export(subgraph, self.weights()), path)
        elif inputs or outputs:
            subgraph = Subgraph.of(runner.graph, inputs, outputs)
            runner.require_weights(subgraph.nodes)
            saving.save(*cut(subgraph, self.weights()), path)
        else:
            if saving.suffix_of(path) not in saving.NATIVE_SUFFIXES:
                runner.require_weights(runner.graph.nodes)
            arrays = {n: x for n, x in self.weights().items() if n not in runner.missing}
            saving.save(runner.model, arrays, path)

    def module(self) -> torch.nn.Module:
        """The net without its losses and accuracies, with a copy of these weights."""
        runner = self._runner()
        outputs = runner.graph.ends(scores=False)
        runner.require_weights(runner.graph.between((), outputs)[0])
        return NetModule(runner.graph, self.weights(), outputs).to(runner.engine.device)

    def _runner(self, inputs: Mapping[str, ArrayLike] = {}) -> Runner:
        if isinstance(source := self._source, Runner):
            return source
        self._source = runner = source({name: np.shape(x) for name, x in inputs.items()})
        return runner

    def _run_on_images(
        self, images: Images, outputs: Sequence[Value], on_error: OnError | None
    ) -> Iterator[tuple[ImageBatch, list[Array]]]:
        runner = self._runner()
        preprocessor = Preprocessor(runner.graph, *outputs)
        for batch in preprocessor.batches(images, runner.images_per_batch, on_error):
            yield batch, runner.run({preprocessor.input: batch.values}, outputs)


def _named(graph: Graph, names: Sequence[str]) -> list[Value]:
    return list(map(graph.asked, [names] if isinstance(names, str) else names))
