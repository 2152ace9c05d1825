"""A run's report, and what the run leaves in its folder for it."""

import json
from contextlib import suppress
from pathlib import Path

from netwright.formats.files import write_text
from netwright.formats.native.folder import RunFolder
from netwright.report.outline import outline
from netwright.report.page import render
from netwright.spec.findings import FindingsError, listening
from netwright.spec.graph import Graph

SAMPLES = 16


def describe(folder: RunFolder, graph: Graph) -> None:
    """Keep the net and some of its inputs, so that a report needs no plugin, data or PyTorch."""
    write_text(folder.net, json.dumps(outline(graph)) + "\n")
    # The run reads the same records, and says in its own time what is wrong with them.
    with suppress(FindingsError), listening(lambda _: None):
        _write_samples(graph, folder.samples)


def write_report(folder: RunFolder, out: Path | None = None) -> Path:
    write_text(path := out or folder.report, render(folder))
    return path


def _write_samples(graph: Graph, path: Path) -> None:
    from netwright.data.pictures import picture_shape
    from netwright.report.sheet import write_sheet
    from netwright.run.samples import first_batch

    values, _ = first_batch(graph)
    if shape := picture_shape(values.shape[1:]):
        write_sheet(path, values[:SAMPLES].reshape(-1, *shape), [])
