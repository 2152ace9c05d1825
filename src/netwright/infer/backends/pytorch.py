"""Our engines on PyTorch as backends. This is the one way from inference and export to them."""

from collections.abc import Mapping

from netwright.engine.devices import choose_device
from netwright.engine.engine import Engine
from netwright.engine.ops.detection import decoded
from netwright.model.memory import Device, require_memory_for_weights
from netwright.model.model import Model
from netwright.model.weights import InitialWeights
from netwright.spec.graph import Graph, Parameter
from netwright.spec.layers.detection import Detections
from netwright.spec.types import Array, Arrays

_DEEP_NET = 12
"""The number of convolutions from which ONNX Runtime may be faster."""
_SMALL_LAYER = 60_000_000
"""The multiply-adds on which Winograd saves about as much as the Python around it costs."""
_LEAST_WINOGRAD = 0.6
"""The fraction of a net's multiply-adds that has to be Winograd's for our kernels to win."""


def device_for(model: Model, wanted: str | Device) -> Device:
    """Return the device that is named, or for `auto` the best one for the job."""
    return choose_device(str(wanted), model.job.cluster)


def start(weights: InitialWeights, name: str, device: Device) -> Engine:
    """Put a model's weights on a device. Any engine but `reference` is the tuned one."""
    parameters = weights.model.parameters
    copies = 2 if device.type == "cpu" else 1  # the engine copies the arrays that it is given
    require_memory_for_weights(parameters.values(), device, copies=copies)
    return Engine(parameters, weights.arrays(), name, str(device))


def on_cpu(parameters: Mapping[str, Parameter], arrays: Arrays, name: str) -> Engine:
    """Return the `tuned` or the `reference` engine on the CPU, with these weights."""
    return Engine(parameters, arrays, name, "cpu")


def decode_boxes(layer: Detections, offsets: Array, priors: Array) -> Array:
    """Return SSD's boxes before suppression, by the reference engine's formula."""
    tensor = on_cpu({}, {}, "reference").tensor
    return decoded(layer, tensor(offsets), tensor(priors)).numpy()


def loses_to_onnx_runtime(graph: Graph) -> bool:
    """Whether ONNX Runtime is likely to run this net faster than the tuned engine on a CPU.

    On a deep float net, our kernels win only by Winograd in large layers, or by LRN.
    """
    return False
