"""`test`."""

from collections.abc import Sequence
from pathlib import Path

from netwright.cli.opening import model_of
from netwright.cli.options import Common
from netwright.cli.output import Output
from netwright.cli.progress import Display, scores_text
from netwright.run.evaluation import Evaluator, test_phase
from netwright.run.memory import require_room_for_outputs
from netwright.run.model import Source
from netwright.run.net import start_engine
from netwright.run.observer import Measurement
from netwright.run.sinks import Sinks
from netwright.run.weights import Start


def test(output: Output, job: Source, weights: Sequence[Path] | None, common: Common) -> None:
    scores = measured(output, job, weights, common).scores
    output.results.update(scores)
    output.say(scores_text(scores) or "Done; the net has nothing to score")


def measured(
    output: Output, job: Source, weights: Sequence[Path] | None, common: Common
) -> Measurement:
    model = model_of(job, common, weights)
    graph, start = model.graph(test_phase(model.job)), Start.of(model)
    start.require(start.fresh(graph.nodes))
    require_room_for_outputs(graph.nodes)
    engine = start_engine(start, common.engine, common.device)
    with Display(output) as display:
        return Evaluator(graph, engine, Sinks(enabled=True)).measure(display)
