"""The job: everything a file says about a net, its data and its training."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from netwright.findings import input_error, suggestion
from netwright.spec.data_source import Data, DataSource, Preprocess
from netwright.spec.document import Spec, choose
from netwright.spec.layers import KINDS, Layer
from netwright.spec.layers.scoring import ClassScore
from netwright.spec.layers.yolo import BoxLoss
from netwright.spec.solver import Solver
from netwright.spec.types import PHASES, Count, Many, Natural, Phase, Shape, shape_text

FORMAT_VERSION: Literal[1] = 1


class Cluster(Spec):
    """The workers that train the job. `netwright train` starts them, unless torchrun has."""

    gpus: Many[Natural] = ()
    """The CUDA devices that a machine's workers take in turn, when the device is `auto`."""
    workers: Count = 1
    """Workers that share each batch."""
    device_batches: Count = 1
    """How many of the original's batches make one of the job's, as under Darknet's `-gpus`. The
    counter in a `.weights` file counts one of them for each step."""
    groups: Count = 1
    """Groups of that many workers. Each trains a replica on batches of its own."""
    servers: Count = 1
    """The workers of a group that divide the updater's state among them. With 1, each has all."""
    server_groups: Count = 1
    """It has no effect, since each group of workers holds all parameters."""
    sync_every: Count = 1
    """Steps from one averaging of the groups to the next."""
    batch_norm: Literal["whole", "worker"] = "whole"
    """Whether batch norm takes its statistics from the whole batch, or from a worker's part."""
    timeout: Annotated[float, Field(gt=0, le=1e6)] = 300.0
    """Seconds after which a worker that does not answer is taken for dead."""
    restarts: Natural = 0
    """How often to go on from the last checkpoint after a worker has died."""


class Job(Spec):
    """A net with its data and its training."""

    netwright: Literal[1] = FORMAT_VERSION
    """The version of this file format."""
    name: str = "job"
    """Names the run folder. By default, the file's name."""
    classes: tuple[str, ...] = ()
    """The name of each label. By default, those that the training data gives."""
    inputs: dict[str, tuple[Count, ...] | None] = Field(default_factory=dict)
    """Values that the caller feeds, with their shapes, batch first: for a net without `data`.
    `null` leaves a shape to the caller, or that of labels to their loss."""
    outputs: Many[str] = ()
    """The net's results. By default, the values that no layer reads."""
    preprocess: Preprocess = Field(default_factory=Preprocess)
    """What is done to the images that stand for one of those `inputs`."""
    data: Data = Field(default_factory=Data)
    """The feeds."""
    layers: tuple[Annotated[Layer, BeforeValidator(partial(choose, KINDS))], ...]
    """The layers, in the order in which they run."""
    solver: Solver = Field(default_factory=Solver)
    """The training."""
    cluster: Cluster = Field(default_factory=Cluster)
    """Devices and workers."""
    weights: Many[str] = ()
    """Files to start from; later ones win. `--weights` replaces them."""
    fine_tune: bool = False
    """Ignore the step counter in those files, and start afresh where a shape has changed."""
    path_map: dict[str, str] = Field(default_factory=dict)
    """Path prefixes to replace, as `--map OLD=NEW` does."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.layers and not self.data_sources("test"):
            raise ValueError("it has no layers")
        return self

    @property
    def main_phase(self) -> Phase:
        """The net to look at when none is named."""
        return "train" if self.data.train else "test"

    def data_sources(self, phase: Phase) -> tuple[DataSource, ...]:
        """A phase's feeds. One without any borrows another's, so that its net has shapes."""
        if own := self.data.of(phase):
            return own
        borrowed = self.data.test or self.data.val or self.data.train
        return tuple(data_source.but(augment=None, shuffle=None) for data_source in borrowed)

    def with_data_sources(self, change: Callable[[DataSource], DataSource]) -> Self:
        data_sources = {phase: tuple(map(change, self.data.of(phase))) for phase in PHASES}
        return self.but(data=self.data.but(**data_sources))

    def on_devices(self, count: int) -> Self:
        """With a worker for each, where the file's batch is that of one device."""
        data_sources = tuple(
            data_source.but(batch=data_source.batch * count) for data_source in self.data.train
        )
        return self.but(
            data=self.data.but(train=data_sources), cluster=self.cluster.but(workers=count)
        )

    def counted_per_step(self, batch: int) -> int:
        """The samples that a step on batches of this size adds to the counter of the weights."""
        return max(batch // self.cluster.device_batches, 1) * self.solver.accumulate

    def with_fed_inputs(self) -> Self:
        """Where a net with `inputs` is given data, the first feed takes the place of its first
        input and its labels, unless it names others."""
        if not self.inputs or not self.data_sources("test"):
            return self
        scores = (layer for layer in self.layers if isinstance(layer, ClassScore | BoxLoss))
        labels = [name for layer in scores for name in layer.inputs[1:2] if name in self.inputs]
        values = [name for name in self.inputs if name not in labels]
        read = {name for layer in self.layers for name in layer.inputs}

        def bound(data_source: DataSource) -> DataSource:
            if data_source.name in read and data_source.name not in self.inputs:
                return data_source
            name = data_source.name if data_source.name in read or not values else values[0]
            label = (
                data_source.label_name
                if data_source.label_name in read or not labels
                else labels[0]
            )
            declared = self.inputs.get(name)
            shape = (
                declared[1:]
                if declared and data_source.shape is None and not data_source.crop
                else data_source.shape
            )
            return data_source.but(name=name, label_name=label, shape=shape)

        firsts = {p: (*map(bound, self.data.of(p)[:1]), *self.data.of(p)[1:]) for p in PHASES}
        job = self.but(data=self.data.but(**firsts))
        fed = {
            name
            for p in PHASES
            for data_source in job.data_sources(p)
            for name in data_source.names
        }
        return job.but(inputs={name: s for name, s in self.inputs.items() if name not in fed})

    def with_shapes(self, shapes: Mapping[str, Shape], phase: Phase) -> Self:
        """Override the shapes of inputs and feeds. Other phases keep their batch size."""
        data_sources = self.data_sources(phase)
        known = [
            *self.inputs,
            *(
                name
                for data_source in data_sources
                for name in (data_source.name, data_source.label_name)
            ),
        ]
        for name, shape in shapes.items():
            if name not in known:
                message = f"a shape is given for '{name}', which is no input of the net"
                raise input_error("unknown-name", message, self.at(), fix=suggestion(name, known))
            if not shape or min(shape) < 1:
                message = f"the shape given for '{name}' is {shape_text(shape)}"
                raise input_error("bad-value", message, fix="give positive sizes, the batch first")

        def resized(data_source: DataSource) -> DataSource:
            if data_source.name not in shapes:
                return data_source
            batch, record = shapes[data_source.name][0], shapes[data_source.name][1:]
            if (
                data_source.shape is None
                or record != data_source.output_shapes()[data_source.name][1:]
            ):
                data_source = data_source.but(
                    shape=record, crop=data_source.crop if data_source.crop == record[1:] else None
                )
            own = any(
                data_source.at() == other.at() and data_source.source == other.source
                for other in data_sources
            )
            return data_source.but(batch=batch) if own else data_source

        inputs = {name: shapes.get(name, shape) for name, shape in self.inputs.items()}
        return self.with_data_sources(resized).but(inputs=inputs)
