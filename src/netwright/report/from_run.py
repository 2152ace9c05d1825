"""Reporting on a run afterwards, from what its folder holds."""

from contextlib import closing
from pathlib import Path

from netwright.findings import Location, input_error
from netwright.formats.native.folder import RunFolder
from netwright.io.files import exists, require
from netwright.model import output_kinds
from netwright.model.overwriting import Destination, require_writable
from netwright.report.events import EventWriter
from netwright.report.logs import read_metrics, read_monitor, tensor_label


def open_run(path: Path) -> RunFolder:
    """Return the run folder at a path, or refuse one that lacks a job or metrics."""
    folder = RunFolder(require(path))
    for file in (folder.job, folder.metrics):
        if not exists(file):
            cause = f"it has no {file.name}" if path.is_dir() else "it is a file"
            fix = "give the folder that `train` wrote"
            raise input_error("unknown-format", f"no run folder: {cause}", Location(path), fix=fix)
    return folder


def require_report_writable(folder: RunFolder, out: Path | None, *, overwrite: bool) -> None:
    """Refuse a path for the report that is one of the run's other files, or would lose a file."""
    inputs = (file for file in folder.files() if file != folder.report)
    destination = Destination(out or folder.report, output_kinds.REPORT)
    require_writable([destination], inputs, overwrite=overwrite)


def write_events(folder: RunFolder) -> Path:
    """Write a run's logs as TensorBoard events, and return their folder.

    They replace those of an earlier call, and are kept apart from any that the run wrote itself.
    """
    path = folder.path / "tensorboard" / "report"
    with closing(EventWriter(path, "report")) as events:
        for scores in read_metrics(folder):
            events.add(*scores)
        for reading in read_monitor(folder):
            prefix = f"{reading.kind}/{tensor_label(reading.layer, reading.name)}"
            events.add(reading.step, prefix, reading.numbers())
    return path
