"""Our engines on PyTorch as backends. This is the one way from inference and export to them."""

from collections.abc import Mapping

from netwright.engine.devices import choose_device
from netwright.engine.engine import Engine
from netwright.model.memory import Device, require_memory_for_weights
from netwright.model.model import Model
from netwright.model.weights import InitialWeights
from netwright.spec.graph import Parameter
from netwright.spec.types import Arrays


def device_for(model: Model, wanted: str | Device) -> Device:
    """Return the device that is named, or for `auto` the best one for the job."""
    return choose_device(str(wanted), model.job.cluster)


def start(weights: InitialWeights, name: str, device: Device) -> Engine:
    """Put a model's weights on a device. Any engine but `reference` is the tuned one."""
    parameters = weights.model.parameters
    copies = 2 if device.type == "cpu" else 1  # the engine copies the arrays that it is given
    require_memory_for_weights(parameters.values(), device, copies=copies)
    return Engine(parameters, weights.arrays(), name, str(device))


def reference_on_cpu(parameters: Mapping[str, Parameter], arrays: Arrays) -> Engine:
    """Return the reference engine on the CPU, with these weights."""
    return Engine(parameters, arrays, "reference", "cpu")
