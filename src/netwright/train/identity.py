"""Telling the runs of one job from those of another, by a run's `origin.json`."""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from netwright.data.datasets.base import Dataset
from netwright.data.datasets.sources import open_dataset
from netwright.findings import FindingsError, InputError, redirect_findings
from netwright.formats import dialects
from netwright.formats.native.folder import RunFolder
from netwright.io.files import damaged, exists, read_text, write_text
from netwright.model.model import Model
from netwright.model.opening import Shapes, Source, as_path_map, open_job
from netwright.model.overwriting import first_among
from netwright.spec.data_source import DataSource
from netwright.spec.job import Job
from netwright.spec.types import PHASES

_FINGERPRINT_SAMPLES = 8


class Origin(NamedTuple):
    """What a run records of the job that it was started from."""

    file: Path | None
    """The job file, unless it has gone."""
    data: str | None
    """The fingerprint of the training data, if it was taken."""


@dataclass(frozen=True)
class JobIdentity:
    """What tells one job from another.

    That is its file, however it is edited. Once a run's job file has gone, it is all that the job
    says, and its training data. Where there never was a file, it is the name.
    """

    name: str
    file: Path | None
    """The file that the user wrote. A job that was given as a dict has none."""
    path_map: Mapping[str, str]
    shapes: Shapes | None

    @classmethod
    def of(
        cls, source: Source, name: str, settings: Mapping[str, Any], shapes: Shapes | None
    ) -> Self:
        """Identify a job that is opened with these settings and shapes."""
        return cls(name, _job_file(source), as_path_map(settings), shapes)

    def difference(self, run: RunFolder) -> str | None:
        """Return how the job of a run differs from this one, or None if they are the same."""
        origin = read_origin(run) if self.file else None
        if self.file and origin and origin.file:
            is_same = first_among([origin.file], [self.file])
            return None if is_same else f"it is a run of {origin.file}, not of {self.file}"
        name = run.read_job_field("name", "job")
        if name != self.name:
            return f"it is a run of the job '{name}', not '{self.name}'"
        if self.file and origin and (part := self._differing_part(self.file, run, origin)):
            return f"its job file has gone, and {self.file} differs from it in its {part}"
        return None

    def _differing_part(self, file: Path, run: RunFolder, origin: Origin) -> str | None:
        """Open a job file as the run's was opened, and name the first part that is not the same."""
        settings = run.read_settings()
        if self.path_map:
            settings["path_map"] = self.path_map
        with redirect_findings(lambda _: None):
            try:
                job = Model(open_job(file, "train", settings, self.shapes), "train").job
                recorded = _contents(dialects.read_job(run.job))
            except InputError:
                return "layers or data"
            for part, contents in _contents(job).items():
                if contents != recorded[part]:
                    return part
            datasets = (open_dataset(each, job.classes, job.path_map) for each in job.data.train)
            return "training data" if origin.data and origin.data != fingerprint(datasets) else None


def write_origin(run: RunFolder, file: Path, data: str | None) -> None:
    """Record the job file by two paths, so that the project or the run alone can be moved."""
    paths = [str(file.resolve())]
    with suppress(ValueError):  # on Windows no relative path leads to another drive
        paths.insert(0, Path(os.path.relpath(paths[0], run.path.resolve())).as_posix())
    write_text(run.origin, json.dumps({"job": paths, "data": data}) + "\n")


def read_origin(run: RunFolder) -> Origin | None:
    """Return a run's origin, or None if it was started without a job file."""
    if not exists(run.origin):
        return None
    try:
        recorded = json.loads(read_text(run.origin))
        paths = [run.path / path for path in recorded["job"]]
    except (LookupError, RecursionError, TypeError, ValueError) as error:
        raise damaged(run.origin, "the origin of a run", repr(error)) from None
    file = next((path.resolve() for path in paths if exists(path)), None)
    return Origin(file, recorded.get("data"))


def fingerprint(datasets: Iterable[Dataset]) -> str | None:
    """Return a hash of each dataset's length, its labels if they are in memory, and a few samples.

    It does not depend on where the files lie. It is None if a dataset cannot be opened.
    """
    digest = hashlib.sha256()
    try:
        for dataset in datasets:
            digest.update(str(len(dataset)).encode())
            if dataset.labels is not None:
                digest.update(dataset.labels.tobytes())
            for index in np.linspace(0, len(dataset) - 1, _FINGERPRINT_SAMPLES, dtype=int):
                digest.update(_sample_bytes(dataset, int(index)))
    except FindingsError:
        return None
    return digest.hexdigest()


def _sample_bytes(dataset: Dataset, index: int) -> bytes:
    # A bad sample is reported when training reaches it.
    with suppress(InputError), redirect_findings(lambda _: None):
        return dataset.encoded(index) or dataset.sample(index)[0].tobytes()
    return b""


def _job_file(source: Source) -> Path | None:
    """Return a job's file. A run folder, or the job in one, stands for the one it came from."""
    if isinstance(source, Mapping):
        return None
    file = Path((source.at().file or "job") if isinstance(source, Job) else source)
    run = RunFolder(file if file.is_dir() else file.parent)
    if file in (run.path, run.job) and run.holds_run():
        origin = read_origin(run)
        return origin.file if origin else None
    return file.absolute() if exists(file) and file.is_file() else None


def _contents(job: Job) -> dict[str, Any]:
    """Return what a job says, by part, without the folders of its files."""
    return {
        "layers": [layer.document() for layer in job.layers],
        "solver": job.solver.document(),
        "data": {phase: list(map(_without_folders, job.data.of(phase))) for phase in PHASES},
    }


def _without_folders(source: DataSource) -> dict[str, Any]:
    return {
        key: Path(value).name if key in source.path_fields and isinstance(value, str) else value
        for key, value in source.document().items()
    }
