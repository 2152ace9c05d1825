"""`darknet`: its flags as settings, and the commands that measure, with the lines scripts read."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from netwright.cli.commands.test import measurement_of, record
from netwright.cli.opening import model_of
from netwright.cli.options import Common
from netwright.cli.originals.darknet_commands import DetectorFlags, Flags
from netwright.cli.output import Output, plain
from netwright.data.datasets.boxes import NO_BOXES
from netwright.data.datasets.images import bare_entries
from netwright.findings import Location, input_error, note
from netwright.formats.darknet import data_file
from netwright.infer.evaluation import Measurement
from netwright.io.files import require, write_text
from netwright.model.opening import Model
from netwright.scaffold.box_survey import open_boxes, require_boxes
from netwright.spec.graph import Graph
from netwright.spec.job import Job
from netwright.tasks.anchors import fit_anchors, mean_iou
from netwright.tasks.boxes import boxes_value
from netwright.tasks.classes import name_of
from netwright.tasks.mean_average_precision import Precision

_LARGEST_GRID = 32
"""A width up to this is taken for that of a [region]'s grid, whose anchors need decimals."""


def line(text: str, end: str = "\n") -> None:
    """Past the console, which would turn Darknet's tabs into blanks."""
    print(plain(text), end=end, flush=True)


def with_flags(common: Common, data: Path, flags: Flags) -> Common:
    """The common options that say what the flags do. Those that are given outright win."""
    if common.data:
        raise input_error("bad-option", "the .data file is the first argument", Location("--data"))
    for name in ("show", "show_imgs", "mjpeg_port", "chart"):
        if getattr(flags, name):
            message = "no window opens; see `netwright data show` and the run's report.html"
            note("no-effect", message, Location(f"-{name}"))
    changes, device = [], common.device
    if flags.nogpu or (flags.gpu or 0) < 0:
        device = "cpu" if device == "auto" else device
    elif gpus := flags.gpus or ("" if flags.gpu is None else str(flags.gpu)):
        if not all(map(str.isdecimal, numbers := gpus.split(","))):
            raise input_error(
                "bad-option", f"expected numbers as in 0,1, not '{gpus}'", Location("-gpus")
            )
        changes += [f"cluster.gpus=[{gpus}]", f"cluster.workers={len(numbers)}"]
    if isinstance(flags, DetectorFlags):
        rules = {"overlap": flags.iou_thresh, "points": flags.points, "threshold": flags.thresh}
        changes += [f"solver.map.{name}={value}" for name, value in rules.items()]
    return replace(common, data=data, device=device, changes=[*changes, *(common.changes or ())])


def require_family(graph: Graph, flags: Flags) -> None:
    """Refuse a classifier's cfg in a detector's command, and the other way round."""
    is_detector, location = boxes_value(graph) is not None, Location(graph.job.at().file)
    if isinstance(flags, DetectorFlags) and not is_detector:
        fix = "use `netwright darknet classifier`"
        raise input_error("no-boxes", "the net has no layer that gives boxes", location, fix=fix)
    if is_detector and not isinstance(flags, DetectorFlags):
        fix = "use `netwright darknet detector`"
        raise input_error(
            "no-classes", "the net gives boxes, not a score per class", location, fix=fix
        )


def trained(cfg: Path, weights: Path, flags: Flags, common: Common) -> Model:
    model = model_of(cfg, common, [weights])
    require_family(model.graph("test"), flags)
    return model


def measure_map(
    output: Output, data: Path, cfg: Path, weights: Path, flags: Flags, common: Common
) -> None:
    model, result = _measured(output, data, cfg, weights, flags, common)
    assert result.precision
    print_precision(result.precision, model.job)


def measure_accuracy(
    output: Output, data: Path, cfg: Path, weights: Path, flags: Flags, common: Common
) -> None:
    _, result = _measured(output, data, cfg, weights, flags, common)
    print_accuracy(result)


def _measured(
    output: Output, data: Path, cfg: Path, weights: Path, flags: Flags, common: Common
) -> tuple[Model, Measurement]:
    common = with_flags(common, data, flags)
    model = trained(cfg, weights, flags, common)
    if not model.job.data_sources("test")[0].source:
        raise input_error(
            "missing-data", "it names no list to measure on", Location(data), fix="add valid="
        )
    result = measurement_of(output, model, common)
    record(output, result, model.job)
    return model, result


def print_precision(precision: Precision, job: Job) -> None:
    rules, total = job.solver.map, precision.counts
    line(f"\n detections_count = {precision.boxes}, unique_truth_count = {total.tp + total.fn} ")
    for label, ap, (tp, fp, *_) in precision.classes:
        name = name_of(label, job.classes)
        line(f"class_id = {label}, name = {name}, ap = {ap:.2%}   \t (TP = {tp}, FP = {fp}) ")
    start, figures = f" for conf_thresh = {rules.threshold:.2f},", total.figures()
    line(
        f"\n{start} precision = {figures['precision']:.2f}, recall = {figures['recall']:.2f}, "
        f"F1-score = {figures['f1']:.2f} \n"
        f"{start} TP = {total.tp}, FP = {total.fp}, FN = {total.fn}, "
        f"average IoU = {100 * figures['average_iou']:.2f} % "
    )
    whole = "Area-Under-Curve for each unique Recall"
    method = f"{rules.points} Recall-points" if rules.points else whole
    line(
        f"\n IoU threshold = {100 * rules.overlap:2.0f} %, used {method} \n"
        f" mean average precision (mAP@{rules.overlap:.2f}) = {precision.map:f}, "
        f"or {100 * precision.map:.2f} % "
    )


def top_k(result: Measurement) -> tuple[int, float]:
    """The widest accuracy that was measured: its k, and its value."""
    wider = {int(n[3:]): x for n, x in result.scores.items() if n[:3] == "top" and n[3:].isdigit()}
    return max(wider.items(), default=(1, result.scores["accuracy"]))


def print_accuracy(result: Measurement) -> None:
    """The last of the lines that Darknet prints, one for each image."""
    top, share = top_k(result)
    line(f"{result.records - 1}: top 1: {result.scores['accuracy']:f}, top {top}: {share:f}")


def calc_anchors(
    output: Output, data: Path, count: int, width: int, height: int, common: Common
) -> None:
    stated = data_file.read(data, common.path_map)
    if not stated.train:
        raise input_error("missing-data", "it names no list to train on", Location(data))
    listed = require(Path(stated.train), Location(data))
    dataset = open_boxes(listed, bare_entries(listed), common.path_map)
    truths = np.concatenate([NO_BOXES, *map(dataset.truths, range(len(dataset)))])
    truths = require_boxes(truths[(truths[:, 2:4] > 0).all(1) & (truths[:, 4] >= 0)], listed)
    sizes = truths[:, 2:4] * (width, height)
    anchors = fit_anchors(sizes, count)
    counts = np.bincount(truths[:, 4].astype(int), minlength=stated.classes or 0).tolist()
    overlap, form = mean_iou(sizes, anchors), "3.0f" if width > _LARGEST_GRID else ".4f"
    pairs = ", ".join(f"{w:{form}},{h:{form}}" for w, h in anchors.tolist())
    counters = f"counters_per_class = {', '.join(map(str, counts))}"
    write_text(Path("anchors.txt"), pairs)
    write_text(Path("counters_per_class.txt"), counters)
    output.results.update(anchors=anchors.tolist(), average_iou=overlap, counters_per_class=counts)
    line(f" num_of_clusters = {count}, width = {width}, height = {height} \n\n{counters}")
    line(f"\n avg IoU = {100 * overlap:.2f} % \n\nSaving anchors to the file: anchors.txt ")
    line(f"anchors = {pairs}")
