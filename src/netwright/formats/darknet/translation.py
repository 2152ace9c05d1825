"""What the translator of a section is given, and the table of translators."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from netwright.findings import InputError, Location
from netwright.formats.darknet.cfg import Options
from netwright.spec.document import Section, as_document
from netwright.spec.layers import KINDS
from netwright.spec.registry import Registry
from netwright.spec.types import Shape

IMAGE, LABELS = "data", "label"


@dataclass
class Net:
    """What the translators of one file share."""

    options: Options
    sections: list[Options]
    shapes: dict[str, Shape]
    """Of the values that are sound so far."""
    parts: list["Part"] = field(default_factory=list)
    values: list[str] = field(default_factory=list)
    """The value that each section stands for."""
    heads: list["Part"] = field(default_factory=list)
    losses: list[Section] = field(default_factory=list)
    lacking: list[tuple[str, Location]] = field(default_factory=list)
    """What its training needs, and netwright does not have."""

    def lacks(self, options: Options, *keys: str) -> None:
        self.lacking += [(f"'{key}' in [{options.kind}]", options.at(key)) for key in keys]


class Part:
    """A section, and the layers that it becomes. Each reads the one before, unless told otherwise.

    The first layer has the section's name, `layerK`, and the last one's output has it too.
    """

    def __init__(self, net: Net, options: Options) -> None:
        self.net, self.options, self.index = net, options, len(net.parts)
        self.name = f"layer{self.index}"
        self.input = self.value = net.values[-1] if net.values else IMAGE
        self.layers: list[Section] = []
        self.branches: list[Section] = []
        """Layers beside the way to its output: losses and boxes."""

    def add(self, kind: str, *inputs: str, **fields: Any) -> Section:
        layer = self._layer(kind, inputs or [self.value], fields)
        self.value = layer["name"]
        if not self.layers:
            layer.update(name=self.name, outputs=[self.value])
        self.layers.append(layer)
        return layer

    def branch(self, kind: str, *inputs: str, **fields: Any) -> Section:
        self.branches.append(layer := self._layer(kind, inputs, fields))
        return layer

    def blame(self, layer: Section, **keys: str) -> None:
        """Have a layer's fields stand at the lines of the keys that they came from."""
        layer.origin.fields.update({name: self.options.at(key) for name, key in keys.items()})

    def close(self) -> None:
        if self.layers:
            last = self.layers[-1]
            last["outputs"] = [] if last["name"] == self.name else [self.name]
            if self.value in self.net.shapes:
                self.net.shapes[self.name] = self.net.shapes[self.value]
            self.value = self.name
        self.net.parts.append(self)
        self.net.values.append(self.value)

    def earlier(self, key: str, number: int) -> int:
        """The section that a relative or an absolute number names."""
        if not 0 <= (index := self.index + number if number < 0 else number) < self.index:
            message = f"{key}={number} names layer {index}, which is not before this one"
            raise self.options.fault("unknown-name", message, key)
        return index

    def sources(self, key: str) -> list[str]:
        if not (numbers := self.options.wholes(key)):
            raise self.options.fault("missing-field", f"'{key}' is missing")
        return [self.net.values[self.earlier(key, number)] for number in numbers]

    def shape(self, value: str | None = None) -> Shape:
        """Raises Unsound where an earlier fault has left it unknown."""
        if (shape := self.net.shapes.get(value or self.value)) is None:
            raise Unsound
        return shape

    def size(self) -> int:
        return math.prod(self.shape()[1:])

    def _layer(self, kind: str, inputs: Any, fields: dict[str, Any]) -> Section:
        taken = sum(layer["type"] == kind for layer in (*self.layers, *self.branches))
        name = f"{self.name}/{kind}{taken + 1 if taken else ''}"
        document = {"type": kind, "name": name, "from": list(inputs), **fields}
        layer: Section = as_document(document, self.options.location)
        try:
            shapes = KINDS[kind].model_validate(layer).shapes([self.net.shapes[x] for x in inputs])
            self.net.shapes[name] = shapes[0]
        except (InputError, KeyError, ValueError):
            pass  # the job's own validation names it
        return layer


class Unsound(Exception):
    """A section cannot be translated, because of a fault in an earlier one."""


TRANSLATORS: Registry[str, Callable[[Part, Options], object]] = Registry()
translates = TRANSLATORS.register
