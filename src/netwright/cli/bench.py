"""`bench`."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import torch

from netwright.cli.opening import graph_of, model_of
from netwright.cli.options import Common
from netwright.cli.output import Output
from netwright.run.memory import require_room_for_outputs
from netwright.run.model import Source
from netwright.run.net import start_engine
from netwright.run.timing import Stopwatch, Timing
from netwright.run.weights import Start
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
    require_room_for_outputs(graph.nodes)
    engine = start_engine(Start.of(model), common.engine, common.device)
    stopwatch = Stopwatch(graph, engine, repeats)
    whole, parts = stopwatch.whole(), stopwatch.operations()
    output.results.update(
        phase=graph.phase,
        operations=list(map(asdict, parts)),
        forward=whole.forward,
        backward=whole.backward,
    )

    inputs = ", ".join(f"{value.name} {shape_text(value.shape)}" for value in graph.sources)
    where = f"{engine.device} with {torch.get_num_threads()} threads"
    output.say(f"{graph.job.name}, the {graph.phase} net on {where}: {inputs}\n", "bold")
    total = sum(map(_both, parts)) or 1
    rows = [
        [" + ".join(part.layers), part.kernel, *_times(part), f"{_both(part) / total:.0%}"]
        for part in parts
    ]
    rows.append(["the whole net", "", *_times(whole), ""])
    output.table(["layers", "kernel", ">forward ms", ">backward ms", ">share"], rows)


def _both(timing: Timing) -> float:
    return timing.forward + (timing.backward or 0)


def _times(timing: Timing) -> list[str]:
    return ["" if time is None else f"{time:.2f}" for time in (timing.forward, timing.backward)]
