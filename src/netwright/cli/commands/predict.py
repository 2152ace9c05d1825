"""`predict`."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from netwright.cli.opening import model_of
from netwright.cli.options import Answers, Common, Images
from netwright.cli.output import Output
from netwright.data.images.decoding import decode, images_in
from netwright.findings import Faults, InputError, Location, input_error
from netwright.infer.backends.choice import start_engine
from netwright.infer.preprocessing import Image, Preprocessor, image_outputs
from netwright.infer.runner import Runner
from netwright.io.files import require
from netwright.io.progress import tracked
from netwright.model import output_kinds
from netwright.model.overwriting import Destination, require_writable
from netwright.model.weights import InitialWeights
from netwright.net import Net
from netwright.report.drawing import write_boxes
from netwright.spec.data_source import Decoding
from netwright.spec.graph import Graph, Value
from netwright.spec.types import Array
from netwright.tasks.boxes import Box, boxes_value
from netwright.tasks.class_scores import class_scores, is_per_image, require_class_scores

_HEADS = ["image", ">score", ">label", "class"]
_VALUES_SHOWN = 10
_DRAWN_SUFFIX = ".boxes.jpg"


def predict(
    output: Output,
    path: Path,
    given: Sequence[Path],
    weights: Sequence[Path] | None,
    answers: Answers,
    options: Images,
    common: Common,
) -> None:
    files = [image for file in given for image in _images_at(file, answers.out)]
    model = model_of(path, common, weights, images=options)
    graph, start = model.graph("test"), InitialWeights.of(model)
    list_results, values = _task(graph)
    start.require(start.fresh(graph.between((), values)[0]))
    net = Net(Runner(model, start_engine(start, common.engine, common.device, "test"), "test"))
    preprocessor = Preprocessor(graph, *values)
    output.results.update(pictures=files, preprocessing=preprocessor.describe())
    output.say(f"Pre-processing: {preprocessor.describe()}\n", "dim")
    preprocessor.note_if_unstated()

    images = _Images(files, preprocessor.steps.decoding)
    list_results(output, net, images, answers)
    output.results["pictures"] = images.readable
    images.faults.raise_any()


class _Images:
    """The files to predict on. One that cannot be read is set aside, and costs the rest nothing."""

    def __init__(self, files: list[Path], decoding: Decoding | None) -> None:
        self.files, self.decoding, self.faults = files, decoding, Faults()
        self._unreadable: set[object] = set()

    @property
    def readable(self) -> list[Path]:
        return [file for file in self.files if file not in self._unreadable]

    def set_aside(self, file: Image, error: InputError) -> None:
        self._unreadable.add(file)
        self.faults.add(error)


def _task(graph: Graph) -> tuple[Callable[[Output, Net, _Images, Answers], None], list[Value]]:
    """Return the function that lists this net's results, and the values that it reads."""
    if boxes := boxes_value(graph):
        return _list_boxes, [boxes]
    rows = [value for value in image_outputs(graph) if value.shape and not _is_map(value)]
    scores = class_scores(graph)
    classifies = scores and (is_per_image(graph, scores.value) or _is_map(scores.value))
    if rows and not classifies:
        return partial(_list_values, [value.name for value in rows]), rows
    return _list_classes, [require_class_scores(graph).value]


def _is_map(value: Value) -> bool:
    return len(value.shape) > 3 and min(value.shape[-2:]) > 1


def _list_classes(output: Output, net: Net, images: _Images, answers: Answers) -> None:
    found = net.classify(images.files, answers.top, on_error=images.set_aside)
    output.results["results"] = found
    are_shares = all(0 <= each["score"] <= 1 for best in found for each in best)
    form = ".2%" if are_shares else ".4g"
    rows = [
        ["" if rank else str(file), f"{each['score']:{form}}", str(each["label"]), each["name"]]
        for file, best in zip(images.readable, found, strict=True)
        for rank, each in enumerate(best)
    ]
    if rows:
        output.table(_HEADS, rows)


def _list_boxes(output: Output, net: Net, images: _Images, answers: Answers) -> None:
    drawings = _drawings(images.files, answers) if answers.draw else {}
    found = net.detect(images.files, answers.threshold, on_error=images.set_aside)
    output.results["results"] = found
    rows = [
        [
            str(file),
            f"{box['score']:.2%}",
            str(box["label"]),
            box["name"],
            *(f"{x:.0f}" for x in box["box"]),
        ]
        for file, boxes in zip(images.readable, found, strict=True)
        for box in boxes
    ]
    if rows:
        output.table([*_HEADS, ">left", ">top", ">right", ">bottom"], rows)
        output.say(f"\n{len(rows)} box(es) scored at least {answers.threshold:g}")
    elif found:
        output.say(f"No box scored {answers.threshold:g}; a lower --threshold shows more")
    if found and answers.draw:
        _draw(output, images, found, drawings)


def _list_values(names: list[str], output: Output, net: Net, images: _Images, _: Answers) -> None:
    arrays = net.infer(images.files, names, on_error=images.set_aside)
    output.results["results"] = [
        {name: array[index].tolist() for name, array in arrays.items()}
        for index in range(len(images.readable))
    ]
    rows = [
        [str(file), name, _values_text(array[index].ravel())]
        for index, file in enumerate(images.readable)
        for name, array in arrays.items()
    ]
    if rows:
        output.table(["image", "output", "values"], rows)
        output.say(
            "\nThese are the raw outputs, since nothing shows that they are class scores. "
            "If they are, give the classes with --names.",
            "dim",
        )


def _values_text(values: Array) -> str:
    text = " ".join(f"{x:.4g}" for x in values[:_VALUES_SHOWN])
    if len(values) <= _VALUES_SHOWN:
        return text
    return f"{text} ... ({len(values):,} in all; the largest is at {values.argmax()})"


def _images_at(path: Path, out: Path) -> list[Path]:
    """Return a file, or the images in a folder but for the drawings of an earlier run in `out`."""
    if not require(path).is_dir():
        return [path]
    images = [file for file in images_in(path) if not _is_drawing(file, out)]
    if not images:
        raise input_error("empty-data", "it holds no images", Location(path))
    return images


def _is_drawing(file: Path, out: Path) -> bool:
    return file.name.endswith(_DRAWN_SUFFIX) and file.parent.resolve() == out.resolve()


def _drawings(files: Sequence[Path], answers: Answers) -> dict[Path, Path]:
    """Choose and check the file of each image's drawing. Images that share a name are numbered."""
    is_unique = len({file.stem for file in files}) == len(files)
    names = (file.stem if is_unique else f"{i}-{file.stem}" for i, file in enumerate(files, 1))
    paths = [answers.out / f"{name}{_DRAWN_SUFFIX}" for name in names]
    destinations = [Destination(path, output_kinds.IMAGE) for path in paths]
    require_writable(destinations, files, overwrite=answers.overwrite)
    return dict(zip(files, paths, strict=True))


def _draw(
    output: Output, images: _Images, found: list[list[Box]], drawings: dict[Path, Path]
) -> None:
    files = images.readable
    output.results["drawn"] = drawn = [drawings[file] for file in files]
    for file, path, boxes in zip(tracked(files, "drawing"), drawn, found, strict=True):
        marks = ((box["label"], f"{box['name']} {box['score']:.0%}", box["box"]) for box in boxes)
        write_boxes(path, decode(file, images.decoding), marks)
    output.say(
        f"Wrote {drawn[0] if len(drawn) == 1 else f'{len(drawn):,} images in {drawn[0].parent}'}"
    )
