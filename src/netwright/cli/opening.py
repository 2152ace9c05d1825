"""Opening a model as the options say."""

import re
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

from netwright.cli.options import Common, Pictures, picture_size
from netwright.findings import Place, refusal
from netwright.formats import dialects
from netwright.io.files import read_lines, require
from netwright.io.paths import with_found_paths
from netwright.model.opening import Model, Source, open_model
from netwright.spec.graph import Graph
from netwright.spec.types import Phase


def model_of(
    source: Source,
    common: Common,
    weights: Sequence[Path] | None = None,
    phase: Phase | None = "test",
    pictures: Pictures | None = None,
) -> Model:
    settings, changes = common.settings, _preprocess(pictures, common) if pictures else None
    if pictures and pictures.names:
        settings["classes"] = [name for _, name in read_lines(pictures.names)]
    return open_model(
        source, phase, weights=weights, settings=settings, shapes=common.shapes, preprocess=changes
    )


def _preprocess(pictures: Pictures, common: Common) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    if pictures.like:
        job = dialects.read_job(pictures.like, common.path_map)
        job = with_found_paths(job.but(path_map=common.path_map), pictures.like.parent)
        steps = next(iter(job.feeds("test")), job.preprocess)
        changes = steps.model_dump(include={"mean", "std", "channel_order", "decoding"})
    if pictures.mean:
        is_numbers = re.fullmatch(r"[-+\d.eE]+(,[-+\d.eE]+)*", pictures.mean)
        if is_numbers:
            changes["mean"] = _numbers("--mean", pictures.mean)
        else:
            changes["mean"] = str(require(Path(pictures.mean)).absolute())
    if pictures.scale:
        if 0 in (factors := _numbers("--scale", pictures.scale)):
            raise refusal(
                "bad-option", "a scale of 0 leaves nothing of the picture", Place("--scale")
            )
        changes["std"] = [1 / factor for factor in factors]
    if pictures.bgr is not None:
        changes["channel_order"] = "bgr" if pictures.bgr else "rgb"
    if pictures.size:
        changes["size"] = picture_size(pictures.size)
    return changes


def _numbers(option: str, text: str) -> list[float]:
    try:
        return [float(Fraction(part)) for part in text.split(",")]
    except (ValueError, ZeroDivisionError, OverflowError):
        message = f"expected numbers such as 0.5, 1/255 or 104,117,123, not '{text}'"
        raise refusal("bad-option", message, Place(option)) from None


def graph_of(model: Model, phase: Phase | None) -> Graph:
    return model.graph(phase or model.job.main_phase)


def option_files(common: Common, pictures: Pictures | None = None) -> list[Path]:
    """Return the files that options name, and that the command reads besides the job's."""
    named = (pictures.names, pictures.like, pictures.mean) if pictures else ()
    return [Path(file) for file in (common.data, *(common.plugin or ()), *named) if file]
