"""Getting a net its inputs: from the job's feeds, or from the caller's arrays."""

import math
from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from netwright.data.datasets.base import Dataset
from netwright.data.datasets.boxes import BoxDataset
from netwright.data.datasets.sampling import quick_sample_size, spread
from netwright.data.datasets.sources import no_source, open_dataset
from netwright.data.loader import Batch, Loader, Pace
from netwright.engine.engine import Engine
from netwright.engine.optim.lr_scheduler import LRScheduler
from netwright.findings import Faults, InputError, Location, TrainingFault, finding, input_error
from netwright.spec.data_source import DataSource
from netwright.spec.graph import Graph, Value
from netwright.spec.types import Array, shape_text
from netwright.tasks.classes import IndexLimit, index_limits
from netwright.tasks.labels import bad_box_classes, bad_labels, box_limits, read_labels

Fed = dict[Value, Tensor]


class BatchProvider:
    """The inputs of one phase's net. Positions count the records of its first feed.

    `stride` is the number of readers that take turns at the batches.
    """

    def __init__(self, graph: Graph, engine: Engine, stride: int = 1) -> None:
        self._graph, self._engine, self._stride = graph, engine, stride
        self.datasets: dict[str, Dataset] = {}
        """Those that are open, by the name of their feed. Opening one may read all its labels."""
        self._loaders: dict[str, Loader] = {}
        self._limits, self._box_limits = index_limits(graph.nodes), box_limits(graph)
        self.data_sources = graph.job.data_sources(graph.phase)
        self.batch = self.data_sources[0].batch if self.data_sources else 1

    def records(self) -> int:
        return len(self.dataset())

    def scheduler(self) -> LRScheduler:
        return LRScheduler(
            self._graph.job.solver, lambda: self.records() / self.batch / self._stride
        )

    def dataset(self, data_source: DataSource | None = None) -> Dataset:
        """By default, the first feed's."""
        return self._loader(data_source or self._first()).dataset

    def indices(
        self, position: int, end: int | None = None, data_source: DataSource | None = None
    ) -> Array:
        """Where the store has the samples of the batch that `take` gives."""
        data_source = data_source or self._first()
        start, stop = self._span(data_source, position, end)
        full = start + data_source.batch
        return self._loader(data_source).indices(start, full if stop is None else min(full, stop))

    def locate(
        self, position: int, sample: int, data_source: DataSource | None = None
    ) -> tuple[Location, str]:
        """Where the record of one of that batch's samples is, and what to call it."""
        return self.dataset(data_source).locate(
            int(self.indices(position, data_source=data_source)[sample])
        )

    def _first(self) -> DataSource:
        if not self.data_sources:
            fix = f"give it with --set data.{self._graph.phase}.source=PATH"
            message = f"the job has no {self._graph.phase} data"
            raise input_error("missing-data", message, self._graph.job.at(), fix=fix)
        return self.data_sources[0]

    def _span(
        self, data_source: DataSource, position: int, end: int | None
    ) -> tuple[int, int | None]:
        stop = None if end is None else math.ceil(end * data_source.batch / self.batch)
        return position * data_source.batch // self.batch, stop

    def open(self, sources: Iterable[Value]) -> None:
        """Open the stores of these inputs now, so that a missing one shows before any work."""
        for value in sources:
            self._loader(self._data_source_of(value))

    def take(
        self,
        sources: Iterable[Value],
        position: int,
        end: int | None = None,
        *,
        part: range | None = None,
    ) -> Fed:
        """The batch that starts at a position, cut short at `end`, or these of its samples."""
        fed, batches = {}, {}
        for value in sources:
            data_source = self._data_source_of(value)
            if data_source.name not in batches:
                span = self._span(data_source, position, end)
                batches[data_source.name] = self._loader(data_source).take(
                    *span, part, self._stride
                )
            batch = batches[data_source.name]
            values = batch.values if value.name == data_source.name else batch.labels
            self._check_records(value, values, batch, data_source)
            fed[value] = self._engine.tensor(values)
        return fed

    def given(self, inputs: Mapping[str, ArrayLike]) -> dict[Value, Array]:
        """The caller's arrays, checked. Samples of the right size get the net's own axes."""
        if not isinstance(inputs, Mapping):
            raise TypeError(f"expected a dict of arrays by name, not {type(inputs).__name__}")
        arrays = {}
        for name, values in inputs.items():
            value, array = self._graph.fed(name), _as_floats(name, values)
            if value.shape and not (array.ndim and array.size):
                message = f"'{name}' should be a batch, but is {shape_text(array.shape)}"
                raise input_error("shape-mismatch", message)
            if (
                value.shape
                and array.ndim != len(value.shape)
                and array[0].size == math.prod(value.shape[1:])
            ):
                array = array.reshape(-1, *value.shape[1:])
            if value in self._box_limits and array.ndim == 3 and array.shape[2] == 5:
                require_indices({value: array[..., 4]}, self._box_limits)
            arrays[value] = array
        return arrays

    def _check_records(
        self, value: Value, values: ArrayLike, batch: Batch, data_source: DataSource
    ) -> None:
        limit = self._limits.get(value)
        if not (bad := _bad_index(limit, values)):
            return
        dataset, (sample, problem, layer) = self.dataset(data_source), bad
        if value.name == data_source.label_name:
            # A mixed sample may have the label of a record that is not among the batch's own.
            for indices in (
                [*batch.indices, *spread(len(dataset), quick_sample_size(dataset))],
                range(len(dataset)),
            ):
                if found := bad_labels(dataset, read_labels(dataset, indices, Faults()), limit):
                    raise TrainingFault(*found)
        location, record = dataset.locate(int(batch.indices[sample]))
        raise TrainingFault(finding("bad-label", f"{record} {problem}", location, layer=layer))

    def _data_source_of(self, value: Value) -> DataSource:
        if (data_source := self._graph.sources[value]) is None:
            message = f"the input '{value.name}' is needed, and no data supplies it"
            raise input_error("missing-data", message, self._graph.job.at("inputs"))
        return data_source

    def _loader(self, data_source: DataSource) -> Loader:
        if data_source.name not in self._loaders:
            job, training = self._graph.job, self._graph.phase == "train"
            self.datasets[data_source.name] = dataset = self.datasets.get(
                data_source.name
            ) or self._opened(data_source)
            # One seed for all, so that feeds which run side by side shuffle alike.
            self._loaders[data_source.name] = Loader(
                dataset, data_source, job.solver.seed, training=training, stage=self._engine.stage
            )
            if training and data_source.augment and data_source.augment.sizes != 1:
                pace = Pace(job.solver.accumulate * self._stride, self.scheduler().length)
                self._loaders[data_source.name].pace = pace
        return self._loaders[data_source.name]

    def _opened(self, data_source: DataSource) -> Dataset:
        if not data_source.source:
            raise no_source(data_source, self._graph.phase)
        dataset = open_dataset(data_source, self._graph.job.classes, self._graph.job.path_map)
        if isinstance(dataset, BoxDataset) and (
            bad := bad_box_classes(self._graph, data_source, dataset)
        ):
            raise TrainingFault(*bad)
        return dataset


def _as_floats(name: str, values: ArrayLike) -> Array:
    try:
        return np.asarray(values.detach().cpu() if isinstance(values, Tensor) else values, "f4")
    except (TypeError, ValueError) as error:
        message = f"'{name}' is no array of numbers: {error}"
        raise InputError(finding("bad-value", message)) from None


def require_indices(arrays: Mapping[Value, Array], limits: Mapping[Value, IndexLimit]) -> None:
    """Refuse the caller's labels, where a layer could not take them."""
    for value, array in arrays.items():
        if bad := _bad_index(limits.get(value), array):
            sample, problem, layer = bad
            raise input_error(
                "bad-label", f"sample {sample} of '{value.name}' {problem}", layer=layer
            )


def _bad_index(limit: IndexLimit | None, values: ArrayLike) -> tuple[int, str, str] | None:
    """The first sample that breaks the limit, what is wrong with it, and whose limit it is."""
    if (
        limit is None
        or (position := limit.first_breach((indices := np.atleast_1d(values)).ravel())) is None
    ):
        return None
    problem = (
        f"has the label {indices.flat[position]:g}, but the layer takes 0 to {limit.entries - 1}"
    )
    return position // indices[0].size, problem, limit.reader.layer.shown_name
