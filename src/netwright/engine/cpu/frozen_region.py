"""A region for inference, which prepares its weights only once."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from netwright.engine.cache import Cache
from netwright.engine.context import PassContext
from netwright.engine.cpu.recording import Layout, Recording
from netwright.engine.cpu.region import SHAPES_KEPT, Forms, Region
from netwright.engine.cpu.steps.base import EngineView, Unfit
from netwright.engine.cpu.tape import Frozen, Key, Tape
from netwright.kernels.jit import thread_pool
from netwright.kernels.jit.memory import constant
from netwright.spec.types import Array, Shape


class _Weights(NamedTuple):
    """The region's part of one state of the weights, and the recordings that were made for it."""

    frozen: Frozen | None
    """None if the kernels cannot run on them."""
    shapes: dict[Key, Shape]
    recordings: Cache[Recording | None]


class FrozenRegion(Region):
    def infer_arrays(self, engine: EngineView, inputs: Sequence[Array]) -> list[Array] | None:
        """Run from contiguous arrays to new ones, with no call of PyTorch.

        Return None if the kernels cannot give the answer.
        """
        forms: Forms = tuple(
            (x.shape, "channels first" if x.ndim == 4 else "channels last") for x in inputs
        )
        recording = self._recording(engine, forms, "channels first")
        return recording.infer(engine.memory, inputs) if recording else None

    def _run(
        self, engine: EngineView, inputs: list[Tensor], forms: Forms, context: PassContext
    ) -> Sequence[Tensor] | None:
        recording = self._recording(engine, forms, "channels last")
        result = recording and recording.forward(engine.memory, inputs, context)
        return result[0] if result else None

    def _recording(
        self, engine: EngineView, forms: Forms, output_layout: Layout
    ) -> Recording | None:
        table = engine.frozen(self)
        weights: _Weights = table.get(_Weights) or table.setdefault(_Weights, self._freeze(engine))

        def record() -> Recording | None:
            if not (weights.frozen and (shapes := self._shapes(forms))):
                return None
            tape = Tape(shapes, weights.shapes, [], {}, weights.frozen)
            return Recording(tape, self.steps, self._layouts(forms), self.outputs, output_layout)

        return weights.recordings.get((forms, output_layout, thread_pool.num_threads()), record)

    @torch.no_grad()
    @np.errstate(all="ignore")
    def _freeze(self, engine: EngineView) -> _Weights:
        tensors = self._tensors(engine, PassContext())
        addresses = {key: constant(x.detach().numpy()) for key, x in tensors.items()}
        try:
            frozen = Frozen(addresses, {step: step.freeze(engine) for step in self.steps})
        except Unfit:
            frozen = None
        return _Weights(
            frozen, {key: tuple(x.shape) for key, x in tensors.items()}, Cache(SHAPES_KEPT)
        )
