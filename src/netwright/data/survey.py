"""A folder of pictures, looked over for the sake of a new job: its split, size and statistics."""

import random
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from netwright.data import pictures
from netwright.data.faults import collapsed
from netwright.data.picture_stores import Entry, PictureStore, folder_entries, in_natural_order
from netwright.data.statistics import measure
from netwright.data.tracking import tracked
from netwright.formats.files import require
from netwright.spec.feed import Feed
from netwright.spec.findings import Faults, InputError, Place, refusal, warn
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
    train, val = _given_split(folder) or _split(_sound_entries(folder), folder)
    classes = in_natural_order({entry.label for entry in train})
    if len(classes) < 2:
        message = f"it has only the class '{classes[0]}', and a classifier needs two"
        raise refusal("empty-data", message, Place(folder))

    def store(shape: Shape | None) -> PictureStore:
        feed = Feed(source=str(folder), shape=shape, resize="fill")
        return PictureStore(folder, [*train, *val], feed, classes, {})

    sample = random.Random(0).sample(range(len(train)), min(len(train), _SAMPLE))
    decoded = map(store(None).decode, tracked(sample, "finding the usual size"))
    shapes = np.array([np.atleast_3d(picture).shape for picture in decoded])
    usual = np.median(shapes[:, :2], axis=0)
    height, width = size or map(
        int, np.maximum(usual * min(LARGEST_SIDE / usual.max(), 1), 8).round()
    )
    shape = int(shapes[:, 2].max()), height, width
    _, mean, std = measure(store(shape), tracked(sample, "finding the mean"))
    std = np.maximum(std, 1)
    return Survey(classes, train, val, shape, mean.round(1).tolist(), std.round(1).tolist())


def _given_split(folder: Path) -> tuple[list[Entry], list[Entry]] | None:
    """That of a folder with `train/<class>/`, and perhaps `val/<class>/` or `test/<class>/`."""
    if not any(path.is_dir() for path in folder.glob("train/*")):
        return None
    train = _sound_entries(folder / "train")
    for name in VALIDATION_NAMES:
        if (folder / name).is_dir():
            return train, _sound_entries(folder / name)
    return _split(train, folder)


def _sound_entries(folder: Path) -> list[Entry]:
    """Without the files that a download or a copy has spoilt."""
    faults, kept = Faults(), []
    for entry in tracked(folder_entries(folder), "looking at the files"):
        with faults.gathering():
            if not (pictures.ends_well(file := Path(entry.path)) and _has_decoder(file)):
                pictures.decode(file)
            kept.append(entry)
    if not kept:
        raise InputError(*collapsed(faults.found))
    for found in collapsed(faults.found):
        warn(found.code, f"it is left out: {found.message}", Place(found.file))
    return kept


def _has_decoder(file: Path) -> bool:
    """OpenCV tells by the first bytes. A name that is not UTF-8 would crash it."""
    return str(file).isprintable() and cv2.haveImageReader(str(file))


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
