"""Finding the files that a job or a list names."""

import contextlib
import unicodedata
from collections.abc import Mapping
from pathlib import Path

from netwright.findings import Location
from netwright.io.files import exists
from netwright.spec.data_source import P
from netwright.spec.job import Job

DATASET_PREFIX = "dataset:"

_SLASHES = str.maketrans(
    {"\\": "/"}
    | {code: f"/{letter}" for code, letter in zip("\0\a\b\x1b\f\n\r\t\v", "0abefnrtv", strict=True)}
)
"""In a quoted Windows path, a backslash and the letter after it may have been read as an escape."""


class Finder:
    """A search for the files that a job or a list names.

    A path is tried from the working folder, then from the naming file's folder and its parents.
    """

    def __init__(self, path_map: Mapping[str, str], *folders: Path) -> None:
        starts = [folder.absolute() for folder in folders]
        tried = (each for start in starts for each in (start, *start.parents))
        self._folders = list(dict.fromkeys([Path.cwd(), *tried]))
        pairs = ((forward_slashes(old), new) for old, new in path_map.items())
        self._map = sorted(pairs, key=lambda pair: -len(pair[0]))

    def find(self, written: str) -> Path:
        """Return an absolute path if the file is found, and otherwise the path as mapped."""
        mapped = _at_home(self.mapped(written))
        # Accents have two encodings, and a name that has been through macOS may have the other.
        twins = (unicodedata.normalize(form, str(mapped)) for form in ("NFC", "NFD"))
        # The path as written comes last: a stored job has been mapped before.
        for path in dict.fromkeys([str(mapped), *twins, written]):
            for folder in self._folders:
                if exists(folder / path):
                    return folder / path
        return mapped

    def mapped(self, written: str) -> str:
        """Replace the start of a path by the longest entry of the path map that fits."""
        path = forward_slashes(written)
        for old, new in self._map:
            stem = old.rstrip("/")
            if path == stem or path.startswith(f"{stem}/"):
                return (new.rstrip("/") if new else ".") + path.removeprefix(stem)
        return path


def forward_slashes(path: str) -> str:
    """Return a path, which may have been written on Windows, with forward slashes."""
    return path.translate(_SLASHES) if "\\" in path or not path.isprintable() else path


def _at_home(path: str) -> Path:
    with contextlib.suppress(RuntimeError, ValueError):  # no user has that name
        return Path(path).expanduser()
    return Path(path)


def with_found_paths(job: Job, folder: Path) -> Job:
    """Return the job with its paths resolved.

    `folder` is the job's. A data source may come from another file, as a solver's net does.
    """

    def find(written: str, named_at: Location) -> str:
        finder = Finder(job.path_map, Path(named_at.file or folder / "job").parent, folder)
        is_path = written and not written.startswith(DATASET_PREFIX)
        return str(finder.find(written)) if is_path else written

    def resolved(spec: P) -> P:
        paths = {name: getattr(spec, name) for name in spec.path_fields}
        return spec.with_changes(
            **{n: find(p, spec.at(n)) for n, p in paths.items() if isinstance(p, str)}
        )

    weights = tuple(find(file, job.at("weights")) for file in job.weights)
    return job.with_data_sources(resolved).with_changes(
        preprocess=resolved(job.preprocess), weights=weights
    )
