"""Filling in what a job leaves to its data: the shape of the records and the class names."""

import functools
from collections.abc import Callable
from pathlib import Path

from netwright.data.datasets import named
from netwright.data.datasets.base import Dataset
from netwright.data.datasets.images import ImageDataset, list_entries
from netwright.data.datasets.sources import format_of, no_source, open_dataset
from netwright.data.images.statistics import read_values
from netwright.findings import Finding, input_error, note
from netwright.io.files import exists, map_option
from netwright.io.paths import DATASET_PREFIX
from netwright.spec.data_source import DataSource
from netwright.spec.document import validate
from netwright.spec.job import Job
from netwright.spec.types import Shape
from netwright.spelling import spelled

_SAMPLED_LINES = 500


def with_facts_of_data(job: Job) -> Job:
    """As far as the stores exist. Images that are resized all get the training data's shape."""
    glance = functools.cache(functools.partial(_glance, job))
    classes = job.classes or _classes(job, glance)
    resized = {
        data_source.name: data_source.shape
        for data_source in job.data_sources("train")
        if data_source.shape is not None
    }

    def shaped(data_source: DataSource) -> DataSource:
        if data_source.shape is not None or not has_dataset(data_source):
            return data_source
        if data_source.resize == "none" or data_source.name not in resized:
            resized[data_source.name] = glance(data_source).shape
        return _with_shape(data_source, resized[data_source.name])

    return job.with_data_sources(shaped).but(classes=classes)


def with_every_shape(job: Job) -> Job:
    """A feed whose store is absent takes the shape of its twin in another phase, or of its mean."""
    data_sources = [*job.data.test, *job.data.val, *job.data.train]
    known = {
        data_source.name: data_source.shape
        for data_source in data_sources
        if data_source.shape is not None
    }

    def shaped(data_source: DataSource) -> DataSource:
        if data_source.shape is not None:
            return data_source
        if data_source.name not in known:
            known[data_source.name] = _implied_shape(data_source)
        shape = known[data_source.name]
        if data_source.crop and len(shape) == 3:
            shape = shape[0], *map(max, shape[1:], data_source.crop)
        return _with_shape(data_source, shape)

    return job.with_data_sources(shaped)


def _classes(job: Job, glance: Callable[[DataSource], Dataset]) -> tuple[str, ...]:
    for data_source in job.data_sources("train")[:1]:
        if data_source.source.startswith(DATASET_PREFIX):
            return named.classes_of(data_source)
        if data_source.label_words:
            return data_source.label_words
        if (
            has_dataset(data_source)
            and not data_source.boxes
            and format_of(data_source) in ("folder", "list")
        ):
            return glance(data_source).classes
    return ()


def _glance(job: Job, data_source: DataSource) -> Dataset:
    """With as little reading as can be. Bad lines are named when the data is checked or used."""
    labelled = data_source.labelled and not (data_source.boxes or data_source.label_words)
    data_source = data_source.but(skip_bad=False, labelled=labelled)
    return _sample_of_list(job, data_source) or open_dataset(
        data_source, job.classes, job.path_map, []
    )


def _sample_of_list(job: Job, data_source: DataSource) -> Dataset | None:
    """It stands for the whole, unless it has faults, or class names that are yet to be found."""
    if data_source.source.startswith(DATASET_PREFIX) or format_of(data_source) != "list":
        return None
    path, found = Path(data_source.source), list[Finding]()
    entries = list_entries(
        path, labelled=data_source.labelled, findings=found, sample=_SAMPLED_LINES
    )
    if found:
        return None
    dataset = ImageDataset(path, entries, data_source, job.classes, job.path_map, found)
    return None if found or (dataset.classes and not job.classes) else dataset


def has_dataset(data_source: DataSource) -> bool:
    return data_source.source.startswith(DATASET_PREFIX) or (
        bool(data_source.source) and exists(Path(data_source.source))
    )


def _implied_shape(data_source: DataSource) -> Shape:
    if isinstance(data_source.mean, str) and exists(Path(data_source.mean)):
        return read_values(Path(data_source.mean)).shape
    if not data_source.source:
        raise no_source(data_source)
    if not data_source.crop:
        name = data_source.name
        path = data_source.source
        message = f"{path} does not exist, and nothing else gives the shape of '{name}'"
        shape = spelled(flag=f"--shape {name}=NxCxHxW", python=f"shapes={{{name!r}: (N, C, H, W)}}")
        fix = f"point to it with {map_option()}, or give {shape}"
        raise input_error("missing-shape", message, data_source.at("source"), fix=fix)
    if not data_source.channels:
        message = f"{data_source.source} does not exist, so its images are taken to have 3 channels"
        note("missing-shape", message, data_source.at("source"))
    return data_source.channels or 3, *data_source.crop


def _with_shape(data_source: DataSource, shape: Shape) -> DataSource:
    return validate(DataSource, data_source.but(shape=shape).document())
