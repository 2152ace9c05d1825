"""Anchors that suit a set of boxes: k-means with 1 - IoU as the distance, as in YOLOv2."""

import numpy as np

from netwright.spec.types import Array

_MAX_BOXES = 10_000
_RESTARTS = 5
_MAX_ITERATIONS = 100


def fit_anchors(sizes: Array, count: int) -> Array:
    """Return `count` rows of width and height, by rising area, for sizes that are all above 0."""
    random = np.random.default_rng(0)
    sample = random.permutation(sizes.astype(np.float64))[:_MAX_BOXES]
    tries = (_k_means(sample, _initial_anchors(sample, count, random)) for _ in range(_RESTARTS))
    best = max(tries, key=lambda anchors: mean_iou(sample, anchors))
    return best[np.argsort(best.prod(1), kind="stable")]


def mean_iou(sizes: Array, anchors: Array) -> float:
    """Return the mean IoU of each box with its best anchor."""
    return float(_ious(sizes, anchors).max(1).mean())


def _ious(sizes: Array, anchors: Array) -> Array:
    (w, h), (anchor_w, anchor_h) = sizes.T[:, :, None], anchors.T
    shared = np.minimum(w, anchor_w) * np.minimum(h, anchor_h)
    return np.asarray(shared / (w * h + anchor_w * anchor_h - shared))


def _initial_anchors(sizes: Array, count: int, random: np.random.Generator) -> Array:
    """Draw by k-means++: the further a box is from those drawn, the likelier it is next."""
    starts = sizes[random.integers(len(sizes), size=1)]
    while len(starts) < count:
        odds = (1 - _ious(sizes, starts).max(1)) ** 2 + 1e-12
        starts = np.vstack([starts, random.choice(sizes, p=odds / odds.sum())])
    return starts


def _k_means(sizes: Array, anchors: Array) -> Array:
    """Move each anchor to the mean of the boxes that it fits best. One that fits none stays."""
    for _ in range(_MAX_ITERATIONS):
        members = _ious(sizes, anchors).argmax(1) == np.arange(len(anchors))[:, None]
        counts = members.sum(1, keepdims=True)
        before = anchors
        anchors = np.where(counts, members @ sizes / counts.clip(1), anchors)
        if np.array_equal(before, anchors):
            break
    return anchors
