"""`data show`."""

from pathlib import Path

from netwright.cli.opening import graph_of, model_of
from netwright.cli.options import Common
from netwright.cli.output import Output
from netwright.data.pictures import picture_shape
from netwright.report.sheet import write_sheet
from netwright.run.samples import first_batch
from netwright.spec.findings import refusal
from netwright.spec.types import Phase, shape_text


def show_data(
    output: Output, job: Path, out: Path, phase: Phase | None, count: int, common: Common
) -> None:
    graph = graph_of(model_of(job, common, phase=phase), phase)
    values, labels = first_batch(graph)
    feed, names = graph.job.feeds(graph.phase)[0], dict(enumerate(graph.job.classes))
    if (shape := picture_shape(values.shape[1:])) is None:
        message = f"records of {shape_text(values.shape[1:])} are no grey or colour pictures"
        raise refusal("shape-mismatch", message, feed.at("shape"))
    pictures = values[:count].reshape(-1, *shape)
    numbers = [] if labels is None else labels[:count].tolist()
    captions = [f"{label:g} {names.get(label, '')}" for label in numbers]
    write_sheet(out, pictures[:, ::-1] if feed.channel_order == "bgr" else pictures, captions)

    low, high, mean, std = map(float, (values.min(), values.max(), values.mean(), values.std()))
    output.results.update(file=out, labels=numbers, min=low, max=high, mean=mean, std=std)
    output.say(f"Drew {len(pictures)} pictures of {shape_text(shape)} in {out}")
    output.say(
        f"The batch's values run from {low:.4g} to {high:.4g}: mean {mean:.4g}, std {std:.4g}"
    )
