"""Anchors that suit a set of boxes: k-means with 1 - IoU as the distance, as in YOLOv2."""

import numpy as np

from netwright.spec.types import Array

_SAMPLE, _STARTS, _ROUNDS = 10_000, 5, 100


def fit_anchors(sizes: Array, count: int) -> Array:
    """`count` rows of width and height, by rising area, for sizes that are all above 0."""
    random = np.random.default_rng(0)
    sample = random.permutation(sizes.astype(np.float64))[:_SAMPLE]
    tries = (_settled(sample, _spread(sample, count, random)) for _ in range(_STARTS))
    best = max(tries, key=lambda anchors: mean_iou(sample, anchors))
    return best[np.argsort(best.prod(1), kind="stable")]


def mean_iou(sizes: Array, anchors: Array) -> float:
    """The mean intersection over union of each box with its best anchor."""
    return float(_overlaps(sizes, anchors).max(1).mean())


def _overlaps(sizes: Array, anchors: Array) -> Array:
    (w, h), (anchor_w, anchor_h) = sizes.T[:, :, None], anchors.T
    shared = np.minimum(w, anchor_w) * np.minimum(h, anchor_h)
    return np.asarray(shared / (w * h + anchor_w * anchor_h - shared))


def _spread(sizes: Array, count: int, random: np.random.Generator) -> Array:
    """k-means++: a box is the likelier to be the next start, the further it is from the others."""
    starts = sizes[random.integers(len(sizes), size=1)]
    while len(starts) < count:
        odds = (1 - _overlaps(sizes, starts).max(1)) ** 2 + 1e-12
        starts = np.vstack([starts, random.choice(sizes, p=odds / odds.sum())])
    return starts


def _settled(sizes: Array, anchors: Array) -> Array:
    """An anchor that is no box's best stays where it is."""
    for _ in range(_ROUNDS):
        members = _overlaps(sizes, anchors).argmax(1) == np.arange(len(anchors))[:, None]
        counts = members.sum(1, keepdims=True)
        before, anchors = anchors, np.where(counts, members @ sizes / counts.clip(1), anchors)
        if np.array_equal(before, anchors):
            break
    return anchors
