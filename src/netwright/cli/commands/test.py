"""`test`."""

from collections.abc import Sequence
from pathlib import Path

from netwright.cli.opening import model_of
from netwright.cli.options import Common
from netwright.cli.output import Output
from netwright.cli.progress import Display, scores_text
from netwright.infer.backends.choice import start_engine
from netwright.infer.evaluation import Evaluator, Measurement, test_phase
from netwright.infer.sinks import Sinks
from netwright.model.opening import Model, Source
from netwright.model.weights import InitialWeights
from netwright.spec.job import Job
from netwright.tasks.classes import name_of
from netwright.tasks.mean_average_precision import Counts, Precision


def test(
    output: Output,
    job: Source,
    weights: Sequence[Path] | None,
    common: Common,
    *,
    overwrite: bool = False,
) -> None:
    model = model_of(job, common, weights)
    result = measurement_of(output, model, common, overwrite=overwrite)
    record(output, result, model.job)
    if result.precision:
        _print_precision(output, result.precision, model.job)
    else:
        output.say(scores_text(result.scores) or "Done; the net has nothing to score")


def measured(
    output: Output, job: Source, weights: Sequence[Path] | None, common: Common
) -> Measurement:
    return measurement_of(output, model_of(job, common, weights), common)


def measurement_of(
    output: Output, model: Model, common: Common, *, overwrite: bool = False
) -> Measurement:
    graph, start = model.graph(test_phase(model.job)), InitialWeights.of(model)
    start.require(start.fresh(graph.nodes))
    engine = start_engine(start, common.engine, common.device, graph.phase)
    with Display(output) as display:
        sinks = Sinks(enabled=True, moved=common.path_map, overwrite=overwrite)
        return Evaluator(graph, engine, sinks).measure(display.measuring)


def record(output: Output, result: Measurement, job: Job) -> None:
    """For `--json`."""
    output.results.update(result.scores)
    if precision := result.precision:
        classes = [
            {"label": label, "name": name_of(label, job.classes), "ap": ap} | counts.figures()
            for label, ap, counts in precision.classes
        ]
        output.results.update(precision.counts.figures(), classes=classes)
        output.results.update({"coco": precision.coco} if precision.coco else {})


def _print_precision(output: Output, precision: Precision, job: Job) -> None:
    def row(label: str, name: str, ap: float, counts: Counts) -> list[str]:
        figures = counts.figures()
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
