"""What a weights file holds, in the net's own names and layouts."""

from dataclasses import dataclass, field, replace
from typing import Any

from netwright.spec.graph import Node, Parameter
from netwright.spec.layers import Layer
from netwright.spec.types import Arrays, Shape


@dataclass
class Layout:
    """The tensors of a job's nets, as a weights file is read for them and written from them."""

    parameters: dict[str, Parameter] = field(default_factory=dict)
    nodes: dict[str, Node] = field(default_factory=dict)
    """By name, the layers that use any of them."""
    training: list[str] = field(default_factory=list)
    """The parameters of the training net, in its order."""
    layers: tuple[Layer, ...] = ()
    """All those of the job."""
    seen: int = 0
    """The samples that they have been trained on, as far as that is known."""

    def of_training(self) -> "Layout":
        parameters = {name: self.parameters[name] for name in self.training}
        nodes = {n: x for n, x in self.nodes.items() if parameters.keys() >= {*x.params.values()}}
        return replace(self, parameters=parameters, nodes=nodes)


@dataclass
class Stored:
    arrays: Arrays = field(default_factory=dict)
    """By parameter name. An array that does not fit its parameter has the file's shape."""
    unused: dict[str, Shape] = field(default_factory=dict)
    """The file's tensors for which the net has no place, by the file's names."""
    step: int | None = None
    """The step from which training goes on, if the file counts steps."""
    seen: int | None = None
    """The samples trained on, if it counts those instead."""
    misfit: str | None = None
    """Why it is the file of a slightly different net, which only fine-tuning can use."""
    shortfall: str | None = None
    """Where it ends, if it holds only the first layers."""
    state: Arrays = field(default_factory=dict)
    """A checkpoint's tensors of the update rule, such as `velocity/conv1.weight`. Where a
    file only numbers their kinds, as in `0/conv1.weight`."""
    facts: dict[str, Any] = field(default_factory=dict)
    """What else a checkpoint says about its run."""
