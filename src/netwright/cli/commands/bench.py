"""`bench`."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

import torch

from netwright.cli.opening import graph_of, model_of
from netwright.cli.options import Common
from netwright.cli.output import Output
from netwright.diagnose.timing import Stopwatch, Timing
from netwright.infer.backends.choice import start_engine
from netwright.model.footprint import Footprint
from netwright.model.memory import require_memory
from netwright.model.opening import Source
from netwright.model.weights import InitialWeights
from netwright.spec.types import Phase, shape_text


def bench(
    output: Output,
    source: Source,
    weights: Sequence[Path] | None,
    phase: Phase | None,
    repeats: int,
    common: Common,
) -> None:
    model = model_of(source, common, weights, phase)
    graph = graph_of(model, phase)
    engine = start_engine(InitialWeights.of(model), common.engine, common.device, graph.phase)
    footprint = Footprint(graph, backward=graph.phase == "train")
    require_memory(footprint, engine.device, tuned=engine.tuned)
    stopwatch = Stopwatch(graph, engine, repeats)
    whole, parts, peak = stopwatch.whole(), stopwatch.operations(), stopwatch.peak()
    output.results.update(
        phase=graph.phase,
        engine=engine.name,
        peak=1000 * peak,
        operations=list(map(asdict, parts)),
        forward=whole.forward,
        backward=whole.backward,
    )

    inputs = ", ".join(f"{value.name} {shape_text(value.shape)}" for value in graph.sources)
    where = f"{engine.device} with {torch.get_num_threads()} threads"
    output.say(f"{graph.job.name}, the {graph.phase} net on {where}: {inputs}\n", "bold")
    total = sum(map(_both, parts)) or 1
    rows = [
        [
            " + ".join(part.layers),
            part.kernel,
            *_times(part),
            f"{_both(part) / total:.0%}",
            _of_peak(part, peak),
        ]
        for part in parts
    ]
    whole = replace(whole, multiply_adds=sum(part.multiply_adds for part in parts))
    rows.append(["the whole net", engine.name, *_times(whole), "", _of_peak(whole, peak)])
    output.table(["layers", "kernel", ">forward ms", ">backward ms", ">share", ">of peak"], rows)
    output.say(
        f"\nThe peak is {peak / 1e6:,.0f} billion multiply-adds a second, as measured on a matrix "
        "product. Winograd and XNOR kernels do less than is counted, and so can pass it.",
        "dim",
    )


def _of_peak(timing: Timing, peak: float) -> str:
    return f"{timing.multiply_adds / _both(timing) / peak:.0%}" if timing.multiply_adds else ""


def _both(timing: Timing) -> float:
    return timing.forward + (timing.backward or 0)


def _times(timing: Timing) -> list[str]:
    return ["" if time is None else f"{time:.2f}" for time in (timing.forward, timing.backward)]
