"""Datasets of images with Darknet's label files, and the geometry of their boxes."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from netwright.data.datasets.faults import SHOWN, collapsed, report
from netwright.data.datasets.images import Entry, ImageDataset, list_entries
from netwright.data.images.resizing import Frame, frame
from netwright.findings import Finding, InputError, Location, Severity, finding, input_error
from netwright.formats.darknet.labels import BadLine, Flaw, LabelFile, label_paths, read_boxes
from netwright.io.files import exists, require
from netwright.io.paths import Finder
from netwright.io.progress import tracked
from netwright.spec.data_source import DataSource
from netwright.spec.types import Array

NO_BOXES = np.zeros((0, 5), np.float32)


class BoxDataset(ImageDataset):
    """Images with boxes, which are rows of x, y, width, height and class.

    All label files are read on opening.
    """

    def __init__(
        self,
        path: Path,
        entries: Sequence[Entry],
        data_source: DataSource,
        classes: Sequence[str],
        path_map: Mapping[str, str],
        findings: list[Finding] | None = None,
    ) -> None:
        self._sizes: dict[Entry, tuple[int, int]] = {}
        super().__init__(path, entries, data_source, classes, path_map, findings)
        self.classes = tuple(classes)
        self.labels = None
        self.label_files: dict[int, LabelFile] = {}
        """The label files that exist, by the index of their image."""
        self._difficult: dict[int, LabelFile] = {}
        if data_source.labelled:
            faults = [*self._read_labels(), *self._read_difficult(entries, path_map)]
            report([*faults, *self._bad_lines(), *self._crowded()], findings)

    def truths(self, index: int) -> Array:
        """Return an image's boxes as its label file has them, in fractions of the image."""
        return self.label_files[index].boxes if index in self.label_files else NO_BOXES

    def difficult(self, index: int) -> Array:
        """Return the boxes of an image that are marked as difficult."""
        return self._difficult[index].boxes if index in self._difficult else NO_BOXES

    def size(self, index: int) -> tuple[int, int]:
        """Return an image's height and width."""
        if self.entries[index] not in self._sizes:
            self.decode(index)
        return self._sizes[self.entries[index]]

    def decode(self, index: int) -> Array:
        image = super().decode(index)
        self._sizes[self.entries[index]] = image.shape[:2]
        return image

    def read(self, indices: Array) -> tuple[Array, Array]:
        """Return a batch of images, with their boxes in fractions of the resized images."""
        values, _ = super().read(indices)
        boxes = []
        for index in indices.tolist():
            size = self.size(index)
            seen = framed(self.truths(index), frame(self._data_source, *size), size)
            boxes.append(clipped(seen, values.shape[-2:]))
        return values, padded(boxes, self._data_source.boxes or 0)

    def _read_labels(self) -> list[Finding]:
        unreadable = []
        missing = []
        for index in tracked(range(len(self)), "reading label files"):
            image = self.file(index)
            if path := next(filter(exists, label_paths(image)), None):
                try:
                    self.label_files[index] = read_boxes(path)
                except InputError as error:
                    unreadable += error.findings
            elif exists(image):  # or else that is the fault
                missing.append(index)
        if not missing:
            return collapsed(unreadable)
        first = self.file(missing[0])
        has_boxes = any(len(file.boxes) for file in self.label_files.values())
        outcome = (
            "so they count as showing no objects" if has_boxes else "and no usable box remains"
        )
        lacking = finding(
            "missing-labels",
            f"{len(missing):,} of {len(self):,} images have no label file, {outcome}; "
            f"the first is {first}",
            self.locate(missing[0])[0],
            fix=f"write {' or '.join(map(str, label_paths(first)))}; it may be empty",
            severity="warning" if has_boxes else "error",
        )
        return [*collapsed(unreadable), lacking]

    def _read_difficult(
        self, entries: Sequence[Entry], path_map: Mapping[str, str]
    ) -> list[Finding]:
        """Read the list of difficult boxes, which runs line by line with the dataset's.

        Its images need not exist.
        """
        if not self._data_source.difficult:
            return []
        path = require(Path(self._data_source.difficult), self._data_source.at("difficult"))
        twins = list_entries(path, labelled=False)
        finder = Finder(path_map, path.parent)
        if len(twins) != len(entries):
            message = f"it lists {len(twins):,} images, but {self.path} has {len(entries):,}"
            raise input_error(
                "bad-record", message, Location(path), fix="list them line by line alike"
            )
        written = {entry: twin.path for entry, twin in zip(entries, twins, strict=True)}
        for index, entry in enumerate(self.entries):
            paths = label_paths(finder.find(written[entry]))
            if file := next(filter(exists, (finder.find(str(each)) for each in paths)), None):
                self._difficult[index] = read_boxes(file)
        if self._difficult:
            return []
        message = "none of its images has a label file, so no box counts as difficult"
        return [finding("missing-labels", message, Location(path), severity="warning")]

    def _bad_lines(self) -> list[Finding]:
        """Report the lines that are no boxes.

        It is an error if an image is left with none, which would teach the net that it shows
        nothing.
        """
        kinds: dict[tuple[Flaw, Severity], list[tuple[int, Path, BadLine]]] = defaultdict(list)
        for index, file in [*self.label_files.items(), *self._difficult.items()]:
            severity: Severity = "warning" if len(file.boxes) else "error"
            for bad in file.bad:
                kinds[bad.flaw, severity].append((index, file.path, bad))
        faults = []
        for (_, severity), lines in kinds.items():
            faults += collapsed([self._bad_box(*x, severity) for x in lines[:SHOWN]], len(lines))
        return faults

    def _bad_box(self, index: int, path: Path, bad: BadLine, severity: Severity) -> Finding:
        try:
            size = self.size(index)
        except InputError:
            size = None
        outcome = (
            "and no usable box remains in the file" if severity == "error" else "so it is left out"
        )
        fix = "give the class's number, then the centre and the size as fractions of the image"
        if corrected := bad.corrected(size):
            fix = f"write `{corrected}`"
        message = f"the box {bad.text!r:.80} {bad.flaw.value}, {outcome}"
        return finding("bad-box", message, Location(path, bad.line), fix=fix, severity=severity)

    def _crowded(self) -> list[Finding]:
        """Note the images that have more boxes than the net is given."""
        most = self._data_source.boxes or 0
        files = [file for file in self.label_files.values() if len(file.boxes) > most]
        if not files:
            return []
        worst = max(files, key=lambda file: len(file.boxes))
        message = (
            f"{len(files):,} image(s) have more boxes than the {most} that the net is given, "
            f"and this one has {len(worst.boxes)}; raise `boxes` (Darknet's `max`) to train on all"
        )
        return [finding("too-many-boxes", message, Location(worst.path), severity="note")]


def framed(boxes: Array, frame: Frame, size: Sequence[int]) -> Array:
    """Convert boxes from fractions of an image of this size to fractions of a frame on it."""
    left, top, width, height = frame
    scale = size[1] / width, size[0] / height
    moved: Array = boxes * (*scale, *scale, 1) - (left / width, top / height, 0, 0, 0)
    return moved


def clipped(boxes: Array, size: Sequence[int], bounds: Sequence[float] = (0, 0, 1, 1)) -> Array:
    """Clip boxes to left, top, right and bottom, and drop those under a pixel at this size."""
    centres = boxes[:, :2]
    halves = boxes[:, 2:4] / 2
    low = np.maximum(centres - halves, bounds[:2])
    high = np.minimum(centres + halves, bounds[2:])
    cut = np.hstack([(low + high) / 2, high - low, boxes[:, 4:]])
    kept: Array = cut[((high - low) * (size[1], size[0]) > 1 - 1e-4).all(1)]
    return kept


def padded(boxes: Iterable[Array], count: int) -> Array:
    """Stack the first `count` boxes of each image, filled up with rows of zeros."""
    each = list(boxes)
    labels = np.zeros((len(each), count, 5), np.float32)
    for rows, image_boxes in zip(labels, each, strict=True):
        rows[: len(image_boxes)] = image_boxes[:count]
    return labels
