"""Recording a region's steps for one set of inputs, and replaying that on tensors."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from netwright.engine.context import PassContext
from netwright.engine.cpu.copies import copy_map, flatten, unflatten
from netwright.engine.cpu.memory_pool import MemoryPool, as_tensor
from netwright.engine.cpu.steps.base import Step
from netwright.engine.cpu.tape import Gradient, Tape, grid_of
from netwright.kernels.feature_maps import FeatureMap
from netwright.kernels.jit.ir import ceil_div
from netwright.kernels.jit.memory import Address, Slot, address_of
from netwright.kernels.xnor import WORD
from netwright.spec.graph import Value
from netwright.spec.types import Array, Shape

Layout = Literal["channels last", "channels first", "packed"]
_END_OF_PASS = object()
"""The signal of the pause after each pass of a program that has two."""


class _Port(NamedTuple):
    """A tensor that a replay reads or writes, by its slot."""

    slot: int
    shape: Shape
    is_packed: bool = False


class Recording:
    """A region's program, and the slots that its tensors go into.

    The *operands* are the region's inputs, and then its steps' tensors unless those are frozen.
    The backward pass starts from the gradients of the `seeded` outputs.
    """

    def __init__(
        self,
        tape: Tape,
        steps: Sequence[Step],
        inputs: Mapping[Value, Layout],
        outputs: Sequence[Value],
        output_layout: Layout = "channels last",
        seeded: Sequence[Value] = (),
    ) -> None:
        self._operands = [self._read(tape, value, layout) for value, layout in inputs.items()]
        keys = [] if tape.frozen else list(tape.tensor_shapes)
        for key in keys:
            tape.tensors[key] = Address(slot := tape.new_slot())
            self._operands.append(slot.index)
        self._outputs = self._record_forward(tape, steps, outputs, output_layout)
        self.is_differentiable = [value in tape.tracked for value in outputs]
        self._d_outputs: list[_Port | None] = []
        self._d_inputs: list[_Port | None] = []
        seeds = [value if value in seeded and value in tape.tracked else None for value in outputs]
        self.seeded = tuple(value is not None for value in seeds)
        if any(self.is_differentiable):
            self._record_backward(tape, list(inputs), seeds)

        self._program = tape.recorder.finish()
        self._slots = tape.slots
        self._non_finite = tape.non_finite
        self._statistics = _Port(tape.statistics.slot.index, (tape.statistics.size,))
        nodes = (node for step in steps for node in step.nodes)
        shapes = {name: x.slots[role].shape for x in nodes for role, name in x.params.items()}
        offsets = tape.statistics.offsets
        self._statistic_views = {name: (shapes[name], (1,), at) for name, at in offsets.items()}
        self._tensor_shapes = {key: tape.tensor_shapes[key] for key in keys}
        self._differentiated = list(tape.tensor_gradients)

    @staticmethod
    def _read(tape: Tape, value: Value, layout: Layout) -> int:
        """Give an input its slot, and its view with the channels last."""
        slot = tape.new_slot()
        if layout == "packed":
            tape.packed.add(value)
        tape.views[value] = x = _view(tape, value, slot)
        if layout == "channels first":
            tape.views[value] = tape.new_map(value)
            unflatten(tape.recorder, x, tape.views[value])
        return slot.index

    @staticmethod
    def _record_forward(
        tape: Tape, steps: Sequence[Step], outputs: Sequence[Value], layout: Layout
    ) -> list[_Port]:
        slots = {value: tape.new_slot() for value in outputs}
        if layout == "channels last":
            tape.places |= {value: _view(tape, value, slot) for value, slot in slots.items()}
        for step in reversed(steps):
            step.place_inputs(tape)
        tracked_nodes = {key[0] for key in tape.tracked if isinstance(key, tuple)}
        for step in steps:
            for node in step.nodes:
                if node in tracked_nodes or not tape.tracked.isdisjoint(node.inputs):
                    tape.tracked.update(node.outputs)
            step.record(tape)
        ports = []
        for value, slot in slots.items():
            y = _view(tape, value, slot)
            if layout == "channels last":
                copy_map(tape.recorder, tape.views[value], y)
            else:
                flatten(tape.recorder, tape.views[value], y.data)
            is_packed = value in tape.packed
            ports.append(_Port(slot.index, y.shape if is_packed else tape.shapes[value], is_packed))
        return ports

    def _record_backward(
        self, tape: Tape, inputs: Sequence[Value], seeds: Sequence[Value | None]
    ) -> None:
        def port(value: Value) -> _Port:
            return _Port(tape.new_slot().index, tape.shapes[value])

        tape.recorder.pause(_END_OF_PASS)
        self._d_outputs = [port(value) if value else None for value in seeds]
        for value, each in zip(seeds, self._d_outputs, strict=True):
            if value and each:
                tape.add_gradient(value, Gradient([_view(tape, value, Slot(each.slot))]))
        for record in tape.backward_steps():
            record()
        self._d_inputs = [port(value) if tape.has_gradient(value) else None for value in inputs]
        for value, each in zip(inputs, self._d_inputs, strict=True):
            if each:
                tape.stored_gradient(value, _view(tape, value, Slot(each.slot)))
        tape.recorder.pause(_END_OF_PASS, *tape.tensor_gradients.values())

    def forward(
        self, memory: MemoryPool, operands: Sequence[Tensor], context: PassContext
    ) -> "tuple[list[Tensor], Replay] | None":
        """Run the forward pass. Return None if the results would hide a non-finite value."""
        addresses = [0] * self._slots
        for slot, x in zip(self._operands, operands, strict=True):
            addresses[slot] = x.data_ptr()
        outputs = [_allocate(memory, port, addresses) for port in self._outputs]
        if views := self._statistic_views:
            block = _allocate(memory, self._statistics, addresses)
            context.statistics |= {name: block.as_strided(*view) for name, view in views.items()}
        replay = self._start(memory, addresses, context)
        return (outputs, replay) if replay else None

    def infer(self, memory: MemoryPool, inputs: Sequence[Array]) -> list[Array] | None:
        """Run a frozen region from contiguous arrays to new ones, as `forward` does on tensors."""
        addresses = [0] * self._slots
        outputs = [np.empty(port.shape, np.float32) for port in self._outputs]
        slots = *self._operands, *(port.slot for port in self._outputs)
        for slot, x in zip(slots, (*inputs, *outputs), strict=True):
            addresses[slot] = address_of(x)
        return outputs if self._start(memory, addresses, None) else None

    def _start(
        self, memory: MemoryPool, addresses: list[int], context: PassContext | None
    ) -> "Replay | None":
        flag = None
        if self._non_finite:
            addresses[self._non_finite.index] = address_of(flag := np.zeros(1, np.float32))
        pauses = self._program.replay(memory.take(self._program.arena_size), addresses)
        replay = Replay(pauses, addresses, context)
        replay.proceed()
        return None if flag is not None and flag[0] else replay

    def backward(
        self, memory: MemoryPool, replay: "Replay", d_outputs: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        """Finish a replay, and return the gradients of the operands.

        Those of the tensors lie in the arena, where they have taken the place of feature maps.
        """
        addresses = replay.addresses
        d_outputs = [None if dy is None else canonical(dy) for dy in d_outputs]
        for port, dy in zip(self._d_outputs, d_outputs, strict=True):
            if port and dy is not None:
                addresses[port.slot] = dy.data_ptr()
        d_inputs = [_allocate(memory, x, addresses) if x else None for x in self._d_inputs]
        found = dict(zip(self._differentiated, replay.proceed(), strict=True))
        shapes = self._tensor_shapes.items()
        return [
            *d_inputs,
            *(_shaped(found[k], shape) if k in found else None for k, shape in shapes),
        ]


class Replay(NamedTuple):
    """A program that is under way. It holds its arena."""

    pauses: Iterator[tuple[Any, list[Array]]]
    addresses: list[int]
    context: PassContext | None

    def proceed(self) -> list[Array]:
        """Run to the end of a pass, with any collectives, and return the buffers shown there."""
        for signal, buffers in self.pauses:
            if signal is _END_OF_PASS:
                return buffers
            signal(self.context, *buffers)
        return []


def canonical(x: Tensor) -> Tensor:
    """Return a tensor without gaps, and channels-last if it has four axes."""
    if not x.data_ptr() or x.is_neg():  # PyTorch keeps some zeros and negations out of memory
        x = x.clone()
    return x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x.contiguous()


def _view(tape: Tape, value: Value, slot: Slot) -> FeatureMap:
    shape = tape.shapes[value]
    channels = ceil_div(shape[1], WORD) if value in tape.packed else shape[1]
    return FeatureMap.dense(Address(slot), grid_of(shape), channels)


def _shaped(gradient: Array, shape: Shape) -> Tensor:
    """A tensor that all channels share gets a gradient from each, which autograd sums."""
    return as_tensor(gradient, shape if gradient.size == math.prod(shape) else gradient.shape)


def _allocate(memory: MemoryPool, port: _Port, addresses: list[int]) -> Tensor:
    x = torch.empty(port.shape, dtype=torch.uint32) if port.is_packed else memory.tensor(port.shape)
    addresses[port.slot] = x.data_ptr()
    return x
