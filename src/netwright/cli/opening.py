"""Opening a model as the options say, and keeping a command from writing over what it reads."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from netwright.cli.options import Common
from netwright.formats.files import exists
from netwright.run.model import Model, open_model
from netwright.spec.findings import Place, refusal
from netwright.spec.graph import Graph
from netwright.spec.types import Phase


def model_of(
    path: Path, common: Common, weights: Sequence[Path] | None = None, phase: Phase | None = "test"
) -> Model:
    return open_model(path, phase, weights=weights, settings=common.settings, shapes=common.shapes)


def graph_of(model: Model, phase: Phase | None) -> Graph:
    return model.graph(phase or model.job.main_phase)


def require_apart(targets: Iterable[Path], sources: Sequence[Path]) -> None:
    for target in filter(exists, targets):
        if any(exists(source) and target.samefile(source) for source in sources):
            message = "this command reads it, and would write over it"
            raise refusal("file-exists", message, Place(target), fix="choose another name")
