"""Telling segmentation masks by their names and their pixels."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from netwright.data.images.decoding import read_pixels
from netwright.findings import InputError
from netwright.spec.types import Array

_PAIRED_SHARE = 0.9
_COMPARED = 6
_MOST_LABELS = 24
"""A mask has at most this many different values, and a photograph has more."""


def are_paired(images: Sequence[Path], others: Sequence[Path]) -> bool:
    """Whether nearly all of `others` are named after one of the images."""
    return len(_pairs(images, others)) >= _PAIRED_SHARE * len(others)


def are_masks_of(masks: Sequence[Path], images: Sequence[Path]) -> bool:
    """Whether the files pair off by name and size, with few values in one and many in the other."""
    pairs = _pairs(images, masks)
    if len(pairs) < _PAIRED_SHARE * max(len(images), len(masks)):
        return False
    labels = []
    for paths in pairs[:: max(len(pairs) // _COMPARED, 1)]:
        try:
            image, mask = (read_pixels(path).values for path in paths)
        except InputError:  # it is named when the files are looked at
            continue
        labels.append(_count_values(mask))
        if image.shape[:2] != mask.shape[:2]:
            return False
        if not labels[-1] <= _MOST_LABELS < _count_values(image):
            return False
    return max(labels, default=0) > 1


def _pairs(images: Sequence[Path], others: Sequence[Path]) -> list[tuple[Path, Path]]:
    """Match `a.jpg` with `a.png` or `a_mask.png`, and `a_image.jpg` with `a_mask.png`."""
    by_name = {name: image for image in images for name in _names(image)}
    by_name |= {image.stem: image for image in images}
    found = ((next(filter(by_name.__contains__, _names(path)), ""), path) for path in others)
    return [(by_name[name], path) for name, path in found if name]


def _names(path: Path) -> list[str]:
    """Return a file's stem, and that without a word at its end."""
    words = path.stem.replace("-", "_").split("_")
    shorter = words[:-1] if words[-1].isalpha() else []
    return [path.stem, "_".join(shorter)] if shorter else [path.stem]


def _count_values(values: Array) -> int:
    return len(np.unique(values))
