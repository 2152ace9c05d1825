"""The `data show` command. It is apart from the other `data` commands since it loads PyTorch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from netwright.cli.opening import graph_of, model_of, option_files
from netwright.cli.options import CommonOptions
from netwright.cli.output import Output
from netwright.cli.results import Result
from netwright.report.batch_preview import write_preview
from netwright.spec.types import Phase, shape_text


@dataclass
class DataShowResult(Result):
    """The sheet that was drawn, its images' labels or boxes, and the batch's statistics."""

    file: Path
    labels: list[Any]
    min: float
    max: float
    mean: float
    std: float


def show_data(
    output: Output,
    job: Path,
    out: Path,
    phase: Phase | None,
    count: int,
    common: CommonOptions,
    *,
    overwrite: bool,
) -> DataShowResult:
    """Draw a job's first batch, and print the range of its values."""
    graph = graph_of(model_of(job, common, phase=phase), phase)
    preview = write_preview(
        graph, out, count, other_inputs=option_files(common), overwrite=overwrite
    )
    values = preview.values
    low, high, mean, std = map(float, (values.min(), values.max(), values.mean(), values.std()))
    output.say(f"Drew {preview.drawn} images of {shape_text(preview.image_shape)} in {out}")
    output.say(
        f"The batch's values run from {low:.4g} to {high:.4g}: mean {mean:.4g}, std {std:.4g}"
    )
    return DataShowResult(out, preview.labels, low, high, mean, std)
