"""The engine: a net's stored tensors on a device, and passes over its graphs."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from netwright.engine import devices
from netwright.engine.cache import Cache
from netwright.engine.call import Call, Pass
from netwright.engine.plan.fusion import tuned_operations
from netwright.engine.plan.operations import Operation, plain, schedule
from netwright.engine.precision import widened
from netwright.spec.graph import Graph, Node, Parameter, Value
from netwright.spec.types import Array, Arrays

Probe = Callable[[Operation, Sequence[Tensor]], None]
"""Sees each operation with its inputs, before it runs."""
_PLANS_KEPT = 16


class Engine:
    """`reference` runs each layer's formula in turn; `tuned` runs a plan with the same answers.

    Any number of threads may run inference on one engine at once.
    """

    def __init__(
        self,
        parameters: Mapping[str, Parameter],
        arrays: Arrays,
        kind: str,
        device: torch.device,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self.tuned, self.device, self.dtype = kind != "reference", device, dtype
        self.own_kernels = self.tuned and device.type == "cpu"
        self.channels_last, self.parameters = self.tuned, parameters
        self.tensors = {
            name: self.tensor(np.array(arrays[name])).requires_grad_(parameter.trainable)
            for name, parameter in parameters.items()
        }
        self._plans: Cache[list[Operation]] = Cache(_PLANS_KEPT)
        self.forget_prepared()

    def __getstate__(self) -> dict[str, Any]:
        """Leave the caches out, and give the tensors as arrays.

        `multiprocessing` would move a tensor into shared memory, under the kernels' feet.
        """
        tensors = {name: (as_array(x), x.requires_grad) for name, x in self.tensors.items()}
        return vars(self) | {"tensors": tensors, "_prepared": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.tensors = {
            name: self.tensor(array).requires_grad_(trainable)
            for name, (array, trainable) in state["tensors"].items()
        }
        self.forget_prepared()

    def forget_prepared(self) -> None:
        """Drop what was derived from the weights. It is called once they have changed.

        A thread that is still preparing from the old weights stores into the table that is dropped.
        An operation's entry also goes with its plan.
        """
        self._prepared: WeakKeyDictionary[Operation, Callable[..., Tensor]] = WeakKeyDictionary()

    @property
    def name(self) -> str:
        return "tuned" if self.tuned else "reference"

    def stage(self, array: ArrayLike) -> Tensor:
        """The part of `tensor` that a loader's thread can do: type, layout and pinning."""
        dtype = np.float64 if self.dtype == torch.float64 else np.float32
        values = np.require(array, dtype, ["C", "W", "A", "E"])
        if self.channels_last and values.ndim == 4:
            # In NumPy, because PyTorch would start a pool of its own for each loader thread.
            tensor = _as_tensor(_channels_last(values)).permute(0, 3, 1, 2)
        else:
            tensor = _as_tensor(values)
        return tensor.pin_memory() if self.device.type == "cuda" else tensor

    def tensor(self, values: ArrayLike | Tensor) -> Tensor:
        staged = values if isinstance(values, Tensor) else self.stage(values)
        return staged.to(self.device, non_blocking=True)

    def arrays(self) -> Arrays:
        return {name: as_array(tensor) for name, tensor in self.tensors.items()}

    @torch.no_grad()
    def assign(self, values: Mapping[str, Array | Tensor]) -> None:
        for name, value in values.items():
            self.tensors[name].copy_(self.tensor(value).reshape(self.tensors[name].shape))
        self.forget_prepared()

    def reference(self, dtype: torch.dtype | None = None) -> "Engine":
        """The reference engine on these very tensors, or on copies of them in another type."""
        twin = Engine({}, {}, "reference", self.device, dtype or self.dtype)
        twin.parameters = self.parameters
        twin.tensors = {
            name: x.detach().to(twin.dtype).requires_grad_(x.requires_grad)
            for name, x in self.tensors.items()
        }
        return twin

    def seeing(self, tensors: Mapping[str, Tensor]) -> "Engine":
        """This engine, with views in the place of some of its tensors."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), tensors={**self.tensors, **tensors})
        twin.forget_prepared()
        return twin

    def running(self, *, tf32: bool = False) -> AbstractContextManager[None]:
        """The context for a forward pass and the backward pass that belongs to it."""
        return devices.running_on(self.device, autotune=self.tuned, tf32=tf32)

    def forward(
        self,
        graph: Graph,
        fed: Mapping[Value, Tensor],
        asked: Sequence[Value],
        context: Pass,
        probe: Probe | None = None,
    ) -> list[Tensor]:
        values = dict(fed)
        for operation in self.plan(graph, fed, asked, context):
            inputs = [values[value] for value in operation.inputs]
            if probe:
                probe(operation, inputs)
            for value, y in zip(
                operation.outputs, self.run(operation, inputs, context), strict=True
            ):
                values.setdefault(value, y)  # what is fed stands
            for value in operation.frees:
                del values[value]
        return [values[value] for value in asked]

    def results(
        self, graph: Graph, fed: Mapping[Value, Tensor], asked: Sequence[Value], context: Pass
    ) -> list[Array]:
        """A forward pass without gradients, as float32 arrays that the caller may change."""
        with torch.no_grad(), self.running():
            outputs = self.forward(graph, fed, asked, context)
        return [as_array(x.float()) for x in outputs]

    def run(
        self, operation: Operation, inputs: Sequence[Tensor], context: Pass
    ) -> Sequence[Tensor]:
        if operation.prepare:
            prepared = self._prepared
            if (function := prepared.get(operation)) is None:
                function = prepared[operation] = operation.prepare(self)
            return (function(*inputs),)
        assert operation.run
        nodes, mixed, half = operation.nodes, context.mixed, None
        stored: Mapping[str, Tensor] = {
            role: x for node in nodes for role, x in self.stored(node, context).items()
        }
        if mixed and mixed.halves(nodes, inputs):
            (inputs, stored), half = mixed.operands(nodes, inputs, stored), mixed.half
        elif mixed:
            inputs = list(map(widened, inputs))
        call = Call(nodes[0], context, self.device, self.dtype)
        made = operation.run(nodes[0].layer, call, *inputs, **stored)
        outputs = (made,) if isinstance(made, Tensor) else made
        return [y.to(half) if y.is_floating_point() else y for y in outputs] if half else outputs

    def stored(self, node: Node, context: Pass | None = None) -> dict[str, Tensor]:
        """A node's tensors by role, with the statistics that an earlier batch of the step left."""
        stored = {}
        for role, name in node.params.items():
            tensor, shape = self.tensors[name], node.slots[role].shape
            if context and not tensor.requires_grad:
                tensor = context.statistics.get(name, tensor)
            stored[role] = tensor if tensor.shape == shape else tensor.reshape(shape)
        return stored

    def formula(self, node: Node, *inputs: Tensor) -> Tensor:
        return self.run(plain(node), inputs, Pass())[0]

    def plan(
        self, graph: Graph, fed: Mapping[Value, Tensor], asked: Sequence[Value], context: Pass
    ) -> list[Operation]:
        infers = (
            not context.training and not torch.is_grad_enabled() and self.dtype == torch.float32
        )
        key = graph, frozenset(fed), frozenset(asked), infers
        return self._plans.get(key, self._new_plan, *key)

    def _new_plan(
        self, graph: Graph, fed: frozenset[Value], asked: frozenset[Value], infers: bool
    ) -> list[Operation]:
        nodes, _ = graph.between(fed, asked)
        if not self.tuned:
            return schedule(list(map(plain, nodes)), asked)
        fused = tuned_operations(nodes, fed | asked, own_kernels=self.own_kernels, infers=infers)
        return schedule(fused, asked)


def _as_tensor(values: Array) -> Tensor:
    """Share a contiguous array's memory. Its axes of length 1 may have any stride, even below 0."""
    return torch.from_numpy(values.ravel().reshape(values.shape))


def _channels_last(values: Array) -> Array:
    if 1 < values.shape[1] <= 4:  # NumPy is slow to copy along so short an axis
        return np.ascontiguousarray(np.stack(list(values.swapaxes(0, 1)), -1))
    return np.ascontiguousarray(values.transpose(0, 2, 3, 1))


def as_array(tensor: Tensor) -> Array:
    """A copy on the host, in row-major order."""
    values = widened(tensor.detach())
    if values.is_cpu and values.is_contiguous():  # without waking PyTorch's threads
        return values.numpy().copy()
    return values.to("cpu", copy=True, memory_format=torch.contiguous_format).numpy()
