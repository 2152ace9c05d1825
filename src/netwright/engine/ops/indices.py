"""Floats that are read as indices."""

from torch import Tensor

from netwright.engine.call import Call
from netwright.findings import TrainingFault, finding


def as_indices(values: Tensor, entries: int, call: Call, counted: Tensor | None = None) -> Tensor:
    """Cut to whole numbers, with 0 for those that do not count.

    Those from a store or a caller were checked on their way in, where a record can be named. This
    catches the ones that the net itself computes, on the CPU, where looking costs no wait.
    """
    indices = values.long() if counted is None else values.long().where(counted, 0)
    if call.device.type == "cpu" and (wrong := (indices < 0) | (indices >= entries)).any():
        layer = call.node.layer
        message = f"it gets the label {values[wrong][0].item():g}, but takes 0 to {entries - 1}"
        raise TrainingFault(finding("bad-label", message, layer.at(), layer=layer.name))
    return indices
