"""Looking over the data of a phase, for every fault at once."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from netwright.data.datasets.base import Store
from netwright.data.datasets.boxes import BoxStore
from netwright.data.datasets.faults import collapsed
from netwright.data.datasets.images import PictureStore
from netwright.data.datasets.sampling import glanced, spread
from netwright.data.datasets.sources import open_store
from netwright.data.images.decoding import ends_well, is_turned
from netwright.data.images.statistics import read_statistic
from netwright.data.loader import require_fit
from netwright.findings import Faults, Finding, InputError, finding, listening, refusal
from netwright.io.files import exists
from netwright.io.progress import tracked
from netwright.spec.feed import Feed
from netwright.spec.graph import Graph
from netwright.spec.types import Array
from netwright.tasks import labels
from netwright.tasks.classes import IndexLimit, index_limits

_ORDER_GLANCES = 4000
_ODD_ENDS = 100
"""Such files that it decodes. Some cameras append data to every picture."""


def check_records(graph: Graph, *, most: int | None) -> list[Finding]:
    """The faults of the phase's own feeds. Of each, `most` pictures are decoded, or all if None."""
    found: list[Finding] = []
    with listening(found.append):
        for feed in graph.job.data.of(graph.phase):
            faults = Faults()
            for name in ("mean", "std"):
                with faults.gathering():
                    read_statistic(feed, name)
            if feed.source:
                with faults.gathering():
                    store = open_store(feed, graph.job.classes, graph.job.path_map, found)
                    found += _check_store(graph, feed, store, most)
            found += faults.found
    return list(dict.fromkeys(found))


def _check_store(graph: Graph, feed: Feed, store: Store, most: int | None) -> list[Finding]:
    limits, faults = index_limits(graph.nodes), Faults()
    decoded = spread(len(store), most)
    seen = sorted({*decoded, *spread(len(store), glanced(store))})
    own = _holds_labels(graph, feed, store)
    limit, turned = None if own else limits.get(graph.fed(feed.name)), []
    chosen = sorted({*decoded, *_suspects(store, seen)})
    for index in tracked(chosen, f"reading the {graph.phase} data"):
        with faults.gathering():
            values, _ = store.record(index)
            require_fit(store, feed, index, values.shape)
            _require_sound(store, index, values, limit)
            if (data := store.encoded(index)) and is_turned(data):
                turned.append(index)

    found = []
    if isinstance(store, BoxStore):
        found += labels.bad_box_classes(graph, feed, store)
    elif own or feed.labelled:
        read = _labels(graph, feed, store, seen, faults)
        limit = limits.get(graph.fed(feed.name if own else feed.label_name))
        found += labels.bad_labels(store, read, limit)
        if _is_read_in_order(graph, feed, store):
            found += _sorted(graph, feed, store, read)
    return [*found, *_by_kind(faults.found), *_turned(store, turned, len(chosen))]


def check_order(graph: Graph, feed: Feed, store: Store) -> list[Finding]:
    """The quick look of a run, which meets any damaged record by itself."""
    if not _is_read_in_order(graph, feed, store):
        return []
    seen = spread(len(store), min(glanced(store), _ORDER_GLANCES))
    return _sorted(graph, feed, store, _labels(graph, feed, store, seen, Faults()))


def _holds_labels(graph: Graph, feed: Feed, store: Store) -> bool:
    """Whether its records are themselves labels, as those of an HDF5 layer's second top are."""
    limit = index_limits(graph.nodes).get(graph.fed(feed.name))
    is_class = limit is not None and limit.reader.is_score
    return is_class and not feed.labelled and math.prod(store.shape) == 1


def _labels(
    graph: Graph, feed: Feed, store: Store, indices: Sequence[int], faults: Faults
) -> labels.Labels:
    if not _holds_labels(graph, feed, store):
        return labels.read_labels(store, indices, faults)
    values = {}
    for index in indices:
        with faults.gathering():
            record, _ = store.record(index)
            _require_sound(store, index, record, None)
            values[index] = record.flat[0]
    return labels.Labels(np.array(list(values), np.intp), np.array(list(values.values())))


def _is_read_in_order(graph: Graph, feed: Feed, store: Store) -> bool:
    """Whether a net trains on its classes as they are stored."""
    if graph.phase != "train" or feed.shuffle is not False or isinstance(store, BoxStore):
        return False
    has_classes = feed.labelled and graph.fed(feed.label_name) in index_limits(graph.nodes)
    return has_classes or _holds_labels(graph, feed, store)


def _sorted(graph: Graph, feed: Feed, store: Store, read: labels.Labels) -> list[Finding]:
    return labels.sorted_by_class(store, feed, read, feed.batch * graph.job.solver.accumulate)


def _suspects(store: Store, indices: Sequence[int]) -> Iterable[int]:
    """Picture files that are absent or end oddly; or all records, where none is decoded."""
    if isinstance(store, PictureStore):
        odd = [index for index in indices if not ends_well(store.file(index))]
        return [*odd[:_ODD_ENDS], *(i for i in odd[_ODD_ENDS:] if not exists(store.file(i)))]
    try:
        return [] if store.encoded(0) else indices
    except InputError:
        return []


def _require_sound(store: Store, index: int, values: Array, limit: IndexLimit | None) -> None:
    if values.dtype.kind == "f" and not (finite := np.isfinite(values)).all():
        place, record = store.locate(index)
        first = np.unravel_index(finite.argmin(), values.shape)
        message = (
            f"{record} has {np.count_nonzero(~finite)} value(s) that are NaN or infinite, "
            f"the first being {values[first]} at {list(map(int, first))}"
        )
        raise refusal("bad-record", message, place, fix="correct or remove the record")
    if limit and (at := limit.first_breach(values.ravel())) is not None:
        place, record = store.locate(index)
        takes = f"the layer takes 0 to {limit.entries - 1}"
        message = f"{record} has the label {values.flat[at]:g}, but {takes}"
        raise refusal("bad-label", message, place, layer=limit.reader.layer.shown_name)


def _by_kind(found: Iterable[Finding]) -> list[Finding]:
    kinds = defaultdict(list)
    for each in dict.fromkeys(found):
        kinds[each.code, each.fix].append(each)
    return [each for kind in kinds.values() for each in collapsed(kind)]


def _turned(store: Store, indices: list[int], read: int) -> list[Finding]:
    if not indices:
        return []
    place, record = store.locate(indices[0])
    policy = ", and their boxes must be those of the upright picture" * isinstance(store, BoxStore)
    message = (
        f"{len(indices):,} of the {read:,} pictures read have an EXIF rotation, such as {record}; "
        f"they are turned upright, as a viewer shows them{policy}"
    )
    return [finding("exif-rotation", message, place, severity="note")]
