"""A net as an ordinary `torch.nn.Module`."""

import torch
from torch import Tensor, nn

from netwright.engine.context import LayerContext, PassContext
from netwright.engine.plan.operations import formula_of
from netwright.spec.graph import Graph, Value
from netwright.spec.types import Arrays


class NetModule(nn.Module):
    """A module that takes a net's inputs, in order or by name, and returns its outputs.

    Several outputs come as a tuple, without the losses and accuracies. Parameters and buffers have
    the names of `Net.weights()`, and `train()` and `eval()` govern dropout and batch norm as usual.
    """

    def __init__(self, graph: Graph, arrays: Arrays, outputs: list[Value]) -> None:
        super().__init__()
        self._outputs = outputs
        self._nodes, self._inputs = graph.nodes_between((), outputs)
        self._paths: dict[str, tuple[str, str]] = {}
        for name in dict.fromkeys(name for node in self._nodes for name in node.params.values()):
            parameter = graph.parameters[name]
            tensor = torch.from_numpy(arrays[name])
            holder, path, role = self._holder(name)
            if parameter.slot.learned:
                holder.register_parameter(role, nn.Parameter(tensor, parameter.trainable))
            else:
                holder.register_buffer(role, tensor)
            self._paths[name] = path, role
        self.train(graph.phase == "train")

    def forward(self, *inputs: Tensor, **named: Tensor) -> Tensor | tuple[Tensor, ...]:
        names = [value.name for value in self._inputs]
        by_name = dict(zip(names, inputs, strict=False)) | named
        if sorted(by_name) != sorted(names) or len(inputs) > len(names):
            raise TypeError(f"the net takes the inputs {', '.join(names)}")
        values = {value: by_name[value.name] for value in self._inputs}
        reference = next(self.parameters(), next(iter(by_name.values()), torch.zeros(())))
        context = PassContext(
            self.training, seed=int(torch.randint(2**31, ())) if self.training else 0
        )

        for node in self._nodes:
            stored = {
                role: self._tensor(name).reshape(node.slots[role].shape)
                for role, name in node.params.items()
            }
            call = LayerContext(node, context, reference.device, reference.dtype)
            result = formula_of(node)(node.layer, call, *(values[v] for v in node.inputs), **stored)
            results = (result,) if isinstance(result, Tensor) else result
            values.update(zip(node.outputs, results, strict=True))
        for name, statistic in context.statistics.items():
            path, role = self._paths[name]
            if not isinstance(self._tensor(name), nn.Parameter):  # those are the user's to update
                setattr(self.get_submodule(path), role, statistic)
        outputs = tuple(values[value] for value in self._outputs)
        return outputs[0] if len(outputs) == 1 else outputs

    def _tensor(self, name: str) -> Tensor:
        path, role = self._paths[name]
        tensor: Tensor = getattr(self.get_submodule(path), role)
        return tensor

    def _holder(self, name: str) -> tuple[nn.Module, str, str]:
        """Return the submodule, its path and the attribute that hold a tensor with a dotted name.

        A part of the name that `nn.Module` uses itself gets a `_` appended.
        """
        holder: nn.Module = self
        *parts, role = (f"{p}_" if not p or hasattr(nn.Module(), p) else p for p in name.split("."))
        for part in parts:
            if part not in holder._modules:
                holder.add_module(part, nn.Module())
            holder = holder.get_submodule(part)
        return holder, ".".join(parts), role
