"""`init`."""

import json
import math
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from netwright.cli.opening import model_of, require_apart
from netwright.cli.options import Common, Pictures, picture_size
from netwright.cli.output import Output
from netwright.data.picture_stores import Entry
from netwright.data.survey import Survey, survey
from netwright.formats.files import exists, write_text
from netwright.run import saving
from netwright.run.model import Model
from netwright.run.pictures import steps_for
from netwright.run.transfer import with_new_head
from netwright.run.weights import Start
from netwright.spec.document import as_document, validate
from netwright.spec.findings import Place, refusal
from netwright.spec.job import FORMAT_VERSION, Job
from netwright.spec.types import Arrays, shape_text

_PICTURES_TO_SEE = 50_000
_JOB = """\
netwright: {version}
classes: {classes}

data:
  train: {train}
  val: {val}
  root: {root}
  shape: {shape}
  resize: fill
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

    found = survey(folder, picture_size(pictures.size) if pictures.size else None)
    lists = {
        path: _list_text(part, found.classes, folder.absolute())
        for path, part in ((train, found.train), (val, found.val))
    }
    if model:
        require_apart([job, start], [model, *(weights or ())])
        source = Start.of(model_of(model, common, weights, pictures=pictures))
        tuned, arrays = _fine_tuning(source, found, folder, train, val)
        saving.save(Model(tuned.but(name=job.stem), "train"), arrays, job, weights_file=start)
        found = replace(found, shape=tuned.data.train[0].record_shape)
    else:
        write_text(
            job,
            _job_text(found, train, val, os.path.relpath(folder.resolve(), job.resolve().parent)),
        )
    for path, text in lists.items():
        write_text(path, text)

    counts = {"train": len(found.train), "val": len(found.val)}
    output.results.update(job=job, classes=found.classes, shape=found.shape, **counts)
    output.say(
        f"Wrote {job}: {len(found.classes)} classes of {shape_text(found.shape)}, "
        f"with {counts['train']:,} pictures to train on and {counts['val']:,} to validate"
    )
    output.suggest((["data", "show", job], "see what the net will"), (["train", job], "train it"))


def _list_text(entries: list[Entry], classes: list[str], root: Path) -> str:
    labels = {name: label for label, name in enumerate(classes)}
    for entry in entries:
        if not entry.path.isprintable():
            message = "a list cannot hold a name with control characters"
            raise refusal("bad-record", message, Place(entry.path), fix="rename it")
    return "".join(
        f"./{Path(entry.path).relative_to(root).as_posix()} {labels[entry.label]}\n"
        for entry in entries
    )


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
    steps = steps_for(source.model.graph("test"), picture)
    feed = steps.document() | {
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
