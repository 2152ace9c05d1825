"""A few samples' way through a net, by the plain formulas on the CPU, with every value kept."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from netwright.diagnose.tensors import CPU, is_finite, plain_copy
from netwright.engine.call import Call, Pass
from netwright.engine.gradients import total_loss
from netwright.engine.plan.operations import formula_of
from netwright.spec.graph import Graph, Node, Value
from netwright.spec.layers.binary import Quantize, Quantized
from netwright.spec.layers.plugin import Plugin


class Trace:
    """What the probes look at. It changes none of the tensors that it is given.

    The built-in layers that draw random numbers act as at test, so that samples differ only
    where their inputs do. `real` is false for inputs that are made up.
    """

    def __init__(
        self, graph: Graph, tensors: Mapping[str, Tensor], fed: Mapping[Value, Tensor], real: bool
    ) -> None:
        self.graph, self.real, self.training = graph, real, graph.phase == "train"
        self.nodes = [node for node in graph.nodes if node.outputs]
        self.tensors = {name: plain_copy(tensors[name]) for name in graph.parameters}
        self.values = {value: plain_copy(x).float() for value, x in fed.items()}
        self.learned = [
            name
            for name, own in graph.parameters.items()
            if own.trainable and own.settings.gradient_from is not None
        ]
        self.gradients: dict[Value | str, Tensor] = {}
        """Of the loss, for the values and the learned tensors that it reaches."""
        self.tracked: set[Value] = set()
        """The values that have a gradient with respect to a learned tensor."""
        self.failure: Exception | None = None
        """What the backward pass raised, in a net with plugins."""
        self._spoil_statistics: set[Node] = set()
        self.has_gradients = self.training and bool(graph.losses)
        first = next((value for value in fed if value.shape), None)
        self.batch, self.samples = (first.shape[0], len(fed[first])) if first else (0, 0)
        """The job's batch size, and this one."""
        with torch.set_grad_enabled(self.has_gradients):
            self._run()

    def inputs(self, node: Node) -> list[Tensor]:
        return [self.values[value] for value in node.inputs]

    def stored(self, node: Node) -> dict[str, Tensor]:
        return {
            role: self.tensors[name].reshape(node.slots[role].shape)
            for role, name in node.params.items()
        }

    def apply(
        self,
        node: Node,
        inputs: Sequence[Tensor],
        stored: Mapping[str, Tensor] | None = None,
        context: Pass | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> tuple[Tensor, ...]:
        """A node's outputs by its formula; by default with the tensors and mode of the trace."""
        context = context or self._pass(node)
        stored = self.stored(node) if stored is None else stored
        outputs = formula_of(node)(node.layer, Call(node, context, CPU, dtype), *inputs, **stored)
        return (outputs,) if isinstance(outputs, Tensor) else tuple(outputs)

    def is_batch(self, value: Value) -> bool:
        """Whether it has a row for each sample, and there are several."""
        sizes = value.shape[:1], tuple(self.values[value].shape[:1])
        return self.samples > 1 and sizes == ((self.batch,), (self.samples,))

    def is_finite(self) -> bool:
        """Whether no NaN or infinity does harm. A mask of -inf before a softmax does none."""
        learned = (self.gradients[name] for name in self.learned if name in self.gradients)
        return not self.harmful_non_finite() and all(map(is_finite, learned))

    def harmful_non_finite(self) -> set[Value]:
        """The values that are not finite, and are fed or reach a result, a statistic or a sign."""
        graph, bad = self.graph, {v for v, x in self.values.items() if not is_finite(x)}
        named = graph.ends(scores=False) if bad and graph.job.outputs else []
        found = bad.intersection([*graph.sources, *graph.losses, *graph.ends(scores=True), *named])
        for node in reversed(self.nodes):
            takes_signs = isinstance(node.layer, Quantize | Quantized)
            if takes_signs or node in self._spoil_statistics or found.intersection(node.outputs):
                found |= bad.intersection([*node.inputs, *node.outputs])
        return found

    def is_random(self, node: Node, training: bool) -> bool:
        first, second = (
            self.apply(node, self.inputs(node), context=Pass(training, step=step))
            for step in (0, 1)
        )
        return not all(map(torch.equal, first, second))

    def plugins(self) -> Iterator[Node]:
        return (node for node in self.nodes if isinstance(node.layer, Plugin))

    def _pass(self, node: Node) -> Pass:
        return Pass(self.training and not node.layer.draws)

    def _run(self) -> None:
        for name in self.learned:
            self.tensors[name].requires_grad_(self.has_gradients)
        for node in self.nodes:
            outputs = self.apply(node, self.inputs(node), context=(context := self._pass(node)))
            self.values.update(zip(node.outputs, outputs, strict=True))
            if not all(map(is_finite, context.statistics.values())):
                self._spoil_statistics.add(node)
        self.tracked = {value for value, x in self.values.items() if x.requires_grad}
        if self.tracked.intersection(self.graph.losses):
            self._run_backward()
        self.values = {value: x.detach() for value, x in self.values.items()}
        self.tensors = {name: x.detach() for name, x in self.tensors.items()}

    def _run_backward(self) -> None:
        every: list[tuple[Value | str, Tensor]] = [*self.values.items(), *self.tensors.items()]
        wanted = {key: x for key, x in every if x.requires_grad}
        loss = total_loss(self.graph, self.values)
        try:
            found = torch.autograd.grad(loss, list(wanted.values()), allow_unused=True)
        except Exception as error:
            if not any(self.plugins()):
                raise
            self.has_gradients, self.failure = False, error  # the gradient check finds the layer
        else:
            self.gradients = {key: x for key, x in zip(wanted, found, strict=True) if x is not None}
