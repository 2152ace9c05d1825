"""Reading float tensors as indices."""

from torch import Tensor

from netwright.engine.context import LayerContext
from netwright.findings import TrainingFault, finding


def as_indices(
    values: Tensor, entries: int, call: LayerContext, counted: Tensor | None = None
) -> Tensor:
    """Truncate floats to indices below `entries`, with 0 where `counted` is false.

    Labels from a dataset or a caller were checked on their way in, where the sample can be named.
    This catches those that the net itself computes, on the CPU only, where it needs no
    synchronisation.
    """
    indices = values.long() if counted is None else values.long().where(counted, 0)
    if call.device.type == "cpu" and (invalid := (indices < 0) | (indices >= entries)).any():
        layer = call.node.layer
        message = f"it gets the label {values[invalid][0].item():g}, but takes 0 to {entries - 1}"
        raise TrainingFault(finding("bad-label", message, layer.at(), layer=layer.name))
    return indices
