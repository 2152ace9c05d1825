"""Whether a net can learn a few samples by heart, as any that can learn at all does."""

import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from netwright.diagnose.checks.trace import Trace
from netwright.engine.call import Pass
from netwright.engine.engine import Engine, as_array
from netwright.engine.gradients import total_loss
from netwright.findings import Finding, finding
from netwright.spec.graph import Graph, Value
from netwright.spec.layers.random import Dropout
from netwright.spec.layers.scoring import ClassScore
from netwright.tasks import classes

_RATES, _STEPS = (1e-3, 1e-4, 1e-2), 150


def check_overfitting(trace: Trace, engine: Engine) -> Iterator[Finding]:
    """With Adam at several rates, so that the job's own solver has no say. It trains `engine`."""
    job = trace.graph.job
    calm = [each.but(ratio=0.0) if isinstance(each, Dropout) else each for each in job.layers]
    graph = Graph(job.but(layers=tuple(calm)), "train")
    fed = {graph.fed(v.name): engine.tensor(trace.values[v].numpy()) for v in trace.graph.sources}
    first, tries = {name: x.clone() for name, x in trace.tensors.items()}, []
    for rate in _RATES:
        engine.assign(first)
        optimizer = torch.optim.Adam([engine.tensors[name] for name in trace.learned], rate)
        if (losses := _losses_in_vain(graph, engine, fed, optimizer)) is None:
            return
        tries.append(losses)
    layer = graph.producers[list(graph.losses)[-1]].layer
    message = (
        f"the net cannot learn {trace.samples} samples by heart: {_STEPS} steps of Adam, at each "
        f"of {len(_RATES)} rates, take the loss from {tries[0][0]:.3g} to "
        f"{min(map(min, tries)):.3g} at best"
    )
    fix = "look for a layer that is too narrow or frozen, and for equal samples with other labels"
    yield finding(
        "cannot-overfit", message, layer.at(), layer=layer.name, fix=fix, severity="warning"
    )


def _losses_in_vain(
    graph: Graph, engine: Engine, fed: Mapping[Value, Tensor], optimizer: torch.optim.Optimizer
) -> list[float] | None:
    """None once a classifier has most labels right, or any other net a clearly lower loss."""
    main, losses = classes.main_score(graph), list[float]()
    asked = [*graph.losses, *(main.inputs[:2] if main else ())]
    for _ in range(_STEPS):
        optimizer.zero_grad()
        with engine.running(), torch.enable_grad():
            values = dict(zip(asked, engine.forward(graph, fed, asked, Pass(True)), strict=True))
            (loss := total_loss(graph, values)).backward()
        losses.append(float(loss.detach()))
        if not math.isfinite(losses[-1]):
            break
        if main and isinstance(main.layer, ClassScore):
            rows = classes.scored_rows(main.layer, *(as_array(values[v]) for v in main.inputs[:2]))
            if classes.top_1_accuracy(*rows) >= 0.85:
                return None
        elif losses[-1] <= losses[0] - 0.1 * abs(losses[0]):
            return None
        optimizer.step()
    return losses
