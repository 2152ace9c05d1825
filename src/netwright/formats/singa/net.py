"""Translating a `neuralnet` block to data sources and layers: their phases, order and wiring."""

from collections import defaultdict
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from heapq import heappop, heappush

from netwright.findings import MAX_FAULTS, Faults, input_error, suggestion
from netwright.formats.proto.schema import Message
from netwright.formats.singa.datasets import DATASET_TYPES, translate_dataset
from netwright.formats.singa.layers import refuse_unsupported, translate_layer
from netwright.formats.singa.params import Owners
from netwright.formats.singa.translation import Source, Wiring
from netwright.spec.document import Section
from netwright.spec.types import Phase

_PHASE_NAMES: dict[Phase, str] = {"train": "kTrain", "val": "kVal", "test": "kTest"}


def translate_net(conf: Message) -> tuple[Section, list[Section]]:
    """Return a job's `data` section and its layers."""
    net: Message = conf["neuralnet"]
    if net["unroll_len"] > 1 or net["layer_group"]:
        location = net.at("layer_group" if net["layer_group"] else "unroll_len")
        raise input_error("unsupported", "unrolled nets (kBPTT) are not supported", location)
    written = list(_flattened(net["layer"]))
    _check(written)
    ordered = _in_running_order(written)

    faults = Faults()
    owners = Owners(written, faults)
    labels = _label_names(written)
    data = Section(net.location)
    versions = defaultdict(list)
    for phase in _phases_in_use(conf, written):
        present = [layer for layer in written if phase in _phases(layer)]
        wire = _Wirer(present, labels)
        for layer in present:
            with faults.gathering():
                if layer["type"] in DATASET_TYPES:
                    data_source = translate_dataset(layer, labels[layer["name"]])
                    data.setdefault(phase, []).append(data_source)
                else:
                    versions[id(layer)].append((phase, wire(layer)))

    layers = []
    for layer in ordered:
        # A layer is translated once for each way in which the phases wire it.
        for wiring in dict.fromkeys(wiring for _, wiring in versions[id(layer)]):
            phases = [phase for phase, other in versions[id(layer)] if other == wiring]
            with faults.gathering():
                for part in translate_layer(layer, wiring, owners):
                    _set_placement(part, layer, phases, net)
                    layers.append(part)
    faults.raise_any()
    return data, layers


def _flattened(layers: list[Message]) -> Iterator[Message]:
    """Yield the layers, with each kPrefetch replaced by its sublayers. All data is prefetched."""
    for layer in layers:
        if layer["type"] != "kPrefetch":
            yield layer
            continue
        for inner in _flattened(layer["prefetch_conf"]["sublayers"]):
            if "include" not in inner and "exclude" not in inner:
                for rule in ("include", "exclude"):
                    for phase in layer[rule]:
                        inner.add(rule, phase, layer.at(rule))
            yield inner


def _check(layers: list[Message]) -> None:
    faults = Faults(MAX_FAULTS)
    names = {layer["name"] for layer in layers}
    includes = any("include" in layer for layer in layers)
    for layer in layers:
        with faults.gathering():
            refuse_unsupported(layer)
        for index, source in enumerate(layer["srclayers"]):
            if source not in names:
                message = f"its source '{source}' does not exist"
                location = layer.at("srclayers", index)
                fix = suggestion(source, sorted(names))
                faults.add(
                    input_error("unknown-name", message, location, layer=layer["name"], fix=fix)
                )
        if includes and "exclude" in layer:
            message = "a job uses 'include' or 'exclude', not both"
            faults.add(input_error("bad-value", message, layer.at("exclude"), layer=layer["name"]))
    faults.raise_any()


def _phases(layer: Message) -> list[Phase]:
    included = layer["include"] or _PHASE_NAMES.values()
    return [
        p for p, name in _PHASE_NAMES.items() if name in included and name not in layer["exclude"]
    ]


def _phases_in_use(conf: Message, layers: list[Message]) -> list[Phase]:
    """Return the job's phases. Nearly every layer is in kVal, but few jobs mean to validate."""
    datasets = (layer for layer in layers if layer["type"] in DATASET_TYPES)
    validates = conf["validate_steps"] > 0 or any("kVal" in layer["include"] for layer in datasets)
    return [phase for phase in _PHASE_NAMES if phase != "val" or validates]


def _in_running_order(layers: list[Message]) -> list[Message]:
    """Return the layers in the file's order, except that each comes after its sources."""
    positions = defaultdict(list)
    for position, layer in enumerate(layers):
        positions[layer["name"]].append(position)
    sorter: TopologicalSorter[int] = TopologicalSorter()
    for position, layer in enumerate(layers):
        sources = (index for name in layer["srclayers"] for index in positions[name])
        phases = set(_phases(layer))
        sorter.add(position, *(index for index in sources if phases & set(_phases(layers[index]))))
    try:
        sorter.prepare()
    except CycleError as error:
        cycle = [layers[index] for index in error.args[1]]
        message = "the layers form a cycle: " + " -> ".join(layer["name"] for layer in cycle)
        raise input_error(
            "cycle", message, cycle[0].at("srclayers"), layer=cycle[0]["name"]
        ) from None

    ready: list[int] = []
    ordered = []
    while sorter.is_active():
        for position in sorter.get_ready():
            heappush(ready, position)
        position = heappop(ready)
        sorter.done(position)
        ordered.append(layers[position])
    return ordered


def _label_names(layers: list[Message]) -> dict[str, str]:
    """Name each input layer's labels: `label` for the first, and `<layer>.label` for others."""
    datasets = dict.fromkeys(layer["name"] for layer in layers if layer["type"] in DATASET_TYPES)
    names = {dataset: f"{dataset}.label" for dataset in datasets}
    if datasets and all(layer["name"] != "label" for layer in layers):
        names[next(iter(datasets))] = "label"
    return names


class _Wirer:
    """A function that returns what each layer of one phase really reads."""

    def __init__(self, layers: list[Message], labels: dict[str, str]) -> None:
        self._layers = {layer["name"]: layer for layer in layers}
        self._labels = labels
        self._readers: dict[str, list[tuple[int, int]]] = defaultdict(list)
        for layer in layers:
            for index, source in enumerate(layer["srclayers"]):
                self._readers[source].append((id(layer), index))

    def __call__(self, layer: Message) -> Wiring:
        sources = tuple(self._source(layer, index) for index in range(len(layer["srclayers"])))
        return Wiring(sources, is_read=bool(self._readers[layer["name"]]))

    def _source(self, reader: Message, index: int) -> Source:
        name = reader["srclayers"][index]
        source = self._layers.get(name)
        if source is None:  # not in this phase, which is an error only if the phase is used
            return Source(name, self._labels.get(name))
        if source["type"] == "kSlice":
            part = self._readers[name].index((id(reader), index))
            if part >= source["slice_conf"]["num_slices"]:
                message = f"it is reader {part + 1} of '{name}', which has only {part} part(s)"
                location = reader.at("srclayers", index)
                raise input_error("bad-value", message, location, layer=reader["name"])
            return Source(f"{name}.{part}" if part else name)
        labelled = source["type"] in DATASET_TYPES and source["store_conf"]["has_label"]
        return Source(name, self._labels[name] if labelled else None)


def _set_placement(part: Section, layer: Message, phases: list[Phase], net: Message) -> None:
    """Set the phases in which a layer runs, and how workers would partition it."""
    without_val = [phase for phase in _phases(layer) if phase != "val"]
    part["phases"] = _phases(layer) if phases == without_val else phases
    if layer.get("partition_dim", net["partition_dim"]) == 1:
        part["partition"] = "feature"
