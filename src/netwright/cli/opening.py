"""Opening a model as a command's options say."""

import re
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path

from netwright.cli.options import CommonOptions, ImageOptions, image_size
from netwright.findings import Location, input_error
from netwright.model.model import Model
from netwright.model.opening import Source, open_model
from netwright.model.preprocessing_options import PreprocessingOptions
from netwright.spec.graph import Graph
from netwright.spec.types import Phase


def model_of(
    source: Source,
    common: CommonOptions,
    weights: Sequence[Path] | None = None,
    phase: Phase | None = "test",
) -> Model:
    """Open a model with the settings and shapes that the options give."""
    return open_model(
        source, phase, weights=weights, settings=common.settings, shapes=common.shapes
    )


def graph_of(model: Model, phase: Phase | None) -> Graph:
    """Return the net of a phase, by default that of the job's main phase."""
    return model.graph(phase or model.job.main_phase)


def preprocessing_options(images: ImageOptions) -> PreprocessingOptions:
    """Parse the text of the pre-processing options."""
    return PreprocessingOptions(
        mean=_mean(images.mean) if images.mean else None,
        scale=_numbers("--scale", images.scale) if images.scale else None,
        bgr=images.bgr,
        size=image_size(images.size) if images.size else None,
        like=images.like,
        names=images.names,
    )


def option_files(common: CommonOptions) -> list[Path]:
    """Return the files of `--data` and `--plugin`, which no output may replace."""
    return [file for file in (common.data, *(common.plugin or ())) if file]


def _mean(text: str) -> list[float] | Path:
    is_numbers = re.fullmatch(r"[-+\d.eE]+(,[-+\d.eE]+)*", text)
    return _numbers("--mean", text) if is_numbers else Path(text)


def _numbers(flag: str, text: str) -> list[float]:
    try:
        return [float(Fraction(part)) for part in text.split(",")]
    except (ValueError, ZeroDivisionError, OverflowError):
        message = f"expected numbers such as 0.5, 1/255 or 104,117,123, not '{text}'"
        raise input_error("bad-option", message, Location(flag)) from None
