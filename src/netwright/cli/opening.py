"""Opening a model as the options say."""

import re
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

from netwright.cli.options import Common, Images, image_size
from netwright.findings import Location, input_error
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
    images: Images | None = None,
) -> Model:
    settings, changes = common.settings, _preprocess(images, common) if images else None
    if images and images.names:
        settings["classes"] = [name for _, name in read_lines(images.names)]
    return open_model(
        source, phase, weights=weights, settings=settings, shapes=common.shapes, preprocess=changes
    )


def _preprocess(images: Images, common: Common) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    if images.like:
        job = dialects.read_job(images.like, common.path_map)
        job = with_found_paths(job.but(path_map=common.path_map), images.like.parent)
        steps = next(iter(job.data_sources("test")), job.preprocess)
        changes = steps.model_dump(include={"mean", "std", "channel_order", "decoding"})
    if images.mean:
        is_numbers = re.fullmatch(r"[-+\d.eE]+(,[-+\d.eE]+)*", images.mean)
        if is_numbers:
            changes["mean"] = _numbers("--mean", images.mean)
        else:
            changes["mean"] = str(require(Path(images.mean)).absolute())
    if images.scale:
        if 0 in (factors := _numbers("--scale", images.scale)):
            raise input_error(
                "bad-option", "a scale of 0 leaves nothing of the image", Location("--scale")
            )
        changes["std"] = [1 / factor for factor in factors]
    if images.bgr is not None:
        changes["channel_order"] = "bgr" if images.bgr else "rgb"
    if images.size:
        changes["size"] = image_size(images.size)
    return changes


def _numbers(option: str, text: str) -> list[float]:
    try:
        return [float(Fraction(part)) for part in text.split(",")]
    except (ValueError, ZeroDivisionError, OverflowError):
        message = f"expected numbers such as 0.5, 1/255 or 104,117,123, not '{text}'"
        raise input_error("bad-option", message, Location(option)) from None


def graph_of(model: Model, phase: Phase | None) -> Graph:
    return model.graph(phase or model.job.main_phase)


def option_files(common: Common, images: Images | None = None) -> list[Path]:
    """Return the files that options name, and that the command reads besides the job's."""
    named = (images.names, images.like, images.mean) if images else ()
    return [Path(file) for file in (common.data, *(common.plugin or ()), *named) if file]
