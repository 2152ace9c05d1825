"""Finding the files that a job or a list names."""

from collections.abc import Mapping
from pathlib import Path

from netwright.formats.files import exists
from netwright.spec.feed import Feed
from netwright.spec.job import Job

DATASET_PREFIX = "dataset:"


class Finder:
    """Tries a path from the working folder, then from the naming file's folder and its parents."""

    def __init__(self, folder: Path, path_map: Mapping[str, str]) -> None:
        folder = folder.absolute()
        self._folders = list(dict.fromkeys([Path.cwd(), folder, *folder.parents]))
        pairs = ((_slashes(old), new) for old, new in path_map.items())
        self._map = sorted(pairs, key=lambda pair: -len(pair[0]))

    def find(self, written: str) -> Path:
        """An absolute path if the file is found; otherwise the path as mapped."""
        mapped = Path(self.mapped(written)).expanduser()
        # The path as written comes last: a stored job has been mapped before.
        for path in dict.fromkeys([mapped, Path(written)]):
            for folder in self._folders:
                if exists(folder / path):
                    return folder / path
        return mapped

    def mapped(self, written: str) -> str:
        path = _slashes(written)
        for old, new in self._map:
            stem = old.rstrip("/")
            if path == stem or path.startswith(f"{stem}/"):
                return (new.rstrip("/") if new else ".") + path.removeprefix(stem)
        return path


def _slashes(path: str) -> str:
    return path.replace("\\", "/")


def with_found_paths(job: Job, finder: Finder) -> Job:
    def find(written: str) -> str:
        return written if written.startswith(DATASET_PREFIX) else str(finder.find(written))

    def found(feed: Feed) -> Feed:
        paths = {name: getattr(feed, name) for name in Feed.path_fields}
        return feed.but(**{name: find(p) for name, p in paths.items() if isinstance(p, str)})

    return job.with_feeds(found).but(weights=tuple(map(find, job.weights)))
