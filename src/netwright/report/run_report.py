"""A run's report, and what the run leaves in its folder for it."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from netwright.data.datasets.base import Dataset
from netwright.findings import FindingsError, redirect_findings
from netwright.formats.native.folder import RunFolder
from netwright.io.files import write_text
from netwright.report.outline import outline
from netwright.report.page import render
from netwright.spec.graph import Graph

_SAMPLES = 16
_LARGE_SAMPLES = 4
"""The number of samples that are drawn if a side is longer than `_LARGE_SIDE`."""
_LARGE_SIDE = 300


def write_net_and_samples(
    folder: RunFolder, graph: Graph, datasets: Mapping[str, Dataset] = {}
) -> None:
    """Save the net and some of its inputs, so that a report needs no plugin, data or PyTorch."""
    from netwright.report.samples import first_batch, write_first_batch  # it loads PyTorch

    write_text(folder.net, json.dumps(outline(graph)) + "\n")
    is_large = any(side > _LARGE_SIDE for value in graph.sources for side in value.shape[2:])
    # The run reads the same samples, and says in its own time what is wrong with them.
    with suppress(FindingsError), redirect_findings(lambda _: None):
        count = _LARGE_SAMPLES if is_large else _SAMPLES
        write_first_batch(graph, folder.samples, count, first_batch(graph, count, datasets))


def write_report(folder: RunFolder, out: Path | None = None) -> Path:
    """Write a run's HTML page, by default into its folder, and return the page's path."""
    write_text(path := out or folder.report, render(folder))
    return path
