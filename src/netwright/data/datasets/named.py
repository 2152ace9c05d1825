"""Datasets that a job can name, as in `dataset:fashion-mnist/train`."""

import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

from netwright.data.containers import idx
from netwright.findings import NOWHERE, Location, input_error, suggestion
from netwright.io.files import replacing
from netwright.io.paths import DATASET_PREFIX
from netwright.spec.data_source import DataSource

_FASHION_CLASSES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)


@dataclass(frozen=True)
class NamedDataset:
    """A public dataset: its classes, its files and where to get them."""

    classes: tuple[str, ...]
    parts: dict[str, tuple[str, ...]]
    """The file of each part's images, and that of its labels if they lie apart."""
    installed: Path
    """The folder in which a package may have installed it."""
    url: str = ""
    checksums: tuple[str, ...] = ()
    """The SHA-256 of each file's content once unpacked, since Debian compresses them anew."""

    @property
    def files(self) -> list[str]:
        return [file for part in self.parts.values() for file in part]


DATASETS = {
    "fashion-mnist": NamedDataset(
        _FASHION_CLASSES,
        {
            "train": ("train-images-idx3-ubyte.gz", "train-labels-idx1-ubyte.gz"),
            "test": ("t10k-images-idx3-ubyte.gz", "t10k-labels-idx1-ubyte.gz"),
        },
        Path("/usr/share/datasets/fashion-mnist"),
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        (
            "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
            "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
            "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
            "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
        ),
    ),
    "fashion-sample": NamedDataset(
        _FASHION_CLASSES,
        {"train": ("fashion-sample-train.npz",), "test": ("fashion-sample-test.npz",)},
        Path(str(resources.files("netwright"))) / "demo",
    ),
}


def cache_folder(name: str) -> Path:
    """Return the folder that a named dataset is downloaded to."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "netwright", name)


def classes_of(data_source: DataSource) -> tuple[str, ...]:
    """Return the classes of the named dataset that a data source reads."""
    return DATASETS[_parse(data_source)[0]].classes


def locate(data_source: DataSource) -> tuple[DataSource, tuple[str, ...]]:
    """Return the data source with the dataset's files in place of its name, and the classes."""
    name, part = _parse(data_source)
    folder = _find(name)
    if folder is None:
        message = f"{name} is not on this machine"
        fix = f"run `netwright data get {name}`"
        raise input_error("missing-file", message, data_source.at("source"), fix=fix)
    paths = [str(folder / file) for file in DATASETS[name].parts[part]]
    files = dict(zip(("source", "labels"), paths, strict=False))
    return data_source.with_changes(format="auto", **files), DATASETS[name].classes


def get(name: str, on_download: Callable[[str], None]) -> Path:
    """Return the folder of a dataset, which is downloaded and verified unless it is here."""
    dataset = _named(name)
    if folder := _find(name):
        return folder
    folder = cache_folder(name)
    for file, checksum in zip(dataset.files, dataset.checksums, strict=True):
        if not (folder / file).exists():
            on_download(url := dataset.url + file)
            with replacing(folder / file) as partial:
                partial.write_bytes(_download(url))
                with idx.unpacked(partial) as unpacked:
                    digest = hashlib.file_digest(unpacked, "sha256").hexdigest()
                if digest != checksum:
                    raise input_error("damaged-file", "its checksum is wrong", Location(url))
    return folder


def _download(url: str) -> bytes:
    import http.client  # both are slow to import, and seldom needed
    import urllib.request

    try:
        with urllib.request.urlopen(url, timeout=60) as response:
            return bytes(response.read())
    except (OSError, http.client.HTTPException) as error:
        raise input_error(
            "download-failed", f"cannot download it: {error}", Location(url)
        ) from error


def _find(name: str) -> Path | None:
    dataset = DATASETS[name]
    for folder in (dataset.installed, cache_folder(name)):
        if all((folder / file).exists() for file in dataset.files):
            return folder
    return None


def _named(name: str, location: Location = NOWHERE) -> NamedDataset:
    if name not in DATASETS:
        message = f"no dataset is named '{name}'"
        raise input_error("unknown-name", message, location, fix=suggestion(name, DATASETS))
    return DATASETS[name]


def _parse(data_source: DataSource) -> tuple[str, str]:
    """Split `dataset:NAME/PART` into the name and the part, and refuse unknown ones."""
    name, _, part = data_source.source.removeprefix(DATASET_PREFIX).partition("/")
    parts = _named(name, data_source.at("source")).parts
    if part not in parts:
        fix = "write " + " or ".join(f"{DATASET_PREFIX}{name}/{known}" for known in parts)
        raise input_error(
            "unknown-name", f"{name} has no part '{part}'", data_source.at("source"), fix=fix
        )
    return name, part
