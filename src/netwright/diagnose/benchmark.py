"""A benchmark of one net: its time as a whole and by operation, beside the device's peak."""

from dataclasses import dataclass, replace

import torch

from netwright.diagnose.timing import Stopwatch, Timing
from netwright.engine.engine import Engine
from netwright.infer.backends.choice import start_backend, start_engine
from netwright.model.footprint import Footprint
from netwright.model.memory import require_memory
from netwright.model.model import Model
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
    weights = InitialWeights.of(model)
    backend = start_backend(weights, engine, device, graph.phase)
    # Another backend shows no single operations, so the tuned engine's stand in for them.
    pytorch = backend if isinstance(backend, Engine) else start_engine(weights, "tuned", "cpu")
    require_memory(
        Footprint(graph, backward=graph.phase == "train"), pytorch.device, tuned=pytorch.tuned
    )
    stopwatch = Stopwatch(graph, pytorch, repeats)
    whole = stopwatch.whole() if pytorch is backend else stopwatch.whole_on(backend)
    operations = stopwatch.operations()
    return Benchmark(
        engine=backend.name,
        device=str(pytorch.device),
        threads=torch.get_num_threads(),
        whole=replace(whole, multiply_adds=sum(timing.multiply_adds for timing in operations)),
        operations=operations,
        peak=stopwatch.peak(),
    )
