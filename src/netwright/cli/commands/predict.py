"""The `predict` command, which lists and draws what a net makes of some images."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from netwright.cli.opening import preprocessing_options
from netwright.cli.options import CommonOptions, ImageOptions, PredictOptions
from netwright.cli.output import Output
from netwright.cli.results import Result, optional
from netwright.data.images.decoding import decode, images_in
from netwright.findings import Faults, InputError, Location, input_error
from netwright.infer.backends.choice import engine_for_images
from netwright.io.files import exists
from netwright.io.progress import tracked
from netwright.model import output_kinds
from netwright.model.opening import Weights
from netwright.model.overwriting import Destination, require_writable
from netwright.net import Net, load, runner_of
from netwright.report.drawing import write_boxes
from netwright.tasks.base import Task
from netwright.tasks.detection import Detection
from netwright.tasks.selection import task_of


@dataclass
class PredictResult(Result):
    pictures: list[Path]
    """The images that could be read."""
    preprocessing: str
    results: list[Any]
    """The task's prediction for each of them."""
    drawn: list[Path] | None = optional()


def predict(
    output: Output,
    model: Path,
    paths: Sequence[Path],
    weights: Sequence[Path] | None,
    answers: PredictOptions,
    images: ImageOptions,
    common: CommonOptions,
) -> PredictResult:
    """Predict on files and folders. An image that cannot be read costs the others nothing."""
    files = [file for path in paths for file in _images_at(path, answers.out)]
    runner = runner_of(load_net(model, weights, common, images, len(files)))
    task = task_of(runner.graph, top=answers.top, threshold=answers.threshold)
    runner.require_weights(runner.graph.nodes_between((), task.outputs)[0])
    preprocessor = runner.preprocessor(task.outputs)
    output.say(f"Pre-processing: {preprocessor.describe()}\n", "dim")
    preprocessor.note_if_unstated()
    drawings = _drawings(files, task.drawing_suffix, answers) if answers.draw else {}

    errors: dict[object, InputError] = {}
    predictions = runner.predict(task, files, on_error=errors.__setitem__)
    files = [file for file in files if file not in errors]
    output.result = result = PredictResult(files, preprocessor.describe(), predictions)
    _print(output, task, files, predictions)

    if drawings and files:
        result.drawn = [drawings[file] for file in files]
        for file, prediction in zip(tracked(files, "drawing"), predictions, strict=True):
            pixels = decode(file, preprocessor.steps.decoding)
            write_boxes(drawings[file], pixels, task.marks(prediction))
        several = f"{len(files):,} images in {answers.out}"
        output.say(f"Wrote {several if len(files) > 1 else result.drawn[0]}")

    faults = Faults()
    for error in errors.values():
        faults.add(error)
    faults.raise_any()
    return result


def load_net(
    model: Path,
    weights: Weights,
    common: CommonOptions,
    images: ImageOptions | None = None,
    count: int | None = None,
) -> Net:
    """Load a net as the options say. No layer of it will run on its initial values.

    `count` is the number of images that the command will predict on, if that is known.
    """
    engine = engine_for_images(common.engine, common.device, count) if count else common.engine
    common.set_threads(needs_pytorch=engine != "onnxruntime")
    return load(
        model,
        weights,
        settings=common.settings,
        shapes=common.shapes,
        engine=engine,
        device=common.device,
        strict=True,
        **vars(preprocessing_options(images or ImageOptions())),
    )


def _print(output: Output, task: Task[Any], files: Sequence[Path], predictions: list[Any]) -> None:
    rows = [
        ["" if index else str(file), *row]
        for file, prediction in zip(files, predictions, strict=True)
        for index, row in enumerate(task.rows(prediction))
    ]
    if rows:
        output.table(["image", *task.columns], rows)
    if files and (footnote := task.footnote(predictions)):
        output.say(f"\n{footnote}" if rows else footnote)


def _images_at(path: Path, out: Path) -> list[Path]:
    """Return a file, or the images in a folder but for the drawings of an earlier run in `out`."""
    if not (exists(path) and path.is_dir()):
        return [path]
    images = [file for file in images_in(path) if not _is_drawing(file, out)]
    if not images:
        raise input_error("empty-data", "it holds no images", Location(path))
    return images


def _is_drawing(file: Path, out: Path) -> bool:
    return file.name.endswith(Detection.drawing_suffix) and file.parent.resolve() == out.resolve()


def _drawings(
    files: Sequence[Path], suffix: str | None, answers: PredictOptions
) -> dict[Path, Path]:
    """Choose and check the file of each image's drawing. Images that share a name are numbered."""
    if suffix is None:
        return {}
    is_unique = len({file.stem for file in files}) == len(files)
    names = (file.stem if is_unique else f"{i}-{file.stem}" for i, file in enumerate(files, 1))
    paths = [answers.out / f"{name}{suffix}" for name in names]
    destinations = [Destination(path, output_kinds.IMAGE) for path in paths]
    require_writable(destinations, files, overwrite=answers.overwrite)
    return dict(zip(files, paths, strict=True))
