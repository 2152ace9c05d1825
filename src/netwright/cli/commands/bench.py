"""The `bench` command, which times a net layer by layer."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from netwright.cli.opening import graph_of, model_of
from netwright.cli.options import CommonOptions
from netwright.cli.output import Output
from netwright.cli.results import Result
from netwright.diagnose.benchmark import Benchmark, run_benchmark
from netwright.diagnose.timing import Timing
from netwright.model.opening import Source
from netwright.spec.types import Phase, shape_text

_COLUMNS = ["layers", "kernel", ">forward ms", ">backward ms", ">share", ">of peak"]


@dataclass
class BenchResult(Result):
    """The times of each operation and of the whole net, in milliseconds."""

    phase: Phase
    engine: str
    peak: float
    """The device's multiply-adds per second on a large matrix product."""
    operations: list[Timing]
    forward: float
    backward: float | None


def bench(
    output: Output,
    source: Source,
    weights: Sequence[Path] | None,
    phase: Phase | None,
    repeats: int,
    common: CommonOptions,
) -> BenchResult:
    """Time a net, and print a row for each operation."""
    model = model_of(source, common, weights, phase)
    graph = graph_of(model, phase)
    benchmark = run_benchmark(model, graph, common.engine, common.device, repeats)

    inputs = ", ".join(f"{value.name} {shape_text(value.shape)}" for value in graph.sources)
    hardware = f"{benchmark.device} with {benchmark.threads} threads"
    output.say(f"{graph.job.name}, the {graph.phase} net on {hardware}: {inputs}\n", "bold")
    output.table(_COLUMNS, _rows(benchmark))
    output.say(
        f"\nThe peak is {benchmark.peak / 1e6:,.0f} billion multiply-adds a second, as measured on "
        "a matrix product. Winograd and XNOR kernels do less than is counted, and so can pass it.",
        "dim",
    )
    return BenchResult(
        phase=graph.phase,
        engine=benchmark.engine,
        peak=1000 * benchmark.peak,
        operations=benchmark.operations,
        forward=benchmark.whole.forward,
        backward=benchmark.whole.backward,
    )


def _rows(benchmark: Benchmark) -> list[list[str]]:
    def row(name: str, kernel: str, timing: Timing, share: str) -> list[str]:
        backward = "" if timing.backward is None else f"{timing.backward:.2f}"
        of_peak = ""
        if timing.multiply_adds:
            of_peak = f"{timing.multiply_adds / _total_time(timing) / benchmark.peak:.0%}"
        return [name, kernel, f"{timing.forward:.2f}", backward, share, of_peak]

    total = sum(map(_total_time, benchmark.operations)) or 1
    rows = [
        row(" + ".join(timing.layers), timing.kernel, timing, f"{_total_time(timing) / total:.0%}")
        for timing in benchmark.operations
    ]
    return [*rows, row("the whole net", benchmark.engine, benchmark.whole, "")]


def _total_time(timing: Timing) -> float:
    return timing.forward + (timing.backward or 0)
