"""Timing a net, as a whole and operation by operation."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from netwright.engine.context import PassContext
from netwright.engine.engine import Engine, as_array
from netwright.engine.plan.operations import Operation
from netwright.infer.backends.base import Backend
from netwright.model.random_inputs import random_inputs
from netwright.spec.graph import Graph


@dataclass(frozen=True)
class Timing:
    """The median times of a net or of one operation, in milliseconds."""

    layers: list[str]
    kernel: str
    forward: float
    backward: float | None
    multiply_adds: int = 0
    """The work of the direct formulas, in all the passes that were timed."""


class Stopwatch:
    """Times a net on random inputs. The net of the training phase is run backward as well."""

    def __init__(self, graph: Graph, engine: Engine, repeats: int) -> None:
        self._graph = graph
        self._engine = engine
        self._repeats = repeats
        self._training = graph.phase == "train"
        losses = list(graph.losses) if self._training else []
        self._outputs = losses or graph.outputs(scores=False)
        inputs = random_inputs(graph, graph.nodes_between((), self._outputs)[1])
        self._inputs = {value: engine.tensor(array) for value, array in inputs.items()}

    def whole(self) -> Timing:
        """Time the net from its inputs to its outputs."""

        def run() -> Sequence[Tensor]:
            return self._engine.forward(
                self._graph, self._inputs, self._outputs, PassContext(self._training)
            )

        return Timing([], "", *self._time(run, list(self._engine.tensors.values())))

    def whole_on(self, backend: Backend) -> Timing:
        """Time the net's forward pass on another backend."""
        inputs = {value: as_array(x) for value, x in self._inputs.items()}

        def run() -> Sequence[Tensor]:
            backend.infer(self._graph, inputs, self._outputs)
            return ()

        return Timing([], "", *self._time(run, []))

    def operations(self) -> list[Timing]:
        """Time each operation of the plan by itself."""
        timings = []

        def probe(operation: Operation, operands: Sequence[Tensor]) -> None:
            inputs = [x.detach().requires_grad_(x.requires_grad) for x in operands]
            stored = [
                self._engine.tensors[n] for node in operation.nodes for n in node.params.values()
            ]
            times = self._time(
                lambda: self._engine.run(operation, inputs, PassContext(self._training)),
                inputs + stored,
            )
            names = [node.layer.name for node in operation.nodes]
            work = sum(node.multiply_adds for node in operation.nodes)
            # The gradients of the inputs and of the weights each cost as much as the forward pass.
            gradients = sum(any(x.requires_grad for x in xs) for xs in (inputs, stored))
            passes = 1 + gradients if self._training else 1
            timings.append(Timing(names, operation.kernel, *times, work * passes))

        with self._engine.running(), torch.set_grad_enabled(self._training):
            self._engine.forward(
                self._graph, self._inputs, self._outputs, PassContext(self._training), probe
            )
        return timings

    def peak(self) -> float:
        """Return the multiply-adds per millisecond of PyTorch's best large matrix product."""
        side = 8192 if self._engine.device.type == "cuda" else 768
        matrix = torch.rand(side, side, device=self._engine.device)
        best = math.inf
        for _ in range(10):
            start = self._now()
            torch.matmul(matrix, matrix)
            best = min(best, self._now() - start)
        return side**3 / best

    def _time(
        self, run: Callable[[], Sequence[Tensor]], leaves: list[Tensor]
    ) -> tuple[float, float | None]:
        """Return the median milliseconds of the forward pass, and of the backward pass if any."""
        leaves = [x for x in leaves if x.requires_grad]
        forward, backward = [], []
        with self._engine.running(), torch.set_grad_enabled(self._training):
            for _ in range(1 + self._repeats):  # the first time compiles and allocates
                start = self._now()
                outputs = [y for y in run() if y.requires_grad]
                forward.append(self._now() - start)
                if outputs:
                    seeds = [torch.ones_like(y) for y in outputs]
                    start = self._now()
                    torch.autograd.grad(outputs, leaves, seeds, allow_unused=True)
                    backward.append(self._now() - start)
        return statistics.median(forward[1:]), statistics.median(backward[1:]) if backward else None

    def _now(self) -> float:
        """Return the time in milliseconds, once the device has finished its work."""
        if self._engine.device.type == "cuda":
            torch.cuda.synchronize(self._engine.device)
        return 1000 * time.perf_counter()
