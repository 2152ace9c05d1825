"""Timing a net, as a whole and operation by operation."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from netwright.engine import devices
from netwright.engine.call import Pass
from netwright.engine.engine import Engine
from netwright.engine.plan.operations import Operation
from netwright.model.random_inputs import random_inputs
from netwright.spec.graph import Graph, Node


@dataclass(frozen=True)
class Timing:
    """Medians, in milliseconds."""

    layers: list[str]
    kernel: str
    forward: float
    backward: float | None
    multiply_adds: int = 0
    """Of the direct formulas, in all the passes that were timed."""


class Stopwatch:
    """Runs on random inputs. The net of the training phase is run backward as well."""

    def __init__(self, graph: Graph, engine: Engine, repeats: int) -> None:
        self._graph, self._engine, self._repeats = graph, engine, repeats
        self._training = graph.phase == "train"
        losses = list(graph.losses) if self._training else []
        self._asked = losses or graph.ends(scores=False)
        inputs = random_inputs(graph, graph.between((), self._asked)[1])
        self._fed = {value: engine.tensor(array) for value, array in inputs.items()}
        if engine.own_kernels:
            devices.keep_freed_memory()

    def whole(self) -> Timing:
        def run() -> Sequence[Tensor]:
            return self._engine.forward(self._graph, self._fed, self._asked, Pass(self._training))

        return Timing([], "", *self._time(run, list(self._engine.tensors.values())))

    def operations(self) -> list[Timing]:
        timings = []

        def probe(operation: Operation, given: Sequence[Tensor]) -> None:
            inputs = [x.detach().requires_grad_(x.requires_grad) for x in given]
            stored = [
                self._engine.tensors[n] for node in operation.nodes for n in node.params.values()
            ]
            times = self._time(
                lambda: self._engine.run(operation, inputs, Pass(self._training)), inputs + stored
            )
            names, work = [node.layer.name for node in operation.nodes], _work(operation.nodes)
            passes = 1 + self._training * sum(
                any(x.requires_grad for x in xs) for xs in (inputs, stored)
            )
            timings.append(Timing(names, operation.kernel, *times, work * passes))

        with self._engine.running(), torch.set_grad_enabled(self._training):
            self._engine.forward(self._graph, self._fed, self._asked, Pass(self._training), probe)
        return timings

    def peak(self) -> float:
        """Multiply-adds per millisecond: the best of the library's large matrix products."""
        side = 8192 if self._engine.device.type == "cuda" else 768
        matrix, best = torch.rand(side, side, device=self._engine.device), math.inf
        for _ in range(10):
            start, _ = self._now(), matrix @ matrix
            best = min(best, self._now() - start)
        return side**3 / best

    def _time(
        self, run: Callable[[], Sequence[Tensor]], leaves: list[Tensor]
    ) -> tuple[float, float | None]:
        leaves, forward, backward = [x for x in leaves if x.requires_grad], [], []
        with self._engine.running(), torch.set_grad_enabled(self._training):
            for _ in range(1 + self._repeats):  # the first time compiles and allocates
                start = self._now()
                outputs = [y for y in run() if y.requires_grad]
                forward.append(self._now() - start)
                if outputs:
                    seeds, start = list(map(torch.ones_like, outputs)), self._now()
                    torch.autograd.grad(outputs, leaves, seeds, allow_unused=True)
                    backward.append(self._now() - start)
        return statistics.median(forward[1:]), statistics.median(backward[1:]) if backward else None

    def _now(self) -> float:
        if self._engine.device.type == "cuda":
            torch.cuda.synchronize(self._engine.device)
        return 1000 * time.perf_counter()


def _work(nodes: Sequence[Node]) -> int:
    return sum(node.layer.multiply_adds([value.shape for value in node.inputs]) for node in nodes)
