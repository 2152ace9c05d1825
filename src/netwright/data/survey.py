"""A folder of pictures, looked over for the sake of a new job: its split, size and statistics."""

import random
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from netwright.data.picture_stores import Entry, PictureStore, folder_entries, in_natural_order
from netwright.data.statistics import measure
from netwright.formats.files import require
from netwright.spec.feed import Feed
from netwright.spec.findings import Place, refusal, warn
from netwright.spec.types import Shape

VALIDATION_SHARE = 0.15
VALIDATION_NAMES = ("val", "valid", "validation", "test")
LARGEST_SIDE = 96
"""Unless a size is asked for: a fresh net on two cores has no use for more."""
_SAMPLE = 400


@dataclass(frozen=True)
class Survey:
    classes: list[str]
    train: list[Entry]
    val: list[Entry]
    shape: Shape
    mean: list[float]
    std: list[float]


def survey(folder: Path, size: Shape | None) -> Survey:
    if not require(folder).is_dir():
        raise refusal(
            "bad-value", "it should be a folder with a subfolder per class", Place(folder)
        )
    train, val = _given_split(folder) or _split(folder_entries(folder), folder)
    classes = in_natural_order({entry.label for entry in train})
    if len(classes) < 2:
        message = f"it has only the class '{classes[0]}', and a classifier needs two"
        raise refusal("empty-data", message, Place(folder))

    def store(shape: Shape | None) -> PictureStore:
        feed = Feed(source=str(folder), shape=shape, resize="fill")
        return PictureStore(folder, [*train, *val], feed, classes, {})

    sample = random.Random(0).sample(range(len(train)), min(len(train), _SAMPLE))
    shapes = np.array([np.atleast_3d(x).shape for x in map(store(None).decode, sample)])
    usual = np.median(shapes[:, :2], axis=0)
    height, width = size or map(
        int, np.maximum(usual * min(LARGEST_SIDE / usual.max(), 1), 8).round()
    )
    shape = int(shapes[:, 2].max()), height, width
    _, mean, std = measure(store(shape), sample)
    std = np.maximum(std, 1)
    return Survey(classes, train, val, shape, mean.round(1).tolist(), std.round(1).tolist())


def _given_split(folder: Path) -> tuple[list[Entry], list[Entry]] | None:
    """That of a folder with `train/<class>/`, and perhaps `val/<class>/` or `test/<class>/`."""
    if not any(path.is_dir() for path in folder.glob("train/*")):
        return None
    train = folder_entries(folder / "train")
    for name in VALIDATION_NAMES:
        if (folder / name).is_dir():
            return train, folder_entries(folder / name)
    return _split(train, folder)


def _split(entries: list[Entry], folder: Path) -> tuple[list[Entry], list[Entry]]:
    """The same share of each class."""
    by_class = defaultdict(list)
    for entry in entries:
        by_class[entry.label].append(entry)
    held_out: set[Entry] = set()
    for name, members in by_class.items():
        if len(members) == 1:
            warn("small-class", f"'{name}' has one picture, so none to validate on", Place(folder))
        else:
            count = max(round(VALIDATION_SHARE * len(members)), 1)
            held_out.update(random.Random(0).sample(members, count))
    if not held_out:
        raise refusal("empty-data", "no class has more than one picture", Place(folder))
    return [e for e in entries if e not in held_out], [e for e in entries if e in held_out]
