"""`data show`."""

from itertools import chain
from pathlib import Path

from netwright.cli.opening import graph_of, model_of, option_files
from netwright.cli.options import Common
from netwright.cli.output import Output
from netwright.data.images.decoding import image_shape
from netwright.findings import input_error
from netwright.model import input_files, output_kinds
from netwright.model.overwriting import Destination, require_writable
from netwright.report.samples import first_batch, write_first_batch
from netwright.spec.types import Phase, shape_text


def show_data(
    output: Output,
    job: Path,
    out: Path,
    phase: Phase | None,
    count: int,
    common: Common,
    *,
    overwrite: bool,
) -> None:
    graph = graph_of(model_of(job, common, phase=phase), phase)
    read = chain(option_files(common), input_files.all_files(graph.job))
    require_writable([Destination(out, output_kinds.IMAGE)], read, overwrite=overwrite)
    batch = values, labels = first_batch(graph, count)
    data_source, shape = graph.job.data_sources(graph.phase)[0], image_shape(values.shape[1:])
    if shape is None:
        message = f"records of {shape_text(values.shape[1:])} are no grey or colour images"
        raise input_error("shape-mismatch", message, data_source.at("shape"))
    write_first_batch(graph, out, count, batch)
    numbers = [] if labels is None else labels[:count].tolist()
    if data_source.boxes:
        numbers = [[box for box in boxes if any(box)] for boxes in numbers]

    low, high, mean, std = map(float, (values.min(), values.max(), values.mean(), values.std()))
    output.results.update(file=out, labels=numbers, min=low, max=high, mean=mean, std=std)
    output.say(f"Drew {len(values[:count])} images of {shape_text(shape)} in {out}")
    output.say(
        f"The batch's values run from {low:.4g} to {high:.4g}: mean {mean:.4g}, std {std:.4g}"
    )
