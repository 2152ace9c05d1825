"""A region: consecutive steps that run as one program, and are one node to autograd."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from netwright.engine.cache import Cache
from netwright.engine.context import PassContext
from netwright.engine.cpu import xnor
from netwright.engine.cpu.memory_pool import MemoryPool
from netwright.engine.cpu.recording import Layout, Recording, canonical
from netwright.engine.cpu.steps.base import Stage, Step
from netwright.engine.cpu.tape import Frozen, Key, Tape, Unfit
from netwright.kernels.jit import thread_pool
from netwright.kernels.jit.memory import constant
from netwright.spec.graph import Value
from netwright.spec.types import Array, Shape

_SHAPES_KEPT = 12
"""The number of recordings that a region keeps. They are small, since they own no arena."""
_Forms = tuple[tuple[Shape, Layout], ...]
"""The shape and the layout of each input."""


class _Weights(NamedTuple):
    """A region's part of weights that do not change, and the recordings that were made for them."""

    frozen: Frozen | None
    """None if the kernels cannot run on them."""
    shapes: dict[Key, Shape]
    recordings: Cache[Recording | None]


class Region:
    """Steps with the values that they read from outside, and those that are needed afterwards.

    A region that `is_frozen` is for inference, and prepares its weights only once. On inputs that
    its kernels cannot take, a region runs its layers' formulas.
    """

    def __init__(
        self,
        steps: Sequence[Step],
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        *,
        is_frozen: bool,
    ) -> None:
        self.steps = steps
        self.nodes = [node for step in steps for node in step.nodes]
        self.inputs = inputs
        self.outputs = outputs
        self.is_frozen = is_frozen
        self._recordings: Cache[Recording | None] = Cache(_SHAPES_KEPT)

    def __call__(
        self, stage: Stage, inputs: Sequence[Tensor], context: PassContext
    ) -> Sequence[Tensor]:
        layouts = tuple(map(_layout, inputs))
        if None not in layouts:
            pairs = zip(inputs, layouts, strict=True)
            operands = [canonical(x) if layout == "channels last" else x for x, layout in pairs]
            forms: Any = tuple(zip((x.shape for x in inputs), layouts, strict=True))
            run = self._infer if self.is_frozen else self._train
            if (outputs := run(stage, operands, forms, context)) is not None:
                return outputs
        values = {
            value: xnor.unpacked(x.numpy(), value.shape[1]) if layout == "packed" else x
            for value, x, layout in zip(self.inputs, inputs, layouts, strict=True)
        }
        stage.formulas(self.nodes, values, context)
        return [values[value] for value in self.outputs]

    def infer(self, stage: Stage, inputs: Sequence[Array]) -> list[Array] | None:
        """Run a frozen region from contiguous arrays to new ones, with no call of PyTorch.

        Return None if the kernels cannot give the answer.
        """
        layouts: list[Layout] = [
            "channels first" if x.ndim == 4 else "channels last" for x in inputs
        ]
        forms = tuple(zip((x.shape for x in inputs), layouts, strict=True))
        recording = self._frozen_recording(stage, forms, "channels first")
        return recording.infer(stage.memory, inputs) if recording else None

    def _infer(
        self, stage: Stage, inputs: list[Tensor], forms: _Forms, context: PassContext
    ) -> Sequence[Tensor] | None:
        recording = self._frozen_recording(stage, forms, "channels last")
        result = recording and recording.forward(stage.memory, inputs, context)
        return result[0] if result else None

    def _frozen_recording(self, stage: Stage, forms: _Forms, layout: Layout) -> Recording | None:
        table = stage.frozen(self)
        weights: _Weights = table.get(_Weights) or table.setdefault(_Weights, self._freeze(stage))

        def record() -> Recording | None:
            if not (weights.frozen and (shapes := self._shapes(forms))):
                return None
            tape = Tape(shapes, weights.shapes, [], {}, weights.frozen)
            return self._record(tape, forms, layout)

        return weights.recordings.get((forms, layout, thread_pool.num_threads()), record)

    @torch.no_grad()
    @np.errstate(all="ignore")
    def _freeze(self, stage: Stage) -> _Weights:
        tensors = self._tensors(stage, PassContext())
        addresses = {key: constant(x.detach().numpy()) for key, x in tensors.items()}
        try:
            frozen = Frozen(addresses, {step: step.freeze(stage) for step in self.steps})
        except Unfit:
            frozen = None
        return _Weights(frozen, _shapes_of(tensors), Cache(_SHAPES_KEPT))

    def _train(
        self, stage: Stage, inputs: list[Tensor], forms: _Forms, context: PassContext
    ) -> Sequence[Tensor] | None:
        tensors = self._tensors(stage, context)
        operands = [*inputs, *tensors.values()]
        wanted = tuple(x.requires_grad for x in operands) if torch.is_grad_enabled() else ()
        totals = tuple(shard.total for shard in context.shards.values())

        def record() -> Recording | None:
            sources: list[Value | Key] = [*self.inputs, *tensors]
            tracked = list(itertools.compress(sources, wanted))
            if not (shapes := self._shapes(forms)):
                return None
            tape = Tape(shapes, _shapes_of(tensors), tracked, context.shards)
            return self._record(tape, forms, "channels last")

        key = forms, wanted, totals, thread_pool.num_threads()
        if (recording := self._recordings.get(key, record)) is None:
            return None
        outputs: Sequence[Tensor] = _Program.apply(recording, stage.memory, context, *operands)  # type: ignore[no-untyped-call]
        return outputs

    def _tensors(self, stage: Stage, context: PassContext) -> dict[Key, Tensor]:
        pairs = (pair for step in self.steps for pair in step.tensors(stage, context).items())
        return {key: canonical(x) for key, x in pairs}

    def _record(self, tape: Tape, forms: _Forms, output_layout: Layout) -> Recording:
        layouts = {value: layout for value, (_, layout) in zip(self.inputs, forms, strict=True)}
        return Recording(tape, self.steps, layouts, self.outputs, output_layout)

    def _shapes(self, forms: _Forms) -> dict[Value, Shape] | None:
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
    is_planar = x.ndim == 4 and x.is_contiguous()
    if is_planar and not x.is_contiguous(memory_format=torch.channels_last):
        return "channels first"
    return "channels last"


def _shapes_of(tensors: dict[Key, Tensor]) -> dict[Key, Shape]:
    return {key: tuple(x.shape) for key, x in tensors.items()}


class _Program(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, recording: Recording, memory: MemoryPool, context: PassContext, *operands: Tensor
    ) -> tuple[Tensor, ...]:
        result = recording.forward(memory, operands, context)
        assert result
        outputs, ctx.replay = result
        ctx.options = recording, memory, context, len(operands)
        ctx.save_for_backward(*operands, *outputs)
        pairs = zip(outputs, recording.has_gradient, strict=True)
        ctx.mark_non_differentiable(*(y for y, has_gradient in pairs if not has_gradient))
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        recording, memory, context, count = ctx.options
        operands = ctx.saved_tensors[:count]
        replay, ctx.replay = ctx.replay, None
        if replay is None:  # the first backward pass has overwritten what the forward pass left
            _outputs, replay = recording.forward(memory, operands, replace(context, statistics={}))
        return None, None, None, *recording.backward(memory, replay, d_outputs)
