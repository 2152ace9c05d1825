"""`report`."""

from contextlib import closing
from pathlib import Path

from netwright.cli.output import Output
from netwright.findings import Location, input_error
from netwright.formats.native.folder import RunFolder
from netwright.io.files import exists, require
from netwright.model import output_kinds
from netwright.model.overwriting import Destination, require_writable
from netwright.report.events import Events
from netwright.report.logs import read_metrics, read_monitor, tensor_label
from netwright.report.run_report import write_report


def report(
    output: Output, run: Path, out: Path | None, tensorboard: bool, *, overwrite: bool
) -> None:
    folder = _run_folder(run)
    read = (file for file in folder.files() if file != folder.report)
    destination = Destination(out or folder.report, output_kinds.REPORT)
    require_writable([destination], read, overwrite=overwrite)
    if tensorboard:
        output.results["tensorboard"] = events = _write_events(folder)
        output.say(f"Wrote TensorBoard events in {events}")
    output.results["file"] = page = write_report(folder, out)
    output.say(f"Wrote {page}")


def _run_folder(path: Path) -> RunFolder:
    folder = RunFolder(require(path))
    for file in (folder.job, folder.metrics):
        if not exists(file):
            cause = f"it has no {file.name}" if path.is_dir() else "it is a file"
            fix = "give the folder that `train` wrote"
            raise input_error("unknown-format", f"no run folder: {cause}", Location(path), fix=fix)
    return folder


def _write_events(folder: RunFolder) -> Path:
    """In place of those that this command wrote before, and apart from the run's own."""
    path = folder.path / "tensorboard" / "report"
    with closing(Events(path, "report")) as events:
        for scores in read_metrics(folder):
            events.add(*scores)
        for reading in read_monitor(folder):
            prefix = f"{reading.kind}/{tensor_label(reading.layer, reading.name)}"
            events.add(reading.step, prefix, reading.numbers())
    return path
