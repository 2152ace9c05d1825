"""A few samples run through a net by the plain formulas on the CPU, with every value kept."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from netwright.diagnose.tensors import CPU, is_finite, plain_copy
from netwright.engine.context import LayerContext, PassContext
from netwright.engine.gradients import total_loss
from netwright.engine.plan.operations import formula_of
from netwright.spec.graph import Graph, Node, Value
from netwright.spec.layers.binary import Quantize, Quantized
from netwright.spec.layers.plugin import Plugin


class Trace:
    """The values and gradients that the probes look at. It changes no tensor that it is given.

    The built-in layers that draw random numbers act as at test, so that samples differ only
    where their inputs do. `real` is false for inputs that are made up.
    """

    def __init__(
        self,
        graph: Graph,
        tensors: Mapping[str, Tensor],
        inputs: Mapping[Value, Tensor],
        real: bool,
    ) -> None:
        self.graph = graph
        self.real = real
        self.training = graph.phase == "train"
        self.nodes = [node for node in graph.nodes if node.outputs]
        self.tensors = {name: plain_copy(tensors[name]) for name in graph.parameters}
        self.values = {value: plain_copy(x).float() for value, x in inputs.items()}
        self.learned = [
            name
            for name, parameter in graph.parameters.items()
            if parameter.trainable and parameter.settings.gradient_from is not None
        ]
        self.gradients: dict[Value | str, Tensor] = {}
        """The gradient of the loss for each value and learned tensor that it reaches."""
        self.tracked: set[Value] = set()
        """The values that have a gradient with respect to a learned tensor."""
        self.failure: Exception | None = None
        """What the backward pass raised, in a net with plugins."""
        self._non_finite_statistics: set[Node] = set()
        self.has_gradients = self.training and bool(graph.losses)
        first = next((value for value in inputs if value.shape), None)
        self.batch = first.shape[0] if first else 0
        """The job's batch size."""
        self.samples = len(inputs[first]) if first else 0
        """The number of samples that are traced."""
        with torch.set_grad_enabled(self.has_gradients):
            self._run()

    def inputs(self, node: Node) -> list[Tensor]:
        return [self.values[value] for value in node.inputs]

    def stored(self, node: Node) -> dict[str, Tensor]:
        """Return a node's stored tensors by role, in the shapes that its formula takes."""
        return {
            role: self.tensors[name].reshape(node.slots[role].shape)
            for role, name in node.params.items()
        }

    def apply(
        self,
        node: Node,
        inputs: Sequence[Tensor],
        stored: Mapping[str, Tensor] | None = None,
        context: PassContext | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> tuple[Tensor, ...]:
        """Run a node's formula, by default with the stored tensors and the mode of the trace."""
        context = context or self._pass(node)
        stored = self.stored(node) if stored is None else stored
        outputs = formula_of(node)(
            node.layer, LayerContext(node, context, CPU, dtype), *inputs, **stored
        )
        return (outputs,) if isinstance(outputs, Tensor) else tuple(outputs)

    def is_batch(self, value: Value) -> bool:
        """Return whether a value has a row for each sample, and there are several samples."""
        sizes = value.shape[:1], tuple(self.values[value].shape[:1])
        return self.samples > 1 and sizes == ((self.batch,), (self.samples,))

    def is_finite(self) -> bool:
        """Return whether no NaN or infinity does harm, as -inf before a softmax does not."""
        learned = (self.gradients[name] for name in self.learned if name in self.gradients)
        return not self.harmful_non_finite() and all(map(is_finite, learned))

    def harmful_non_finite(self) -> set[Value]:
        """Return the non-finite values that are inputs, or reach a result, statistic or sign."""
        graph = self.graph
        bad = {v for v, x in self.values.items() if not is_finite(x)}
        named = graph.outputs(scores=False) if bad and graph.job.outputs else []
        harmful = bad.intersection(
            [*graph.sources, *graph.losses, *graph.outputs(scores=True), *named]
        )
        for node in reversed(self.nodes):
            takes_signs = isinstance(node.layer, Quantize | Quantized)
            if (
                takes_signs
                or node in self._non_finite_statistics
                or harmful.intersection(node.outputs)
            ):
                harmful |= bad.intersection([*node.inputs, *node.outputs])
        return harmful

    def is_random(self, node: Node, training: bool) -> bool:
        """Return whether a node gives different outputs for the same inputs in two steps."""
        first, second = (
            self.apply(node, self.inputs(node), context=PassContext(training, step=step))
            for step in (0, 1)
        )
        return not all(map(torch.equal, first, second))

    def plugins(self) -> Iterator[Node]:
        return (node for node in self.nodes if isinstance(node.layer, Plugin))

    def _pass(self, node: Node) -> PassContext:
        return PassContext(self.training and not node.layer.draws)

    def _run(self) -> None:
        for name in self.learned:
            self.tensors[name].requires_grad_(self.has_gradients)
        for node in self.nodes:
            context = self._pass(node)
            outputs = self.apply(node, self.inputs(node), context=context)
            self.values.update(zip(node.outputs, outputs, strict=True))
            if not all(map(is_finite, context.statistics.values())):
                self._non_finite_statistics.add(node)
        self.tracked = {value for value, x in self.values.items() if x.requires_grad}
        if self.tracked.intersection(self.graph.losses):
            self._run_backward()
        self.values = {value: x.detach() for value, x in self.values.items()}
        self.tensors = {name: x.detach() for name, x in self.tensors.items()}

    def _run_backward(self) -> None:
        tensors: list[tuple[Value | str, Tensor]] = [*self.values.items(), *self.tensors.items()]
        wanted = {key: x for key, x in tensors if x.requires_grad}
        loss = total_loss(self.graph, self.values)
        try:
            gradients = torch.autograd.grad(loss, list(wanted.values()), allow_unused=True)
        except Exception as error:
            if not any(self.plugins()):
                raise
            self.has_gradients = False
            self.failure = error  # the gradient check finds the layer
        else:
            self.gradients = {
                key: x for key, x in zip(wanted, gradients, strict=True) if x is not None
            }
