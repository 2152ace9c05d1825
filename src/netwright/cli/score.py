"""`test` and `predict`."""

from collections.abc import Sequence
from pathlib import Path

from netwright.cli.opening import model_of
from netwright.cli.options import Common
from netwright.cli.output import Output
from netwright.cli.progress import Display, scores_text
from netwright.data.pictures import picture_shape, pictures_in
from netwright.formats.files import require
from netwright.run.evaluation import Evaluator, test_phase
from netwright.run.memory import require_room_for_outputs
from netwright.run.net import Net, start_engine
from netwright.run.pictures import Preparation
from netwright.run.sinks import Sinks
from netwright.run.weights import Start
from netwright.spec.feed import Feed
from netwright.spec.findings import Place, refusal
from netwright.spec.types import shape_text
from netwright.tasks.classes import answer_value


def test(output: Output, job: Path, weights: Sequence[Path] | None, common: Common) -> None:
    model = model_of(job, common, weights)
    graph, start = model.graph(test_phase(model.job)), Start.of(model)
    start.require(start.fresh(graph.nodes))
    require_room_for_outputs(graph)
    engine = start_engine(start, common.engine, common.device)
    with Display(output) as display:
        scores = Evaluator(graph, engine, Sinks(enabled=True)).measure(display)
    output.results.update(scores)
    output.say(f"{graph.phase}  {scores_text(scores) or 'done: the net has nothing to score'}")


def predict(
    output: Output,
    path: Path,
    given: Sequence[Path],
    weights: Sequence[Path] | None,
    top: int,
    common: Common,
) -> None:
    pictures = [picture for file in given for picture in _pictures_at(file)]
    model = model_of(path, common, weights)
    graph, start = model.graph("test"), Start.of(model)
    answer, _ = answer_value(graph)
    start.require(start.fresh(graph.between((), [answer])[0]))
    net = Net(model, start_engine(start, common.engine, common.device), "test")
    results = net.classify(pictures, top)

    output.results.update(results=results, pictures=pictures)
    output.say(f"Pre-processing: {_describe(Preparation(graph, answer).feed)}\n", "dim")
    rows = (
        ("" if rank else str(picture), f"{each['score']:.2%}", str(each["label"]), each["name"])
        for picture, answers in zip(pictures, results, strict=True)
        for rank, each in enumerate(answers)
    )
    output.table(["picture", ">score", ">label", "class"], rows)


def _pictures_at(path: Path) -> list[Path]:
    pictures = pictures_in(path) if require(path).is_dir() else [path]
    if not pictures:
        raise refusal("empty-data", "it holds no pictures", Place(path))
    return pictures


def _describe(feed: Feed) -> str:
    channels, *size = picture_shape(feed.record_shape) or feed.record_shape
    verb = "stretched to" if feed.resize == "stretch" else "scaled and cut to"
    steps = [
        "grey" if channels == 1 else feed.channel_order.upper(),
        f"{verb} {shape_text(tuple(size))}",
        "values from 0 to 255",
        f"minus {feed.mean}" if feed.mean else "",
        f"divided by {feed.std}" if feed.std != 1 else "",
        f"the centre {shape_text(feed.crop)}" if feed.crop else "",
    ]
    return ", ".join(filter(None, steps))
