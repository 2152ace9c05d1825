"""Measuring a net on the data of one phase."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from netwright.distributed.process_group import ProcessGroup
from netwright.engine.call import Pass
from netwright.engine.engine import Engine, as_array
from netwright.engine.gradients import total_loss
from netwright.findings import InputError, input_error
from netwright.infer.batch_provider import BatchProvider, Fed
from netwright.infer.box_scoring import BoxJudge, is_judged_by_boxes
from netwright.infer.sinks import Sinks
from netwright.model.footprint import Footprint
from netwright.model.memory import require_memory
from netwright.spec.graph import Graph, Value
from netwright.spec.job import Job
from netwright.spec.layers.scoring import Accuracy, ClassScore
from netwright.spec.types import Phase
from netwright.tasks import classes
from netwright.tasks.class_scores import class_scores
from netwright.tasks.mean_average_precision import Precision, Scene

Scores = dict[str, float]
OnProgress = Callable[[Phase, int, int], None]
"""Is called after each batch with the phase, the samples done so far, and their total."""


class Measurement(NamedTuple):
    scores: dict[str, float]
    """`loss`, `accuracy` and the like."""
    outputs: dict[str, float]
    """The net's own single-number outputs, by their names."""
    records: int = 0
    precision: Precision | None = None
    """A detector's figures in full."""


def makes_own_data(job: Job) -> bool:
    return not job.inputs and not job.data_sources("test")


def test_phase(job: Job) -> Phase:
    """The phase whose data a test reads."""
    if makes_own_data(job):
        return "test"
    if not job.data.test and not job.data.val:
        fix = "add data.test, or give it with --set data.test.source=PATH"
        raise input_error("missing-data", "the job has no test data", job.at(), fix=fix)
    return "test" if job.data.test else "val"


class _Part(NamedTuple):
    """What one batch has given."""

    size: int
    """The samples that count."""
    numbers: tuple[Scores, ...]
    """The scores, and the net's own outputs."""
    scenes: list[Scene]
    written: list[Tensor]


class Evaluator:
    """Gives `loss`, top-1 `accuracy`, and each other single number that the net puts out.

    For a detector whose data has boxes it gives `map`, and COCO's main figures if asked.
    """

    def __init__(
        self, graph: Graph, engine: Engine, sinks: Sinks, process_group: ProcessGroup | None = None
    ) -> None:
        self._graph, self._engine, self._sinks, self._process_group = (
            graph,
            engine,
            sinks,
            process_group or ProcessGroup(),
        )
        self._provider = BatchProvider(graph, engine, self._process_group.size)
        self._judge = BoxJudge(graph, self._provider) if is_judged_by_boxes(graph) else None
        self._main = main = classes.main_score(graph)
        self._named = {
            value.name: value
            for value in graph.ends(scores=True)
            if not value.shape or graph.producers[value].is_score
        }
        self._others: dict[str, Value] = {}
        for value in (value for value in self._named.values() if not value.shape):
            node = graph.producers[value]
            if main and isinstance(node.layer, Accuracy) and node.inputs == main.inputs:
                self._others |= {f"top{node.layer.top}": value} if node.layer.top > 1 else {}
            elif value not in graph.losses:
                self._others[value.name] = value
        judged = main.inputs[:2] if main else ()
        self._asked = [*graph.losses, *judged, *self._named.values(), *sinks.values(graph)]
        if self._judge:
            self._named, self._asked = {}, [*self._judge.asked, *sinks.values(graph)]
        if not self._asked:
            message = f"the {graph.phase} net has no loss or accuracy to measure"
            raise input_error("no-loss", message, graph.job.at("layers"))
        self.nodes, self._sources = graph.between((), self._asked)
        solver = graph.job.solver
        self.cadence = solver.test if graph.phase == "test" else solver.validation

    @property
    def sizes(self) -> list[int]:
        """Of the stores that are open."""
        return [len(dataset) for dataset in self._provider.datasets.values()]

    def open(self) -> None:
        self._provider.open(self._sources)
        if self._judge:
            self._judge.open()
        footprint, (span, _) = Footprint(self._graph, self.nodes), self._spans(0, False)[-1]
        samples = min(footprint.batch, span.stop) if self._sources else footprint.batch
        require_memory(footprint, self._engine.device, samples)

    def measure(
        self, on_progress: OnProgress | None = None, turn: int = 0, *, writing: bool = True
    ) -> Measurement:
        """`turn` counts the earlier times, after whose records this one goes on."""
        self.open()
        spans = self._spans(turn, writing and bool(self._sinks.values(self._graph)))
        sums: list[Scores] = [defaultdict(float), defaultdict(float)]
        scenes: list[Scene] = []
        total, done, records = 0, 0, sum(len(span) for span, _ in spans)
        for span, repeats in spans:
            for parts in self._rounds(span, done, writing):
                for part in parts:
                    scenes += part.scenes
                    for own, numbers in zip(sums, part.numbers, strict=False):
                        for name, number in numbers.items():
                            own[name] += number * part.size * repeats
                    if writing:
                        written = zip(self._sinks.values(self._graph), part.written, strict=True)
                        self._sinks.add(self._graph, dict(written))
                    total, done = total + part.size * repeats, done + part.size
                if on_progress:
                    on_progress(self._graph.phase, done, records)
        if self._judge:
            precision = self._judge.precision(scenes)
            return Measurement(precision.scores(), {}, done, precision)
        scores, named = ({name: x / total for name, x in own.items()} for own in sums)
        return Measurement(scores, named, done)

    def _spans(self, turn: int, in_full: bool) -> list[tuple[range, int]]:
        """Stretches of the stream, each with the number of times that it counts."""
        if not self._provider.data_sources and not self._sources:
            return [(range(self.cadence.batches or 1), 1)]
        records = self._provider.records()
        if self.cadence.batches is None:
            return [(range(records), 1)]
        wanted = self.cadence.batches * self._provider.batch
        start, (rounds, rest) = turn * wanted, divmod(wanted, records)
        if (
            in_full
            or not rounds
            or len(self._provider.data_sources) > 1
            or self._provider.data_sources[0].shuffle
        ):
            return [(range(start, start + wanted), 1)]
        # The batches go round the store: reading each record once gives the same means.
        middle = start + rest
        return [(range(start, middle), rounds + 1), (range(middle, start + records), rounds)]

    def _rounds(self, span: range, done: int, writing: bool) -> Iterator[list[_Part]]:
        """In each, every worker measures one batch. `done` samples came before the span."""
        positions, process_group = span[:: self._provider.batch], self._process_group
        for first in range(0, len(positions), process_group.size):
            with process_group.together():
                own = [
                    self._part(position, span.stop, done + position - span.start, writing)
                    for position in positions[first + process_group.rank :][:1]
                ]
            yield [part for parts in process_group.all_gather_object(own) for part in parts]

    def _part(self, position: int, end: int, first_sample: int, writing: bool) -> _Part:
        batch, context = self._provider.batch, Pass(seed=self._graph.job.solver.seed)
        size, context.first_sample = min(batch, end - position), first_sample
        fed = self._provider.take(self._sources, position, end)
        if size < batch and not self._takes(fed):
            fed = self._provider.take(self._sources, position, position + batch)
        with torch.no_grad(), self._engine.running():
            outputs = self._engine.forward(self._graph, fed, self._asked, context)
        values = dict(zip(self._asked, outputs, strict=True))
        written = [values[value].cpu() for value in self._sinks.values(self._graph) if writing]
        if self._judge:
            return _Part(size, (), self._judge.scenes(values, position, size), written)
        numbers = self._scores(values), named_numbers(self._named.values(), values)
        return _Part(size, numbers, [], written)

    def _takes(self, fed: Fed) -> bool:
        """A net that slices its batch may need it whole."""
        try:
            self._graph.check_shapes(self.nodes, {v: tuple(x.shape) for v, x in fed.items()})
        except InputError:
            return False
        return True

    def _scores(self, values: Mapping[Value, Tensor]) -> Scores:
        scores = {}
        if self._graph.losses:
            scores["loss"] = float(total_loss(self._graph, values))
        if self._main and isinstance(layer := self._main.layer, ClassScore):
            rows = classes.scored_rows(layer, *(as_array(values[v]) for v in self._main.inputs[:2]))
            if not self._graph.losses:
                found = class_scores(self._graph)
                are_probabilities = found is not None and found.kind in ("softmax", "sigmoid")
                scores["loss"] = classes.cross_entropy(*rows, are_probabilities=are_probabilities)
            scores["accuracy"] = classes.top_1_accuracy(*rows)
        return scores | {n: float(values[v]) for n, v in self._others.items() if n not in scores}


def named_numbers(wanted: Iterable[Value], values: Mapping[Value, Tensor]) -> dict[str, float]:
    """The elements of a value that has several are `name[0]`, `name[1]` and so on."""
    return {
        f"{value.name}[{index}]" if value.shape else value.name: number
        for value in wanted
        for index, number in enumerate(values[value].detach().flatten().tolist())
    }
