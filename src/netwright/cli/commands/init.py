"""`init`."""

import json
import math
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from netwright.cli.opening import model_of
from netwright.cli.options import Common, Pictures, picture_size
from netwright.cli.output import Output
from netwright.findings import Place, refusal
from netwright.infer.preprocessing import Preparation, steps_for
from netwright.io.files import exists, write_text
from netwright.model import saving
from netwright.model.opening import Model
from netwright.model.overwriting import require_apart
from netwright.model.weights import Start
from netwright.scaffold.box_survey import box_sizes, has_boxes, survey_boxes
from netwright.scaffold.box_transfer import with_new_heads
from netwright.scaffold.survey import Survey, survey
from netwright.scaffold.transfer import with_new_head
from netwright.spec.document import as_document, validate
from netwright.spec.job import FORMAT_VERSION, Job
from netwright.spec.types import Arrays, Shape, shape_text
from netwright.tasks.boxes import boxes_value

_PICTURES_TO_SEE = 50_000
_DETECTOR_BATCH = 16
_VALUES_AT_ONCE = 1 << 29
"""What the layers' outputs may hold in one pass, 2 GiB. A larger batch is taken in parts."""
_UNLISTABLE = re.compile(r"[\x00-\x1f\\\ud800-\udfff]")
"""A backslash would be read as a slash, and surrogates stand for bytes that are no UTF-8."""
_JOB = """\
netwright: {version}
classes: {classes}

data:
  train: {train}
  val: {val}
  root: {root}
  shape: {shape}
  resize: fill
  decoding: {decoding}
  mean: {mean}
  std: {std}
  batch: {batch}
  # Add `flip: true` if a mirrored picture keeps its class.
  augment: {{shift: {shift}, brightness: 0.1, contrast: 0.1}}

blocks:
  unit:
    - conv: {{filters: $filters, bias: false}}
    - batch_norm
    - relu

layers:
{stages}
  - residual:
      - unit: {{filters: {filters}}}
  - global_pool
  - dense: {count}
  - cross_entropy: {{label_smoothing: 0.1}}

solver:
  optimizer: adamw
  lr: 0.005
  weight_decay: 0.05
  epochs: {epochs}
  warmup: 1 epoch
  schedule: cosine
  validation: {every}
"""


class _Draft(NamedTuple):
    """A job that is ready to be written."""

    job: str | tuple[Job, Arrays]
    """Its text, or itself with the weights to start from."""
    classes: list[str]
    shape: Shape
    train: list[str]
    """The lines of the list."""
    val: list[str]


def init(
    output: Output,
    folder: Path,
    out: Path | None,
    model: Path | None,
    weights: Sequence[Path] | None,
    overwrite: bool,
    pictures: Pictures,
    common: Common,
) -> None:
    for_model = (
        replace(pictures, size=None) != Pictures() or weights or common.settings or common.shape
    )
    if for_model and not model:
        raise refusal("bad-option", "of these options only --size goes without --from MODEL")
    job = out or Path(f"{folder.resolve().name}.yaml")
    train, val, start = (
        job.with_suffix(s) for s in (".train.txt", ".val.txt", ".start.safetensors")
    )
    if not overwrite and (taken := next(filter(exists, (job, train, val, start)), None)):
        fix = "choose another name with --out, or replace it with --overwrite"
        raise refusal("file-exists", "it exists already", Place(taken), fix=fix)

    source = None
    if model:
        require_apart([job, start], [model, *(weights or ())])
        source = Start.of(model_of(model, common, weights, pictures=pictures))
    if source and boxes_value(source.model.graph("test")):
        draft = _detector(source, folder, train, val, pictures.names)
    else:
        draft = _classifier(source, folder, train, val, pictures.size)
    if isinstance(draft.job, str):
        write_text(job, draft.job)
    else:
        tuned, arrays = draft.job
        saving.save(Model(tuned.but(name=job.stem), "train"), arrays, job, weights_file=start)
    for path, lines in ((train, draft.train), (val, draft.val)):
        write_text(path, "".join(f"{line}\n" for line in lines))

    counts = {"train": len(draft.train), "val": len(draft.val)}
    output.results.update(job=job, classes=draft.classes, shape=draft.shape, **counts)
    output.say(
        f"Wrote {job}: {len(draft.classes)} classes of {shape_text(draft.shape)}, "
        f"with {counts['train']:,} pictures to train on and {counts['val']:,} to validate"
    )
    output.suggest(
        (["data", "show", job], "draw the pictures as the net gets them"),
        (["train", job], "train it"),
    )


def _classifier(
    source: Start | None, folder: Path, train: Path, val: Path, size: str | None
) -> _Draft:
    if folder.is_dir() and has_boxes(folder):
        fix = "start from a YOLO model: --from yolov4-tiny.cfg --weights yolov4-tiny.conv.29"
        message = "its pictures have label files with boxes, which only a detector can learn"
        raise refusal("no-boxes", message, Place(folder), fix=fix)
    found = survey(folder, picture_size(size) if size else None)
    labels = {name: label for label, name in enumerate(found.classes)}
    lists = (
        [f"{_listed(Path(entry.path), folder)} {labels[entry.label]}" for entry in part]
        for part in (found.train, found.val)
    )
    if source:
        job, arrays = _fine_tuning(source, found, folder, train, val)
        return _Draft((job, arrays), found.classes, job.data.train[0].record_shape, *lists)
    root = os.path.relpath(folder.resolve(), train.resolve().parent)
    return _Draft(_job_text(found, train, val, root), found.classes, found.shape, *lists)


def _detector(source: Start, folder: Path, train: Path, val: Path, names: Path | None) -> _Draft:
    """The model with new heads, and its own way of preparing and augmenting pictures."""
    old, graph = source.model.job, source.model.graph("train")
    found = survey_boxes(folder, names, old.path_map)
    steps = steps_for(graph, picture := next(v for v in graph.sources if len(v.shape) == 4))
    steps = steps.but(decoding=found.decoding)
    layers, arrays = with_new_heads(source, len(found.classes), box_sizes(found.train, steps))

    own = graph.sources[picture]
    labels = next(value.name for value in graph.sources if value is not picture)
    values = sum(math.prod(value.shape[1:]) for value in graph.makers)
    batch = next((n for n in (_DETECTOR_BATCH, 8, 4) if n * values <= _VALUES_AT_ONCE), 2)
    feed = steps.document() | {"name": picture.name, "label_name": labels, "batch": batch}
    # A mosaic has the boxes of four pictures.
    feed |= {"root": folder.absolute(), "boxes": 4 * found.most_boxes}
    augment = own.augment.document() if own and own.augment else {"flip": True, "jitter": 0.2}
    per_epoch = len(found.train) / _DETECTOR_BATCH
    length = int(round(max(min(100 * per_epoch, 2000), 20 * per_epoch, 600), -2))
    document = {
        "classes": found.classes,
        "data": {
            "train": feed | {"source": train.absolute(), "augment": augment},
            "val": feed | {"source": val.absolute()},
        },
        "layers": [layer.document() for layer in layers],
        "solver": {
            **{"optimizer": "adamw", "lr": 0.001 if source.loaded else 0.003, "weight_decay": 0.05},
            **{"steps": length, "accumulate": _DETECTOR_BATCH // batch, "schedule": "cosine"},
            **{"warmup": 100, "validation": length // 10},
        },
    }
    job = validate(Job, as_document(document, Place("--from")))
    lists = (
        [_listed(store.file(index), folder) for index in range(len(store))]
        for store in (found.train, found.val)
    )
    return _Draft((job, arrays), found.classes, steps.record_shape, *lists)


def _listed(picture: Path, folder: Path) -> str:
    is_within = picture.is_relative_to(root := folder.absolute())
    path = picture.relative_to(root) if is_within else os.path.relpath(picture, root.resolve())
    line = f"./{Path(path).as_posix()}"
    if _UNLISTABLE.search(line):
        message = "a list cannot hold a name with control characters, backslashes or stray bytes"
        raise refusal("bad-record", message, Place(picture), fix="rename it")
    return line


def _job_text(found: Survey, train: Path, val: Path, root: str) -> str:
    """A net that halves the picture until it is small, for as many epochs as make a fair run."""
    side = min(found.shape[1:])
    halvings = max(round(math.log2(side / 6)), 1)
    widths = [max(min(32 << stage, 256) >> (halvings > 2), 16) for stage in range(halvings + 1)]
    stages = "\n  - max_pool\n".join(f"  - unit: {{filters: {width}}}" for width in widths)
    epochs = _epochs(found, _PICTURES_TO_SEE)
    quoted = {
        "classes": found.classes,
        "train": f"./{train.name}",
        "val": f"./{val.name}",
        "root": f"./{Path(root).as_posix()}",
        "shape": found.shape,
        "mean": found.mean,
        "std": found.std,
    }
    return _JOB.format(
        **{key: json.dumps(value, ensure_ascii=False) for key, value in quoted.items()},
        version=FORMAT_VERSION,
        decoding=json.dumps(found.decoding.model_dump(exclude_none=True)).replace('"', ""),
        batch=_batch(found, 64),
        shift=max(side // 16, 1),
        stages=stages,
        filters=widths[-1],
        count=len(found.classes),
        epochs=epochs,
        every=_validation(epochs),
    )


def _fine_tuning(
    source: Start, found: Survey, folder: Path, train: Path, val: Path
) -> tuple[Job, Arrays]:
    """The model with a new head, on pictures that are prepared as its own were."""
    labels, epochs = "label", _epochs(found, _PICTURES_TO_SEE // 4)
    picture, layers, arrays = with_new_head(source, len(found.classes), labels)
    preparation = Preparation(source.model.graph("test"), picture)
    preparation.note_if_unstated()
    feed = preparation.steps.but(decoding=found.decoding).document() | {
        "name": picture.name,
        "root": folder.absolute(),
        "batch": _batch(found, 32),
    }
    solver = {"optimizer": "adamw", "lr": 2e-4, "epochs": epochs, "schedule": "cosine"}
    document = {
        "classes": found.classes,
        "data": {
            phase: feed | {"source": path.absolute()}
            for phase, path in (("train", train), ("val", val))
        },
        "layers": [layer.document() for layer in layers],
        "solver": solver | {"warmup": "1 epoch", "validation": _validation(epochs)},
    }
    return validate(Job, as_document(document, Place("--from"))), arrays


def _epochs(found: Survey, pictures_to_see: int) -> int:
    return min(max(round(pictures_to_see / len(found.train)), 8), 100)


def _batch(found: Survey, most: int) -> int:
    return min(max(len(found.train) // 8, 8), most)


def _validation(epochs: int) -> str:
    return f"{math.ceil(epochs / 10)} epochs" if epochs > 10 else "1 epoch"
