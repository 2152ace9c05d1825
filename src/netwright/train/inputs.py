"""The batches of one training step, and where each of their samples comes from."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from netwright.distributed.process_group import on_workers
from netwright.engine.engine import Engine, Tensors
from netwright.findings import NOWHERE, Location
from netwright.infer.batch_provider import BatchProvider
from netwright.spec.graph import Graph, Node, Value
from netwright.spec.types import Array


@dataclass(frozen=True)
class StepInputs:
    """The inputs of a step. They can be read any number of times, and are the same each time."""

    graph: Graph
    engine: Engine
    provider: BatchProvider
    nodes: Sequence[Node]
    """The nodes between these inputs and the losses."""
    given: dict[Value, list[Array]]
    """The caller's arrays, split into the batches that are accumulated."""
    sources: Sequence[Value]
    """The values that are read from the job's data, starting at `position`."""
    position: int
    batch_count: int
    workers: int = 1
    ranks: Sequence[int] = ()
    """With several workers, the rank that holds each sample, over one batch of each group."""

    def batches(self) -> Iterator[Tensors]:
        """Yield each whole batch, as a single worker would read it."""
        for index in range(self.batch_count):
            given = {value: self.engine.tensor(part[index]) for value, part in self.given.items()}
            position = self.position + index * self.provider.batch
            yield given | self.provider.take(self.sources, position)

    def locate(self, value: Value, batch: int, sample: int) -> tuple[Location, str]:
        """Return where a sample of one of the batches is stored, and what to call it."""
        if value in self.given:
            number = batch * len(self.given[value][0]) + sample
            location, name = NOWHERE, f"sample {number} of the batch"
        else:
            first = batch * self.provider.batch
            number = first + sample
            source = self.graph.sources[value]
            location, name = self.provider.locate(self.position + first, sample, source)
        return location, name + self.holders([number])

    def holders(self, samples: Sequence[int]) -> str:
        """Name the workers that hold these samples, as the end of a phrase. For one it is empty."""
        if self.workers == 1:
            return ""
        ranks = sorted({self.ranks[sample % len(self.ranks)] for sample in samples})
        return " on every worker" if len(ranks) == self.workers else on_workers(ranks)
