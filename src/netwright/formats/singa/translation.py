"""The context that the translator of a layer type works in, and the table of translators."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from netwright.findings import InputError, Location, input_error, note
from netwright.formats.proto.schema import Message
from netwright.formats.singa.params import ROLES, Owners, translate_params
from netwright.spec.document import Section
from netwright.spec.registry import Registry


class Source(NamedTuple):
    """What a layer gets from one of its `srclayers`."""

    value: str
    labels: str | None = None
    """The name of the labels, which only an input layer has."""


class Wiring(NamedTuple):
    """What a layer reads in a phase, and whether any layer reads it."""

    sources: tuple[Source, ...]
    is_read: bool


@dataclass(frozen=True)
class LayerContext:
    """A layer of the file, with what it is wired to."""

    conf: Message
    wiring: Wiring
    owners: Owners

    @property
    def name(self) -> str:
        return str(self.conf["name"])

    @property
    def values(self) -> list[str]:
        return [source.value for source in self.wiring.sources]

    def make(
        self, kind: str, inputs: list[str] | None = None, suffix: str = "", **options: Any
    ) -> Section:
        """Return a native layer with this one's name and, by default, its inputs."""
        layer = Section(self.conf.location, type=kind, name=self.name + suffix, **options)
        layer.put("from", self.values if inputs is None else inputs, self.conf.at("srclayers"))
        return layer

    def with_params(self, layer: Section, fewest: int, most: int) -> list[Section]:
        """Give a layer the settings of its `param` entries, whose number must be in this range."""
        count = len(self.conf["param"])
        if not fewest <= count <= most:
            wanted = fewest if fewest == most else f"{fewest} or {most}"
            message = f"it needs {wanted} param entries, but has {count}"
            raise self.fault(message, self.conf.location)
        layer.put("params", translate_params(self.conf, ROLES, self.owners), self.conf.at("param"))
        return [layer]

    def scores_and_labels(self) -> list[str]:
        """Return the two inputs of a loss or an accuracy."""
        sources = self.wiring.sources
        if len(sources) != 2 or sources[1].labels is None:
            message = "it needs two sources: the scores, then a store layer that has labels"
            raise self.fault(message, self.conf.at("srclayers"))
        return [sources[0].value, sources[1].labels]

    def fault(self, message: str, location: Location) -> InputError:
        return input_error("bad-value", message, location, layer=self.name)

    def differs(self, message: str, location: Location) -> None:
        """Note a fault of SINGA's that is not reproduced here."""
        note("original-fault", message, location, layer=self.name)


TRANSLATORS: Registry[str, Callable[[LayerContext], list[Section]]] = Registry()
translates = TRANSLATORS.register
