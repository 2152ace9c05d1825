"""A benchmark of one net: its time as a whole and by operation, beside the device's peak."""

from dataclasses import dataclass, replace

import torch

from netwright.diagnose.timing import Stopwatch, Timing
from netwright.infer.backends.choice import start_engine
from netwright.model.footprint import Footprint
from netwright.model.memory import require_memory
from netwright.model.opening import Model
from netwright.model.weights import InitialWeights
from netwright.spec.graph import Graph


@dataclass(frozen=True)
class Benchmark:
    """The timings of a net, and what they were measured on."""

    engine: str
    device: str
    threads: int
    whole: Timing
    operations: list[Timing]
    peak: float
    """The multiply-adds per millisecond of a large matrix product on the same device."""


def run_benchmark(model: Model, graph: Graph, engine: str, device: str, repeats: int) -> Benchmark:
    """Time one of a model's nets on random inputs. Each time is the median of `repeats` runs."""
    backend = start_engine(InitialWeights.of(model), engine, device, graph.phase)
    footprint = Footprint(graph, backward=graph.phase == "train")
    require_memory(footprint, backend.device, tuned=backend.tuned)
    stopwatch = Stopwatch(graph, backend, repeats)
    whole = stopwatch.whole()
    operations = stopwatch.operations()
    return Benchmark(
        engine=backend.name,
        device=str(backend.device),
        threads=torch.get_num_threads(),
        whole=replace(whole, multiply_adds=sum(timing.multiply_adds for timing in operations)),
        operations=operations,
        peak=stopwatch.peak(),
    )
