"""A net file: which of its layers are active in each state, and what they become."""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from netwright.findings import Faults, Location, input_error, suggestion, warn
from netwright.formats.caffe import data_sources, fields, forks, layers, losses  # noqa: F401 (they register)
from netwright.formats.caffe.params import Sharing
from netwright.formats.caffe.translation import TRANSLATORS, Given
from netwright.formats.caffe.upgrade import layers_of
from netwright.formats.proto.schema import Message, bind, untyped
from netwright.formats.proto.text_format import Entry, children, text_of
from netwright.io.paths import Finder
from netwright.spec.document import Section
from netwright.spec.layers.plugin import PLUGINS
from netwright.spec.types import Phase

_SSD_TRAINING = "belongs to SSD's training, which is not supported; a deploy file does run"
UNSUPPORTED = {
    **dict.fromkeys(["RNN", "LSTM", "LSTMUnit"], "is recurrent, and such layers are not supported"),
    **dict.fromkeys(["WindowData", "Filter"], "is not supported"),
    **dict.fromkeys(
        ["AnnotatedData", "MultiBoxLoss", "DetectionEvaluate", "SmoothL1Loss"], _SSD_TRAINING
    ),
}
TYPES = [*data_sources.INPUT_TYPES, *data_sources.DATA_SOURCE_TYPES, *TRANSLATORS]
_PLACING = {name: fields.LAYER[name] for name in ("name", "type", "include", "exclude")}


@dataclass(frozen=True)
class State:
    phase: str
    level: int = 0
    stages: frozenset[str] = frozenset()

    def merged(self, state: Message) -> "State":
        changes = {name: state[name] for name in ("phase", "level") if name in state}
        return replace(self, stages=self.stages | set(state["stage"]), **changes)

    def meets(self, rule: Message) -> bool:
        return (
            ("phase" not in rule or rule["phase"] == self.phase)
            and ("min_level" not in rule or self.level >= rule["min_level"])
            and ("max_level" not in rule or self.level <= rule["max_level"])
            and self.stages.issuperset(rule["stage"])
            and self.stages.isdisjoint(rule["not_stage"])
        )


class NetFile:
    def __init__(self, entries: list[Entry], location: Location) -> None:
        self._entries = entries
        self.conf = bind(
            [e for e in entries if e.name not in ("layer", "layers")],
            fields.NET,
            location,
            also=["layer"],
        )

    @functools.cached_property
    def layers(self) -> list[Entry]:
        return layers_of(self._entries)


def translate_nets(nets: Mapping[Phase, tuple[NetFile, State]], finder: Finder) -> Section:
    """The inputs, data and layers of a job whose phases are these nets."""
    first = next(iter(nets.values()))[0].conf
    builder = _Builder(first.location, finder)
    for net in dict.fromkeys(net for net, _ in nets.values()):
        with builder.faults.gathering():
            builder.add_net(
                net, {phase: state for phase, (own, state) in nets.items() if own is net}
            )
    builder.faults.raise_any()
    _part_namesakes(builder.job["layers"])
    return builder.job


class _Builder:
    def __init__(self, location: Location, finder: Finder) -> None:
        self.faults, self._sharing, self._finder = Faults(), Sharing(), finder
        self.job = Section(location, inputs=Section(location), data=Section(location), layers=[])
        self.job["preprocess"] = Section(location, channel_order="bgr")

    def add_net(self, net: NetFile, states: Mapping[Phase, State]) -> None:
        self._add_inputs(data_sources.declared_inputs(net.conf), list(states))
        active = []
        for entry in net.layers:
            with self.faults.gathering():
                if phases := self._phases(entry, states):
                    active.append(given := self._checked(entry))
                    self._add_layer(given, phases)
        for given, message in _faults_in_place(active):
            warn("original-fault", message, given.conf.location, layer=given.name)

    def _phases(self, entry: Entry, states: Mapping[Phase, State]) -> list[Phase]:
        conf = bind([f for f in children(entry) if f.name in _PLACING], _PLACING, entry.location)
        if conf["include"] and conf["exclude"]:
            message = "it has both include and exclude rules"
            raise input_error("bad-value", message, conf.at("exclude"), layer=conf["name"])
        rules, wanted = conf["include"] or conf["exclude"], bool(conf["include"])
        return [phase for phase, state in states.items() if any(map(state.meets, rules)) == wanted]

    def _checked(self, entry: Entry) -> Given:
        """The type comes first, so that a layer we lack is not blamed for its fields."""
        type_, name = ("".join(map(text_of, children(entry, key))) for key in ("type", "name"))
        location = next(iter(children(entry, "type")), entry).location
        name = name or next(map(text_of, children(entry, "top")), f"{type_}@{entry.location.line}")
        options: dict[str, Any] = {}
        own = children(entry)
        if type_ in PLUGINS:
            for key, value in untyped([f for f in own if f.name not in fields.LAYER]).items():
                options |= value if isinstance(value, dict) else {key: value}
            own = [field for field in own if field.name in fields.LAYER]
        elif type_ in UNSUPPORTED:
            raise input_error("unsupported", f"{type_} {UNSUPPORTED[type_]}", location, layer=name)
        elif type_ not in TYPES:
            fix = suggestion(type_, TYPES) or "a --plugin can serve a fork's layer"
            raise input_error(
                "unknown-type", f"unknown layer type '{type_}'", location, layer=name, fix=fix
            )
        conf = bind(own, fields.LAYER, entry.location, layer=name)
        return Given(conf, name, self._sharing, self._finder, options)

    def _add_layer(self, given: Given, phases: list[Phase]) -> None:
        type_ = given.conf["type"]
        if type_ in PLUGINS or type_ in TRANSLATORS:
            made = (forks.translate_plugin if type_ in PLUGINS else TRANSLATORS[type_])(given)
            for layer in made if isinstance(made, list) else [made]:
                layer["phases"] = phases
                self.job["layers"].append(layer)
        elif any(given.conf["loss_weight"]):
            raise given.fault("data cannot be a loss", given.conf.at("loss_weight"), "unsupported")
        elif type_ in data_sources.INPUT_TYPES:
            self._add_inputs(data_sources.translate_input(given), phases)
            if "transform_param" in given.conf:
                self.job["preprocess"] = data_sources.translate_preprocess(
                    given.conf["transform_param"]
                )
        else:
            for phase in phases:
                self.job["data"].setdefault(phase, []).extend(
                    data_sources.translate_data_sources(given, phase)
                )

    def _add_inputs(self, inputs: Section, phases: list[Phase]) -> None:
        """All phases have the same inputs. Where their batch sizes differ, the test's is kept."""
        known = self.job["inputs"]
        known.take(inputs, [name for name in inputs if name not in known or "test" in phases])


def _part_namesakes(made: list[Section]) -> None:
    """Layers of one net may share a name as long as no weights are looked up by it."""
    by_name = defaultdict(list)
    for layer in made:
        by_name[layer["name"]].append(layer)
    for name, namesakes in by_name.items():
        if not any(layer.get("params") or layer["type"] == "batch_norm" for layer in namesakes):
            for index, layer in enumerate(namesakes):
                if any({*layer["phases"]} & {*other["phases"]} for other in namesakes[:index]):
                    layer["name"] = f"{name}@{index + 1}"


def _faults_in_place(active: list[Given]) -> Iterator[tuple[Given, str]]:
    """The layers that work in place and that Caffe gets wrong for it."""
    views: dict[str, Given] = {}
    readers = Counter(
        name for each in active if each.bottoms != each.tops for name in {*each.bottoms}
    )
    for given in active:
        conf, rewritten = given.conf, set(given.bottoms[:1]) & set(given.tops)
        is_sum = conf["type"] == "Eltwise" and conf["eltwise_param"]["operation"] == "SUM"
        if rewritten and (is_sum or conf["type"] == "LRN"):
            yield given, f"in place, Caffe's {conf['type']} gives wrong values; these are right"
        for name in rewritten & views.keys():
            view = views[name]
            if readers[view.bottoms[0]] > 1 or len(view.tops) > 1:
                yield (
                    given,
                    f"in Caffe, but not here, it changes '{view.bottoms[0]}' for all its readers",
                )
        if conf["type"] in ("Split", "Flatten", "Reshape") and given.bottoms:
            views |= dict.fromkeys(given.tops, given)
