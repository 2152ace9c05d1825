"""Filling in what a job leaves to its data: the shape of the records and the class names."""

import functools
from collections.abc import Callable
from pathlib import Path

from netwright.data.datasets import named
from netwright.data.datasets.base import Store
from netwright.data.datasets.images import PictureStore, list_entries
from netwright.data.datasets.sources import format_of, no_source, open_store
from netwright.data.images.statistics import read_values
from netwright.findings import Finding, note, refusal
from netwright.io.files import exists
from netwright.io.paths import DATASET_PREFIX
from netwright.spec.document import validate
from netwright.spec.feed import Feed
from netwright.spec.job import Job
from netwright.spec.types import Shape

_SAMPLED_LINES = 500


def with_facts_of_data(job: Job) -> Job:
    """As far as the stores exist. Pictures that are resized all get the training data's shape."""
    glance = functools.cache(functools.partial(_glance, job))
    classes = job.classes or _classes(job, glance)
    resized = {feed.name: feed.shape for feed in job.feeds("train") if feed.shape is not None}

    def shaped(feed: Feed) -> Feed:
        if feed.shape is not None or not has_store(feed):
            return feed
        if feed.resize == "none" or feed.name not in resized:
            resized[feed.name] = glance(feed).shape
        return _with_shape(feed, resized[feed.name])

    return job.with_feeds(shaped).but(classes=classes)


def with_every_shape(job: Job) -> Job:
    """A feed whose store is absent takes the shape of its twin in another phase, or of its mean."""
    feeds = [*job.data.test, *job.data.val, *job.data.train]
    known = {feed.name: feed.shape for feed in feeds if feed.shape is not None}

    def shaped(feed: Feed) -> Feed:
        if feed.shape is not None:
            return feed
        if feed.name not in known:
            known[feed.name] = _implied_shape(feed)
        shape = known[feed.name]
        if feed.crop and len(shape) == 3:
            shape = shape[0], *map(max, shape[1:], feed.crop)
        return _with_shape(feed, shape)

    return job.with_feeds(shaped)


def _classes(job: Job, glance: Callable[[Feed], Store]) -> tuple[str, ...]:
    for feed in job.feeds("train")[:1]:
        if feed.source.startswith(DATASET_PREFIX):
            return named.classes_of(feed)
        if feed.label_words:
            return feed.label_words
        if has_store(feed) and not feed.boxes and format_of(feed) in ("folder", "list"):
            return glance(feed).classes
    return ()


def _glance(job: Job, feed: Feed) -> Store:
    """With as little reading as can be. Bad lines are named when the data is checked or used."""
    labelled = feed.labelled and not (feed.boxes or feed.label_words)
    feed = feed.but(skip_bad=False, labelled=labelled)
    return _sample_of_list(job, feed) or open_store(feed, job.classes, job.path_map, [])


def _sample_of_list(job: Job, feed: Feed) -> Store | None:
    """It stands for the whole, unless it has faults, or class names that are yet to be found."""
    if feed.source.startswith(DATASET_PREFIX) or format_of(feed) != "list":
        return None
    path, found = Path(feed.source), list[Finding]()
    entries = list_entries(path, labelled=feed.labelled, findings=found, sample=_SAMPLED_LINES)
    if found:
        return None
    store = PictureStore(path, entries, feed, job.classes, job.path_map, found)
    return None if found or (store.classes and not job.classes) else store


def has_store(feed: Feed) -> bool:
    return feed.source.startswith(DATASET_PREFIX) or (
        bool(feed.source) and exists(Path(feed.source))
    )


def _implied_shape(feed: Feed) -> Shape:
    if isinstance(feed.mean, str) and exists(Path(feed.mean)):
        return read_values(Path(feed.mean)).shape
    if not feed.source:
        raise no_source(feed)
    if not feed.crop:
        message = f"{feed.source} does not exist, and nothing else gives the shape of '{feed.name}'"
        fix = f"point to it with --map OLD=NEW, or give --shape {feed.name}=NxCxHxW"
        raise refusal("missing-shape", message, feed.at("source"), fix=fix)
    if not feed.channels:
        message = f"{feed.source} does not exist, so its pictures are taken to have 3 channels"
        note("missing-shape", message, feed.at("source"))
    return feed.channels or 3, *feed.crop


def _with_shape(feed: Feed, shape: Shape) -> Feed:
    return validate(Feed, feed.but(shape=shape).document())
