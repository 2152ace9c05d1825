"""Looking over the data of a phase, for every fault at once."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from netwright.data.datasets.base import Dataset
from netwright.data.datasets.boxes import BoxDataset
from netwright.data.datasets.faults import collapsed
from netwright.data.datasets.images import ImageDataset
from netwright.data.datasets.sampling import quick_sample_size, spread
from netwright.data.datasets.sources import open_dataset
from netwright.data.images.decoding import ends_well, is_turned
from netwright.data.images.statistics import read_statistic
from netwright.data.loader import require_fit
from netwright.findings import Faults, Finding, InputError, finding, input_error, listening
from netwright.io.files import exists
from netwright.io.progress import tracked
from netwright.spec.data_source import DataSource
from netwright.spec.graph import Graph
from netwright.spec.types import Array
from netwright.tasks import labels
from netwright.tasks.classes import IndexLimit, index_limits

_ORDER_GLANCES = 4000
_ODD_ENDS = 100
"""Such files that it decodes. Some cameras append data to every image."""


def check_samples(graph: Graph, *, most: int | None) -> list[Finding]:
    """The faults of the phase's own feeds. Of each, `most` images are decoded, or all if None."""
    found: list[Finding] = []
    with listening(found.append):
        for data_source in graph.job.data.of(graph.phase):
            faults = Faults()
            for name in ("mean", "std"):
                with faults.gathering():
                    read_statistic(data_source, name)
            if data_source.source:
                with faults.gathering():
                    dataset = open_dataset(
                        data_source, graph.job.classes, graph.job.path_map, found
                    )
                    found += _check_dataset(graph, data_source, dataset, most)
            found += faults.found
    return list(dict.fromkeys(found))


def _check_dataset(
    graph: Graph, data_source: DataSource, dataset: Dataset, most: int | None
) -> list[Finding]:
    limits, faults = index_limits(graph.nodes), Faults()
    decoded = spread(len(dataset), most)
    seen = sorted({*decoded, *spread(len(dataset), quick_sample_size(dataset))})
    own = _holds_labels(graph, data_source, dataset)
    limit, turned = None if own else limits.get(graph.fed(data_source.name)), []
    chosen = sorted({*decoded, *_suspects(dataset, seen)})
    for index in tracked(chosen, f"reading the {graph.phase} data"):
        with faults.gathering():
            values, _ = dataset.record(index)
            require_fit(dataset, data_source, index, values.shape)
            _require_sound(dataset, index, values, limit)
            if (data := dataset.encoded(index)) and is_turned(data):
                turned.append(index)

    found = []
    if isinstance(dataset, BoxDataset):
        found += labels.bad_box_classes(graph, data_source, dataset)
    elif own or data_source.labelled:
        read = _labels(graph, data_source, dataset, seen, faults)
        limit = limits.get(graph.fed(data_source.name if own else data_source.label_name))
        found += labels.bad_labels(dataset, read, limit)
        if _is_read_in_order(graph, data_source, dataset):
            found += _sorted(graph, data_source, dataset, read)
    return [*found, *_by_kind(faults.found), *_turned(dataset, turned, len(chosen))]


def check_order(graph: Graph, data_source: DataSource, dataset: Dataset) -> list[Finding]:
    """The quick look of a run, which meets any damaged record by itself."""
    if not _is_read_in_order(graph, data_source, dataset):
        return []
    seen = spread(len(dataset), min(quick_sample_size(dataset), _ORDER_GLANCES))
    return _sorted(
        graph, data_source, dataset, _labels(graph, data_source, dataset, seen, Faults())
    )


def _holds_labels(graph: Graph, data_source: DataSource, dataset: Dataset) -> bool:
    """Whether its records are themselves labels, as those of an HDF5 layer's second top are."""
    limit = index_limits(graph.nodes).get(graph.fed(data_source.name))
    is_class = limit is not None and limit.reader.is_score
    return is_class and not data_source.labelled and math.prod(dataset.shape) == 1


def _labels(
    graph: Graph, data_source: DataSource, dataset: Dataset, indices: Sequence[int], faults: Faults
) -> labels.Labels:
    if not _holds_labels(graph, data_source, dataset):
        return labels.read_labels(dataset, indices, faults)
    values = {}
    for index in indices:
        with faults.gathering():
            record, _ = dataset.record(index)
            _require_sound(dataset, index, record, None)
            values[index] = record.flat[0]
    return labels.Labels(np.array(list(values), np.intp), np.array(list(values.values())))


def _is_read_in_order(graph: Graph, data_source: DataSource, dataset: Dataset) -> bool:
    """Whether a net trains on its classes as they are stored."""
    if (
        graph.phase != "train"
        or data_source.shuffle is not False
        or isinstance(dataset, BoxDataset)
    ):
        return False
    has_classes = data_source.labelled and graph.fed(data_source.label_name) in index_limits(
        graph.nodes
    )
    return has_classes or _holds_labels(graph, data_source, dataset)


def _sorted(
    graph: Graph, data_source: DataSource, dataset: Dataset, read: labels.Labels
) -> list[Finding]:
    return labels.sorted_by_class(
        dataset, data_source, read, data_source.batch * graph.job.solver.accumulate
    )


def _suspects(dataset: Dataset, indices: Sequence[int]) -> Iterable[int]:
    """Image files that are absent or end oddly; or all records, where none is decoded."""
    if isinstance(dataset, ImageDataset):
        odd = [index for index in indices if not ends_well(dataset.file(index))]
        return [*odd[:_ODD_ENDS], *(i for i in odd[_ODD_ENDS:] if not exists(dataset.file(i)))]
    try:
        return [] if dataset.encoded(0) else indices
    except InputError:
        return []


def _require_sound(dataset: Dataset, index: int, values: Array, limit: IndexLimit | None) -> None:
    if values.dtype.kind == "f" and not (finite := np.isfinite(values)).all():
        location, record = dataset.locate(index)
        first = np.unravel_index(finite.argmin(), values.shape)
        message = (
            f"{record} has {np.count_nonzero(~finite)} value(s) that are NaN or infinite, "
            f"the first being {values[first]} at {list(map(int, first))}"
        )
        raise input_error("bad-record", message, location, fix="correct or remove the record")
    if limit and (at := limit.first_breach(values.ravel())) is not None:
        location, record = dataset.locate(index)
        takes = f"the layer takes 0 to {limit.entries - 1}"
        message = f"{record} has the label {values.flat[at]:g}, but {takes}"
        raise input_error("bad-label", message, location, layer=limit.reader.layer.shown_name)


def _by_kind(found: Iterable[Finding]) -> list[Finding]:
    kinds = defaultdict(list)
    for each in dict.fromkeys(found):
        kinds[each.code, each.fix].append(each)
    return [each for kind in kinds.values() for each in collapsed(kind)]


def _turned(dataset: Dataset, indices: list[int], read: int) -> list[Finding]:
    if not indices:
        return []
    location, record = dataset.locate(indices[0])
    policy = ", and their boxes must be those of the upright image" * isinstance(
        dataset, BoxDataset
    )
    message = (
        f"{len(indices):,} of the {read:,} images read have an EXIF rotation, such as {record}; "
        f"they are turned upright, as a viewer shows them{policy}"
    )
    return [finding("exif-rotation", message, location, severity="note")]
