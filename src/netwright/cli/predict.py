"""`predict`."""

from collections.abc import Sequence
from pathlib import Path

from netwright.cli.opening import model_of, require_apart
from netwright.cli.options import Answers, Common, Pictures
from netwright.cli.output import Output
from netwright.data.pictures import decode, pictures_in
from netwright.data.tracking import tracked
from netwright.formats.files import require
from netwright.report.drawing import write_boxes
from netwright.run.engines import start_engine
from netwright.run.net import Net
from netwright.run.pictures import Preparation
from netwright.run.weights import Start
from netwright.spec.findings import Place, refusal
from netwright.tasks.boxes import Box, boxes_value
from netwright.tasks.classes import answer_value


def predict(
    output: Output,
    path: Path,
    given: Sequence[Path],
    weights: Sequence[Path] | None,
    answers: Answers,
    pictures: Pictures,
    common: Common,
) -> None:
    files = [picture for file in given for picture in _pictures_at(file)]
    model = model_of(path, common, weights, pictures=pictures)
    graph, start = model.graph("test"), Start.of(model)
    answer = boxes_value(graph) or answer_value(graph)[0]
    start.require(start.fresh(graph.between((), [answer])[0]))
    net, preparation = (
        Net(model, start_engine(start, common.engine, common.device, "test"), "test"),
        Preparation(graph, answer),
    )
    output.results.update(pictures=files, preprocessing=preparation.describe())
    output.say(f"Pre-processing: {preparation.describe()}\n", "dim")
    preparation.note_if_unstated()

    heads = ["picture", ">score", ">label", "class"]
    if answer is boxes_value(graph):
        found = net.detect(files, answers.threshold)
        rows = [
            [
                str(file),
                f"{box['score']:.2%}",
                str(box["label"]),
                box["name"],
                *(f"{x:.0f}" for x in box["box"]),
            ]
            for file, boxes in zip(files, found, strict=True)
            for box in boxes
        ]
        output.results["results"] = found
        if not rows:
            output.say(f"No box scored {answers.threshold:g}; a lower --threshold shows more")
        else:
            output.table([*heads, ">left", ">top", ">right", ">bottom"], rows)
            output.say(f"\n{len(rows)} box(es) scored at least {answers.threshold:g}")
        if answers.draw:
            _draw(output, files, found, answers.out)
        return
    output.results["results"] = classes = net.classify(files, answers.top)
    rows = [
        ["" if rank else str(file), f"{each['score']:.2%}", str(each["label"]), each["name"]]
        for file, best in zip(files, classes, strict=True)
        for rank, each in enumerate(best)
    ]
    output.table(heads, rows)


def _pictures_at(path: Path) -> list[Path]:
    pictures = pictures_in(path) if require(path).is_dir() else [path]
    if not pictures:
        raise refusal("empty-data", "it holds no pictures", Place(path))
    return pictures


def _draw(output: Output, files: Sequence[Path], found: list[list[Box]], folder: Path) -> None:
    """Pictures that share a name are numbered."""
    is_unique = len({file.stem for file in files}) == len(files)
    names = (file.stem if is_unique else f"{i}-{file.stem}" for i, file in enumerate(files, 1))
    output.results["drawn"] = drawn = [folder / f"{name}.boxes.jpg" for name in names]
    require_apart(drawn, files)
    for file, path, boxes in zip(tracked(files, "drawing"), drawn, found, strict=True):
        marks = ((box["label"], f"{box['name']} {box['score']:.0%}", box["box"]) for box in boxes)
        write_boxes(path, decode(file), marks)
    output.say(f"Wrote {drawn[0] if len(drawn) == 1 else f'{len(drawn):,} pictures in {folder}'}")
