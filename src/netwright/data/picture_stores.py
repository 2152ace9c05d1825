"""Stores of picture files: a folder per class, or a list."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from netwright.data import pictures
from netwright.data.store import Store
from netwright.formats.files import read_lines
from netwright.formats.paths import Finder
from netwright.spec.feed import Feed
from netwright.spec.findings import InputError, Place, note, refusal, suggestion
from netwright.spec.types import Array

CACHE_BYTES = 1 << 30
"""A store whose resized pictures fit in this much decodes each only once."""

_SUFFIX = "|".join(re.escape(suffix) for suffix in pictures.SUFFIXES)
# A path ends at its picture suffix, so that both it and a class name may hold spaces.
_LINE_FORMS = (
    re.compile(rf"""["']?(.*(?:{_SUFFIX}))["']?[\s,;]+["']?(.+?)["']?[\s,;]*""", re.IGNORECASE),
    re.compile(r"""["']?(.+?)["']?[\s,;]+([-+]?[\d.]+)[\s,;]*"""),
)
_HEADER = re.compile(r"\W*(path|file|filename|image|picture)\W+(label|class)\W*", re.IGNORECASE)


class Entry(NamedTuple):
    path: str
    label: str
    """A class's name or, in a list, its number."""
    line: int | None = None


class PictureStore(Store):
    def __init__(
        self,
        path: Path,
        entries: Sequence[Entry],
        feed: Feed,
        classes: Sequence[str],
        path_map: Mapping[str, str],
    ) -> None:
        self.path, self.entries, self._root = path, entries, feed.root
        self._finder = Finder(path_map, path.parent)
        self._number_labels(classes)
        if feed.shape is None and entries:
            feed = feed.but(shape=pictures.as_record(self.decode(0), feed).shape)
        self._feed, self.shape = feed, feed.shape or ()
        self._caches = len(entries) * math.prod(self.shape) <= CACHE_BYTES
        self._cache: dict[int, Array] = {}

    def __len__(self) -> int:
        return len(self.entries)

    def record(self, index: int) -> tuple[Array, float]:
        if (values := self._cache.get(index)) is None:
            values = pictures.as_record(self.decode(index), self._feed)
            if self._caches:
                self._cache[index] = values
        return values, self.labels[index]

    def locate(self, index: int) -> tuple[Place, str]:
        entry = self.entries[index]
        return Place(self.path, entry.line), entry.path

    def file(self, index: int) -> Path:
        written = self.entries[index].path
        if self._root and not Path(self._root).is_dir():  # the start of a name, as Caffe allows
            return self._finder.find(self._root + written)
        if self._root:
            return Path(self._root, self._finder.mapped(written).lstrip("/"))
        return self._finder.find(written)

    def decode(self, index: int) -> Array:
        try:
            return pictures.decode(self.file(index))
        except InputError as error:
            if self.entries[index].line is None:
                raise
            cause = error.findings[0]
            message = f"{cause.file}: {cause.message}"
            raise refusal(cause.code, message, self.locate(index)[0]) from None

    def _number_labels(self, classes: Sequence[str]) -> None:
        names = {entry.label for entry in self.entries}
        if not self.path.is_dir() and all(map(_is_number, names)):
            numbers = {name: float(name) for name in names}
        else:
            self.classes = tuple(classes or in_natural_order(names))
            numbers = {name: float(number) for number, name in enumerate(self.classes)}
        for index, entry in enumerate(self.entries):
            if entry.label not in numbers:
                message = f"{entry.path} has the class '{entry.label}', which the job does not"
                fix = suggestion(entry.label, self.classes)
                raise refusal("bad-label", message, self.locate(index)[0], fix=fix)
        self.labels = [numbers[entry.label] for entry in self.entries]


def _is_number(text: str) -> bool:
    return re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)", text) is not None


def in_natural_order(names: Iterable[str]) -> list[str]:
    """Alphabetical, except that `2` comes before `10`."""
    return sorted(names, key=lambda name: (re.sub(r"\d+", lambda m: m[0].zfill(20), name), name))


def folder_entries(folder: Path) -> list[Entry]:
    """The pictures below each subfolder, which names their class."""
    entries, others = [], []
    for child in sorted(folder.absolute().iterdir()):
        for file in sorted(child.rglob("*")) if child.is_dir() else [child]:
            hidden = any(part.startswith(".") for part in file.relative_to(child.parent).parts)
            if file != child and pictures.is_picture(file) and not hidden:
                entries.append(Entry(str(file), child.name))
            elif file.is_file() and not hidden:
                others.append(file)
    if not entries:
        fix = f"put each class's pictures in a folder of its own, as in {folder}/cats/1.jpg"
        raise refusal("empty-data", "no subfolder holds a picture", Place(folder), fix=fix)
    if others:
        message = f"{len(others)} file(s) are no picture of a class, such as {others[0]}"
        note("files-skipped", message, Place(folder))
    return entries


def list_entries(path: Path, *, labelled: bool) -> list[Entry]:
    """Lines of `path label`. Those that start with `#` are comments."""
    entries: list[Entry] = []
    for number, line in read_lines(path):
        if (
            line.startswith("#")
            or not line.strip(",;")
            or (not entries and _HEADER.fullmatch(line))
        ):
            continue
        if (
            path.suffix == ".lst" and len(cells := line.split("\t")) > 2
        ):  # MXNet's: id, labels, path
            entries.append(Entry(cells[-1], cells[1], number))
            continue
        match = next(filter(None, (form.fullmatch(line) for form in _LINE_FORMS)), None)
        if not labelled:
            entries.append(Entry(match[1] if match else line, "0", number))
        elif match:
            entries.append(Entry(match[1], match[2], number))
        else:
            message = f"expected a picture's path and its label, but found {line!r:.80}"
            raise refusal("bad-record", message, Place(path, number))

    numeric = [entry for entry in entries if _is_number(entry.label)]
    if len(entries) > len(numeric) > 0.9 * len(entries):
        odd = next(entry for entry in entries if not _is_number(entry.label))
        message = f"the label {odd.label!r:.40} is no number, as those on the other lines are"
        raise refusal("bad-label", message, Place(path, odd.line))
    return entries
