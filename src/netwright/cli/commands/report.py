"""The `report` command, which writes an HTML page about a run."""

from dataclasses import dataclass
from pathlib import Path

from netwright.cli.output import Output
from netwright.cli.results import Result, optional
from netwright.report.from_run import open_run, require_report_writable, write_events
from netwright.report.run_report import write_report


@dataclass
class ReportResult(Result):
    """The folder of TensorBoard events and the page, each once it has been written."""

    tensorboard: Path | None = optional()
    file: Path | None = optional()


def report(
    output: Output, run: Path, out: Path | None, tensorboard: bool, *, overwrite: bool
) -> ReportResult:
    """Write a run's page, and its TensorBoard events if they are asked for."""
    folder = open_run(run)
    require_report_writable(folder, out, overwrite=overwrite)
    output.result = result = ReportResult()
    if tensorboard:
        result.tensorboard = write_events(folder)
        output.say(f"Wrote TensorBoard events in {result.tensorboard}")
    result.file = write_report(folder, out)
    output.say(f"Wrote {result.file}")
    return result
