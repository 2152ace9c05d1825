"""Which folders of a dataset are its classes and its splits, and when they are neither."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from netwright.data.datasets.images import Entry
from netwright.data.images import decoding
from netwright.findings import InputError, Location, input_error, listing, note, warn
from netwright.io.folders import files_below
from netwright.scaffold.folder_names import (
    Split,
    as_split,
    names_annotations,
    names_images,
    names_part,
    plain_split,
)
from netwright.scaffold.masks import are_masks_of, are_paired

_ANNOTATION_SUFFIXES = (".json", ".xml", ".csv", ".txt", ".mat")
_FEW_FOLDERS = 4
"""More folders than this are no splits, and no views of the same images."""


class Layout(NamedTuple):
    """A classifier's images, each with the name of its class."""

    train: list[Entry]
    val: list[Entry]
    """Empty if the dataset sets none aside."""


@dataclass(eq=False)
class _Folder:
    """A folder that has images at some depth."""

    path: Path
    images: list[Path] = field(default_factory=list)
    """All that lie below it."""
    children: dict[str, "_Folder"] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.path.name

    def entries(self) -> list[Entry]:
        """Label each image with the subfolder that it is in."""
        children = self.children.values()
        return [Entry(str(image), child.name) for child in children for image in child.images]


def read_layout(folder: Path) -> Layout:
    """Find `class/`, `split/class/` or `class/split/`, and refuse any other layout by name."""
    files = files_below(folder.absolute())
    root = _tree(folder.absolute(), filter(decoding.is_image, files))
    try:
        layout = _layout(root)
    except _NoClassesError as error:
        raise _refusal(error, folder, files) from None
    used = {entry.path for part in layout for entry in part}
    if others := [file for file in files if str(file) not in used]:
        message = f"{len(others):,} file(s) are no image to train or validate on, such as"
        note("files-skipped", f"{message} {others[0]}", Location(folder))
    return layout


class _NoClassesError(Exception):
    """The folders are something other than classes."""

    def __init__(self, found: str, fix: str | None = None, code: str = "unknown-layout") -> None:
        self.found, self.fix, self.code = found, fix, code


def _refusal(error: _NoClassesError, folder: Path, files: Sequence[Path]) -> InputError:
    message = error.found
    if annotations := [file for file in files if file.suffix.lower() in _ANNOTATION_SUFFIXES]:
        ((suffix, count),) = Counter(file.suffix for file in annotations).most_common(1)
        first = next(file for file in annotations if file.suffix == suffix)
        message += (
            f"; it has {count:,} {suffix} file(s), such as {first.relative_to(folder.absolute())}, "
            "but init takes a classifier's labels only from the names of folders"
        )
    fix = f"put each class's images in a folder of its own, as in {folder / 'cats' / '1.jpg'}"
    return input_error(error.code, message, Location(folder), fix=error.fix or fix)


def _tree(path: Path, images: Iterable[Path]) -> _Folder:
    root = _Folder(path)
    depth = len(path.parts)
    for image in images:
        folder = root
        root.images.append(image)
        for name in image.parts[depth:-1]:
            if name not in folder.children:
                folder.children[name] = _Folder(folder.path / name)
            folder = folder.children[name]
            folder.images.append(image)
    return root


def _layout(root: _Folder) -> Layout:
    _refuse_annotations(root, root)
    if not (splits := _splits(root)):
        _require_classes(root, root)
        return _splits_within_classes(root) or Layout(root.entries(), [])
    trains = [_unwrapped(folder) for folder in splits["train"]]
    if not trains or not all(folder.children for folder in trains):
        found = _named((folder for each in splits.values() for folder in each), root)
        raise _NoClassesError(f"{found} are splits, with no folders of classes to train on")
    for folder in trains:
        _require_classes(folder, root)
    train = [entry for folder in trains for entry in folder.entries()]
    classes = {entry.label for entry in train}
    # A competition's test images have no labels.
    others = map(_unwrapped, splits["val"] + splits["test"])
    val = next((folder for folder in others if classes & folder.children.keys()), None)
    return Layout(train, val.entries() if val else [])


def _splits(root: _Folder) -> dict[Split, list[_Folder]]:
    """Return the subfolders that are splits. `train` beside `car` and `plane` is none."""
    groups: dict[tuple[str, ...], dict[Split, list[_Folder]]] = {}
    for folder in root.children.values():
        if name := as_split(folder.name):
            groups.setdefault(name.rest, defaultdict(list))[name.split].append(folder)
    several = [group for group in groups.values() if len(group) > 1]
    if len(several) > 1:
        found = _named((f for group in several for each in group.values() for f in each), root)
        raise _NoClassesError(f"{found} are the splits of several sets of images")
    splits = next(iter(several), None) or groups.get((), {})
    named = [folder for each in splits.values() for folder in each]
    others = [folder for folder in root.children.values() if folder not in named]
    if not others or (several and len(named) >= len(others)):
        return splits
    inner = [_unwrapped(folder).children.keys() for folder in named]
    if len(inner) > 1 and len(inner[0] & inner[1]) > 1:
        return splits
    if len(others) == 1 and any(len(classes) > 1 for classes in inner):
        fix = "name the splits train and val; or if these are classes, flatten their subfolders"
        raise _NoClassesError(f"{_named(named + others, root)} may be splits or classes", fix)
    return {}


def _unwrapped(split: _Folder) -> _Folder:
    """Step into `train/train` or `train/images`, as archives unpack."""
    if len(split.children) != 1:
        return split
    (only,) = split.children.values()
    is_wrapper = only.children and (as_split(only.name) or names_images(only.name))
    return _unwrapped(only) if is_wrapper else split


def _splits_within_classes(root: _Folder) -> Layout | None:
    """Read `class/train/` and `class/val/`, if every image is in such a folder."""
    parts: dict[Split | None, list[Entry]] = defaultdict(list)
    for folder in root.children.values():
        for child in folder.children.values():
            entries = (Entry(str(image), folder.name) for image in child.images)
            parts[plain_split(child.name)] += entries
    is_whole = None not in parts and sum(map(len, parts.values())) == len(root.entries())
    if is_whole and {entry.label for entry in parts["train"]} == root.children.keys():
        return Layout(parts["train"], parts["val"] or parts["test"])
    return None


def _require_classes(parent: _Folder, root: _Folder) -> None:
    folders = list(parent.children.values())
    found = _named(folders, root)
    if not folders:
        message = f"its {len(parent.images):,} image(s) are in no subfolder"
        raise _NoClassesError(message if parent.images else "it holds no image", code="empty-data")
    if len(folders) == 1:
        fix = f"if {found} holds the dataset, give that folder" if folders[0].children else None
        message = f"only {found} holds images, and a classifier needs two classes"
        raise _NoClassesError(message, fix, "empty-data")
    if all(names_part(folder.name) for folder in folders):
        raise _NoClassesError(f"{found} are numbered parts of a dataset, not classes")
    if datasets := _named(filter(_is_dataset, folders), root):
        message = f"it holds whole datasets, with splits of their own: {datasets}"
        raise _NoClassesError(message, "give one of those folders")
    if len(folders) <= _FEW_FOLDERS:
        _refuse_masks(folders, root)
        _warn_if_alike(folders, root)


def _is_dataset(folder: _Folder) -> bool:
    """Whether it has several splits that each have several subfolders."""
    splits = [child for child in folder.children.values() if plain_split(child.name)]
    return sum(len(split.children) > 1 for split in splits) > 1


def _refuse_masks(folders: Sequence[_Folder], root: _Folder) -> None:
    for images, masks in itertools.permutations(folders, 2):
        if are_masks_of(masks.images, images.images):
            found = f"{_named([masks], root)} holds a mask for each image"
            raise _NoClassesError(f"{found} of {_named([images], root)}")


def _warn_if_alike(folders: Sequence[_Folder], root: _Folder) -> None:
    """Folders with the same subfolders may be splits under names that we do not know."""
    names, *others = {tuple(folder.children) for folder in folders}
    if not others and len(names) > 1 and not any(map(as_split, names)):
        message = f"{_named(folders, root)} are taken for classes, but each holds {listing(names)}"
        fix = "if they are splits, name them train and val"
        warn("unknown-layout", message, Location(root.path), fix=fix)


def _refuse_annotations(parent: _Folder, root: _Folder) -> None:
    """Refuse `images` beside `masks` at any depth. `masks` beside `gloves` is a class."""
    folders = list(parent.children.values())
    inputs = [folder for folder in folders if names_images(folder.name)]
    targets = [folder for folder in folders if names_annotations(folder.name)]
    if inputs and targets:
        is_all = len(inputs) + len(targets) == len(folders)
        is_half = 2 * (len(inputs) + len(targets)) >= len(folders)
        pairs = ((first.images, second.images) for first in inputs for second in targets)
        if is_all or (is_half and any(are_paired(*pair) for pair in pairs)):
            found = _named(inputs + targets, root)
            fix = f"if {_named(inputs[:1], root)} has a subfolder per class, give that folder"
            message = f"{found} hold images and their annotations, not classes"
            raise _NoClassesError(message, fix if inputs[0].children else None)
    for folder in folders:
        _refuse_annotations(folder, root)


def _named(folders: Iterable[_Folder], root: _Folder) -> str:
    return listing(f"{folder.path.relative_to(root.path).as_posix()}/" for folder in folders)
