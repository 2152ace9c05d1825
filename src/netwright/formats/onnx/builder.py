"""An ONNX graph under construction, and the table of each layer kind's exporter."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import helper, numpy_helper

from netwright.findings import InputError
from netwright.spec.graph import Node
from netwright.spec.layers import Layer
from netwright.spec.registry import Registry
from netwright.spec.types import Array, Arrays, Shape

Exporter = Callable[..., str | Sequence[str]]
"""Takes the layer, the Builder and the names of its inputs. Returns those of its outputs."""

EXPORTERS: Registry[type[Layer], Exporter] = Registry()
exports = EXPORTERS.register

END = 2**62
"""As the end of a slice: all the rest."""


class Builder:
    """Exporters write what holds for any batch and image size, or else set `fixes_size`."""

    node: Node
    """The one that is being exported."""

    def __init__(self, arrays: Arrays, reserved: Collection[str]) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, Array] = {}
        self.scope = ""
        """What the names of new nodes and values start with."""
        self.fixes_size = False
        self._arrays, self._taken = arrays, set(reserved)
        self._node_names: set[str] = set()

    def __call__(self, operator: str, *inputs: str | float, **attributes: Any) -> str:
        """Add an operator. A number among its inputs is a float32 constant, and "" is none."""
        return self.several(1, operator, *inputs, **attributes)[0]

    def several(
        self, count: int, operator: str, *inputs: str | float, **attributes: Any
    ) -> list[str]:
        names = [x if isinstance(x, str) else self.floats(x) for x in inputs]
        outputs = [_fresh(f"{self.scope}/{operator}", self._taken) for _ in range(count)]
        name = _fresh(f"{self.scope}/{operator}", self._node_names)
        self.nodes.append(helper.make_node(operator, names, outputs, name, **attributes))
        return outputs

    def floats(self, values: ArrayLike, name: str = "constant") -> str:
        return self._constant(np.asarray(values, np.float32), f"{self.scope}.{name}")

    def ints(self, values: ArrayLike) -> str:
        return self._constant(np.asarray(values, np.int64), f"{self.scope}.constant")

    def array(self, role: str) -> Array:
        return self._arrays[self.node.params[role]].reshape(self.node.slots[role].shape)

    def stored(self, role: str, trailing: int = 0) -> str:
        """One of the layer's tensors, with axes of length 1 added at its end."""
        array, name = self.array(role), self.node.params[role]
        array = array.reshape(array.shape + (1,) * trailing)
        is_there = name in self.constants and self.constants[name].shape == array.shape
        return name if is_there else self._constant(array, name)

    def optional(self, role: str) -> list[str]:
        return [self.stored(role)] if role in self.node.params else []

    def shape(self, position: int = 0) -> Shape:
        """Of an input, as the file declares it."""
        return self.node.inputs[position].shape

    def rank(self, position: int = 0) -> int:
        return len(self.shape(position))

    def sizes(self, x: str, start: int, stop: int = END) -> str:
        """Some of a value's sizes, as they are when the model runs."""
        return self.slice(self("Shape", x), [start], [stop], [0])

    def slice(self, x: str, starts: ArrayLike, stops: ArrayLike, axes: ArrayLike) -> str:
        return self("Slice", x, *map(self.ints, (starts, stops, axes)))

    def reshape(self, x: str, *parts: str | Sequence[int]) -> str:
        """The shape is joined from lists and from results of `sizes`."""
        if any(isinstance(part, str) for part in parts):
            names = [part if isinstance(part, str) else self.ints(part) for part in parts if part]
            return self("Reshape", x, self("Concat", *names, axis=0))
        return self("Reshape", x, self.ints([size for part in parts for size in part]))

    def rows(self, x: str, axis: int = 1) -> str:
        """With the axes from this one on as one."""
        return self("Flatten", x) if axis == 1 else self.reshape(x, [0] * axis, [-1])

    def times(self, x: str, factor: float) -> str:
        return x if factor == 1 else self("Mul", x, factor)

    def as_floats(self, x: str) -> str:
        return self("Cast", x, to=onnx.TensorProto.FLOAT)

    def as_ints(self, x: str) -> str:
        return self("Cast", x, to=onnx.TensorProto.INT64)

    def named(self, x: str, name: str, first_node: int) -> str:
        """Give a value its name: by renaming, if the nodes since `first_node` made it."""
        own = self.nodes[first_node:]
        if not any(x in node.output for node in own) or not x.startswith(f"{self.scope}/"):
            x, own = self("Identity", x), self.nodes[-1:]
        for names in (names for node in own for names in (node.input, node.output)):
            names[:] = [name if each == x else each for each in names]
        return name

    def fresh(self, name: str) -> str:
        return _fresh(name, self._taken)

    def name_node(self, node: onnx.NodeProto, name: str) -> None:
        node.name = _fresh(name, self._node_names)

    def initializers(self) -> list[onnx.TensorProto]:
        return [numpy_helper.from_array(array, name) for name, array in self.constants.items()]

    def refuse(self, reason: str) -> InputError:
        layer = self.node.layer
        fix = "cut the net before it, by naming the outputs"
        return layer.fault("not-exportable", f"it cannot be exported to ONNX: {reason}", fix=fix)

    def _constant(self, array: Array, name: str) -> str:
        self.constants[name := self.fresh(name)] = array
        return name


def _fresh(name: str, taken: set[str]) -> str:
    candidates = (f"{name}_{number}" if number else name for number in range(len(taken) + 1))
    taken.add(found := next(each for each in candidates if each not in taken))
    return found
