"""The `test` command, which evaluates a net on its test data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from netwright.cli.opening import model_of
from netwright.cli.options import CommonOptions
from netwright.cli.output import Output
from netwright.cli.progress import Display, scores_text
from netwright.cli.results import Result, inline, optional
from netwright.infer.evaluation import evaluate
from netwright.infer.sinks import Sinks
from netwright.model.model import Model
from netwright.model.opening import Source
from netwright.spec.job import Job
from netwright.tasks.base import Measurement
from netwright.tasks.classes import name_of
from netwright.tasks.mean_average_precision import Counts, DetectionMetrics


@dataclass
class EvaluationResult(Result):
    """A net's scores, and for a detector its counts, its classes' figures and COCO's."""

    scores: Mapping[str, float] | None = inline()
    counts: Mapping[str, float] | None = inline()
    classes: list[dict[str, Any]] | None = optional()
    coco: Mapping[str, float | None] | None = optional()


def test(
    output: Output,
    job: Source,
    weights: Sequence[Path] | None,
    common: CommonOptions,
    *,
    overwrite: bool = False,
) -> EvaluationResult:
    """Evaluate a net, and print its scores."""
    model = model_of(job, common, weights)
    measurement = measurement_of(output, model, common, overwrite=overwrite)
    if measurement.precision:
        _print_precision(output, measurement.precision, model.job)
    else:
        output.say(scores_text(measurement.scores) or "Done; the net has nothing to score")
    return result_of(measurement, model.job)


def result_of(measurement: Measurement, job: Job) -> EvaluationResult:
    """Return a measurement in the form of the command's JSON."""
    if not (precision := measurement.precision):
        return EvaluationResult(measurement.scores)
    classes = [
        {"label": label, "name": name_of(label, job.classes), "ap": ap} | counts.metrics()
        for label, ap, counts in precision.classes
    ]
    counts = precision.counts.metrics()
    return EvaluationResult(measurement.scores, counts, classes, precision.coco or None)


def measurement_of(
    output: Output, model: Model, common: CommonOptions, *, overwrite: bool = False
) -> Measurement:
    """Evaluate a model as the options say, and show how far that is."""
    sinks = Sinks(enabled=True, path_map=common.path_map, overwrite=overwrite)
    with Display(output) as display:
        return evaluate(model, common.engine, common.device, sinks, display.show_evaluation)


def _print_precision(output: Output, precision: DetectionMetrics, job: Job) -> None:
    def row(label: str, name: str, ap: float, counts: Counts) -> list[str]:
        figures = counts.metrics()
        shares = (f"{figures[key]:.2%}" for key in ("precision", "recall", "f1", "average_iou"))
        return [label, name, f"{ap:.2%}", *(f"{count:,}" for count in counts[:3]), *shares]

    rows = [
        row(str(c.label), name_of(c.label, job.classes), c.ap, c.counts) for c in precision.classes
    ]
    output.table(
        [">label", "class", ">AP", ">TP", ">FP", ">FN", ">precision", ">recall", ">F1", ">IoU"],
        [*rows, row("", "all", precision.map, precision.counts)],
    )
    rules = job.solver.map
    output.say(f"From TP on, the figures count boxes that score above {rules.threshold:g}.", "dim")
    points = f", from {rules.points} recalls" if rules.points else ""
    output.say(f"\nmAP {precision.map:.2%} at an IoU above {rules.overlap:g}{points}", "bold")
    if coco := {name: x for name, x in precision.coco.items() if x is not None}:
        output.say("COCO: " + "  ".join(f"{name} {x:.2%}" for name, x in coco.items()))
