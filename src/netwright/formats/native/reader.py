"""Native jobs: the short forms that people write, spelled out as a job's document."""

import re
from pathlib import Path
from typing import Any

from netwright.findings import Location, input_error, suggestion
from netwright.formats.native import yaml
from netwright.formats.native.blocks import expand_layers
from netwright.formats.readers import JobReader
from netwright.io.files import exists
from netwright.io.paths import forward_slashes
from netwright.spec.data_source import DataSource, Preprocess
from netwright.spec.document import Section, refuse_field
from netwright.spec.job import FORMAT_VERSION
from netwright.spec.types import PHASES

# SINGA and Caffe may write `layers: {`, which a native job never does.
_SIGN = re.compile(r"""^ ?(netwright\s*:|layers\s*:\s*[^\s{<])|"layers"\s*:\s*\[""", re.MULTILINE)


def recognises(text: str) -> bool:
    return _SIGN.search(text) is not None


def read(text: str, path: Path) -> Section:
    document = yaml.parse(text, path)
    if not isinstance(document, Section):
        message = "a job should be a mapping with fields such as 'data', 'layers' and 'solver'"
        raise input_error("bad-value", message, Location(path, 1))
    document.setdefault("name", path.stem)
    return spell_out(document, path.absolute().parent)


def spell_out(document: Section, folder: Path) -> Section:
    version = document.get("netwright", FORMAT_VERSION)
    if isinstance(version, int) and version > FORMAT_VERSION:
        message = f"it has format version {version}, and this netwright reads {FORMAT_VERSION}"
        raise input_error("newer-format", message, document.origin.of("netwright"), fix="upgrade")

    if isinstance(document.get("data"), Section):
        document["data"] = _data_sources(document["data"], folder)
    if isinstance(own := document.get("preprocess"), Section):
        own.update({key: _beside(own[key], folder) for key in Preprocess.path_fields if key in own})
    if "weights" in document:
        document["weights"] = [_beside(path, folder) for path in _as_list(document["weights"])]
    if isinstance(document.get("layers"), list):
        document["layers"] = expand_layers(document, *_first_names(document))
    document.pop("blocks", None)
    return document


def _data_sources(data: Section, folder: Path) -> Section:
    """Give each feed the fields that stand directly under `data`."""
    shared = [key for key in data if key not in PHASES]
    for key in shared:
        if key not in DataSource.model_fields:
            fix = suggestion(key, [*PHASES, *DataSource.model_fields])
            refuse_field(f"unknown field 'data.{key}'", data.origin.of(key), fix=fix)

    spelled = Section(data.origin.location)
    for phase in [phase for phase in PHASES if phase in data] or ["train"]:
        location, data_sources = data.origin.of(phase), []
        for given in _as_list(data.get(phase, Section(location))):
            own = given if isinstance(given, Section) else Section(location, source=given)
            data_source = Section(own.origin.location)
            data_source.take(data, (key for key in shared if key != "augment" or phase == "train"))
            data_source.take(own, own)
            data_source.update(
                {
                    key: _beside(data_source[key], folder)
                    for key in DataSource.path_fields
                    if key in data_source
                }
            )
            data_sources.append(data_source)
        spelled.put(phase, data_sources, location)
    return spelled


def _beside(path: Any, folder: Path) -> Any:
    """A path that starts with `./` is looked for beside the job first."""
    if isinstance(path, str) and (plain := forward_slashes(path)).startswith("./"):
        return str(folder / plain) if exists(folder / plain) else path
    return path


def _first_names(document: Section) -> tuple[str, str]:
    """What the first layer reads, and what a loss takes for the labels."""
    data, inputs = document.get("data"), document.get("inputs")
    data_sources = (
        [data_source for of_phase in data.values() for data_source in of_phase]
        if type(data) is Section
        else []
    )
    if data_sources:
        return data_sources[0].get("name", "data"), data_sources[0].get("label_name", "label")
    return next(iter(inputs), "data") if isinstance(inputs, dict) else "data", "label"


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


READER = JobReader(recognises, lambda job: read(job.text, job.path), (".yaml", ".yml"))
