"""A region: consecutive steps that run as one program."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from netwright.engine.context import PassContext
from netwright.engine.cpu import xnor
from netwright.engine.cpu.recording import Layout, canonical
from netwright.engine.cpu.steps.base import EngineView, Step
from netwright.engine.cpu.tape import Key
from netwright.spec.graph import Value
from netwright.spec.types import Shape

SHAPES_KEPT = 128
"""The number of recordings that a region keeps. They are small, since they own no arena."""
Forms = tuple[tuple[Shape, Layout], ...]
"""The shape and the layout of each input."""


class Region(ABC):
    """Steps with the values that they read from outside, and those that are needed afterwards.

    On inputs that its kernels cannot take, a region runs its layers' formulas.
    """

    def __init__(
        self, steps: Sequence[Step], inputs: Sequence[Value], outputs: Sequence[Value]
    ) -> None:
        self.steps = steps
        self.nodes = [node for step in steps for node in step.nodes]
        self.inputs = inputs
        self.outputs = outputs

    def __call__(
        self, engine: EngineView, inputs: Sequence[Tensor], context: PassContext
    ) -> Sequence[Tensor]:
        layouts = tuple(map(_layout, inputs))
        if None not in layouts:
            pairs = zip(inputs, layouts, strict=True)
            operands = [canonical(x) if layout == "channels last" else x for x, layout in pairs]
            forms: Any = tuple(zip((x.shape for x in inputs), layouts, strict=True))
            if (outputs := self._run(engine, operands, forms, context)) is not None:
                return outputs
        values = {
            value: xnor.unpacked(x.numpy(), value.shape[1]) if layout == "packed" else x
            for value, x, layout in zip(self.inputs, inputs, layouts, strict=True)
        }
        engine.formulas(self.nodes, values, context)
        return [values[value] for value in self.outputs]

    @abstractmethod
    def _run(
        self, engine: EngineView, inputs: list[Tensor], forms: Forms, context: PassContext
    ) -> Sequence[Tensor] | None:
        """Run the program for these inputs, or return None if the kernels cannot answer."""

    def _tensors(self, engine: EngineView, context: PassContext) -> dict[Key, Tensor]:
        pairs = (pair for step in self.steps for pair in step.tensors(engine, context).items())
        return {key: canonical(x) for key, x in pairs}

    def _layouts(self, forms: Forms) -> dict[Value, Layout]:
        return {value: layout for value, (_, layout) in zip(self.inputs, forms, strict=True)}

    def _shapes(self, forms: Forms) -> dict[Value, Shape] | None:
        """Return the shape of every value, or None if a step does not fit those."""
        shapes = {
            value: (size[0], value.shape[1], *size[1:3]) if layout == "packed" else tuple(size)
            for value, (size, layout) in zip(self.inputs, forms, strict=True)
        }
        for node in self.nodes:
            sizes = [shapes[value] for value in node.inputs]
            shapes.update(zip(node.outputs, node.layer.shapes(sizes), strict=True))
            # The kernels check no bounds, so stored tensors must fit the inputs that they meet.
            slots = node.layer.slots(sizes)
            if any(slots[role].shape != slot.shape for role, slot in node.slots.items()):
                return None
        return shapes if all(step.fits(shapes) for step in self.steps) else None


def _layout(x: Tensor) -> Layout | None:
    """Return the layout in which a program is to get a tensor, or None if it cannot take it."""
    if x.dtype is torch.uint32:
        return "packed"
    if x.dtype is not torch.float32:
        return None
    is_planar = x.ndim == 4 and x.is_contiguous() and x.data_ptr() and not x.is_neg()
    if is_planar and not x.is_contiguous(memory_format=torch.channels_last):
        return "channels first"
    return "channels last"
