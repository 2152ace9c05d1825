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
from netwright.cli.options import Common, Images, image_size
from netwright.cli.output import Output
from netwright.findings import Location, input_error
from netwright.infer.preprocessing import Preprocessor, steps_for
from netwright.io.files import exists, write_text
from netwright.model import saving
from netwright.model.opening import Model
from netwright.model.overwriting import require_apart
from netwright.model.weights import InitialWeights
from netwright.scaffold.box_survey import box_sizes, has_boxes, survey_boxes
from netwright.scaffold.box_transfer import with_new_heads
from netwright.scaffold.survey import Survey, survey
from netwright.scaffold.transfer import with_new_head
from netwright.spec.document import as_document, validate
from netwright.spec.job import FORMAT_VERSION, Job
from netwright.spec.types import Arrays, Shape, shape_text
from netwright.tasks.boxes import boxes_value

_IMAGES_TO_SEE = 50_000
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
  # Add `flip: true` if a mirrored image keeps its class.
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
    images: Images,
    common: Common,
) -> None:
    for_model = replace(images, size=None) != Images() or weights or common.settings or common.shape
    if for_model and not model:
        raise input_error("bad-option", "of these options only --size goes without --from MODEL")
    job = out or Path(f"{folder.resolve().name}.yaml")
    train, val, start = (
        job.with_suffix(s) for s in (".train.txt", ".val.txt", ".start.safetensors")
    )
    if not overwrite and (taken := next(filter(exists, (job, train, val, start)), None)):
        fix = "choose another name with --out, or replace it with --overwrite"
        raise input_error("file-exists", "it exists already", Location(taken), fix=fix)

    source = None
    if model:
        require_apart([job, start], [model, *(weights or ())])
        source = InitialWeights.of(model_of(model, common, weights, images=images))
    if source and boxes_value(source.model.graph("test")):
        draft = _detector(source, folder, train, val, images.names)
    else:
        draft = _classifier(source, folder, train, val, images.size)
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
        f"with {counts['train']:,} images to train on and {counts['val']:,} to validate"
    )
    output.suggest(
        (["data", "show", job], "draw the images as the net gets them"),
        (["train", job], "train it"),
    )


def _classifier(
    source: InitialWeights | None, folder: Path, train: Path, val: Path, size: str | None
) -> _Draft:
    if folder.is_dir() and has_boxes(folder):
        fix = "start from a YOLO model: --from yolov4-tiny.cfg --weights yolov4-tiny.conv.29"
        message = "its images have label files with boxes, which only a detector can learn"
        raise input_error("no-boxes", message, Location(folder), fix=fix)
    found = survey(folder, image_size(size) if size else None)
    labels = {name: label for label, name in enumerate(found.classes)}
    lists = (
        [f"{_listed(Path(entry.path), folder)} {labels[entry.label]}" for entry in part]
        for part in (found.train, found.val)
    )
    if source:
        job, arrays = _fine_tuning(source, found, folder, train, val)
        return _Draft((job, arrays), found.classes, job.data.train[0].sample_shape, *lists)
    root = os.path.relpath(folder.resolve(), train.resolve().parent)
    return _Draft(_job_text(found, train, val, root), found.classes, found.shape, *lists)


def _detector(
    source: InitialWeights, folder: Path, train: Path, val: Path, names: Path | None
) -> _Draft:
    """The model with new heads, and its own way of preparing and augmenting images."""
    old, graph = source.model.job, source.model.graph("train")
    found = survey_boxes(folder, names, old.path_map)
    steps = steps_for(graph, image := next(v for v in graph.sources if len(v.shape) == 4))
    steps = steps.but(decoding=found.decoding)
    layers, arrays = with_new_heads(source, len(found.classes), box_sizes(found.train, steps))

    own = graph.sources[image]
    labels = next(value.name for value in graph.sources if value is not image)
    values = sum(math.prod(value.shape[1:]) for value in graph.producers)
    batch = next((n for n in (_DETECTOR_BATCH, 8, 4) if n * values <= _VALUES_AT_ONCE), 2)
    data_source = steps.document() | {"name": image.name, "label_name": labels, "batch": batch}
    # A mosaic has the boxes of four images.
    data_source |= {"root": folder.absolute(), "boxes": 4 * found.most_boxes}
    augment = own.augment.document() if own and own.augment else {"flip": True, "jitter": 0.2}
    per_epoch = len(found.train) / _DETECTOR_BATCH
    length = int(round(max(min(100 * per_epoch, 2000), 20 * per_epoch, 600), -2))
    document = {
        "classes": found.classes,
        "data": {
            "train": data_source | {"source": train.absolute(), "augment": augment},
            "val": data_source | {"source": val.absolute()},
        },
        "layers": [layer.document() for layer in layers],
        "solver": {
            **{"optimizer": "adamw", "lr": 0.001 if source.loaded else 0.003, "weight_decay": 0.05},
            **{"steps": length, "accumulate": _DETECTOR_BATCH // batch, "schedule": "cosine"},
            **{"warmup": 100, "validation": length // 10},
        },
    }
    job = validate(Job, as_document(document, Location("--from")))
    lists = (
        [_listed(dataset.file(index), folder) for index in range(len(dataset))]
        for dataset in (found.train, found.val)
    )
    return _Draft((job, arrays), found.classes, steps.sample_shape, *lists)


def _listed(image: Path, folder: Path) -> str:
    is_within = image.is_relative_to(root := folder.absolute())
    path = image.relative_to(root) if is_within else os.path.relpath(image, root.resolve())
    line = f"./{Path(path).as_posix()}"
    if _UNLISTABLE.search(line):
        message = "a list cannot hold a name with control characters, backslashes or stray bytes"
        raise input_error("bad-record", message, Location(image), fix="rename it")
    return line


def _job_text(found: Survey, train: Path, val: Path, root: str) -> str:
    """A net that halves the image until it is small, for as many epochs as make a fair run."""
    side = min(found.shape[1:])
    halvings = max(round(math.log2(side / 6)), 1)
    widths = [max(min(32 << stage, 256) >> (halvings > 2), 16) for stage in range(halvings + 1)]
    stages = "\n  - max_pool\n".join(f"  - unit: {{filters: {width}}}" for width in widths)
    epochs = _epochs(found, _IMAGES_TO_SEE)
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
    source: InitialWeights, found: Survey, folder: Path, train: Path, val: Path
) -> tuple[Job, Arrays]:
    """The model with a new head, on images that are prepared as its own were."""
    labels, epochs = "label", _epochs(found, _IMAGES_TO_SEE // 4)
    image, layers, arrays = with_new_head(source, len(found.classes), labels)
    preprocessor = Preprocessor(source.model.graph("test"), image)
    preprocessor.note_if_unstated()
    data_source = preprocessor.steps.but(decoding=found.decoding).document() | {
        "name": image.name,
        "root": folder.absolute(),
        "batch": _batch(found, 32),
    }
    solver = {"optimizer": "adamw", "lr": 2e-4, "epochs": epochs, "schedule": "cosine"}
    document = {
        "classes": found.classes,
        "data": {
            phase: data_source | {"source": path.absolute()}
            for phase, path in (("train", train), ("val", val))
        },
        "layers": [layer.document() for layer in layers],
        "solver": solver | {"warmup": "1 epoch", "validation": _validation(epochs)},
    }
    return validate(Job, as_document(document, Location("--from"))), arrays


def _epochs(found: Survey, images_to_see: int) -> int:
    return min(max(round(images_to_see / len(found.train)), 8), 100)


def _batch(found: Survey, most: int) -> int:
    return min(max(len(found.train) // 8, 8), most)


def _validation(epochs: int) -> str:
    return f"{math.ceil(epochs / 10)} epochs" if epochs > 10 else "1 epoch"
