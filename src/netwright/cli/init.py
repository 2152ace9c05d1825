"""`init`."""

import json
import math
import os
from pathlib import Path

from netwright.cli.options import Common
from netwright.cli.output import Output
from netwright.data.picture_stores import Entry
from netwright.data.survey import Survey, survey
from netwright.formats.files import exists, write_text
from netwright.spec.findings import Place, refusal
from netwright.spec.job import FORMAT_VERSION
from netwright.spec.types import shape_text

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
    side: int | None,
    overwrite: bool,
    common: Common,
) -> None:
    if common.changes or common.shape or common.maps:
        message = "--set, --shape and --map change a job that exists: give them to train"
        raise refusal("bad-option", message)
    found, root = survey(folder, side), folder.absolute()
    job = out or Path(f"{folder.resolve().name}.yaml")
    train, val = job.with_suffix(".train.txt"), job.with_suffix(".val.txt")
    texts = {
        train: _list_text(found.train, found.classes, root),
        val: _list_text(found.val, found.classes, root),
        job: _job_text(found, train, val, os.path.relpath(folder.resolve(), job.resolve().parent)),
    }
    if not overwrite and (taken := next(filter(exists, reversed(texts)), None)):
        fix = "choose another name with --out, or replace it with --overwrite"
        raise refusal("file-exists", "it exists already", Place(taken), fix=fix)
    for path, text in texts.items():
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
    epochs = min(max(round(_PICTURES_TO_SEE / len(found.train)), 8), 100)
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
        batch=min(max(len(found.train) // 8, 8), 64),
        shift=max(side // 16, 1),
        stages=stages,
        filters=widths[-1],
        count=len(found.classes),
        epochs=epochs,
        every=f"{math.ceil(epochs / 10)} epochs" if epochs > 10 else "1 epoch",
    )
