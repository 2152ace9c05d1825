"""Starting the backend that is asked for, or the one that suits a net.

Each is imported only once it is chosen, since PyTorch and onnx are slow to import.
"""

from typing import TYPE_CHECKING

from netwright.findings import Location, input_error, suggestion
from netwright.infer.backends.base import Backend
from netwright.model.memory import Device, require_memory_for_weights
from netwright.model.weights import InitialWeights
from netwright.spec.types import Phase
from netwright.spelling import option

if TYPE_CHECKING:
    from netwright.engine.engine import Engine

ENGINES = ("auto", "tuned", "reference", "onnxruntime")


def start_backend(
    weights: InitialWeights, name: str, device: str | Device, phase: Phase
) -> Backend:
    """Start a backend for inference. `phase` is that of the net which it will mostly run."""
    _require_engine(name, phase)
    model = weights.model
    if name != "onnxruntime":
        from netwright.infer.backends import pytorch

        chosen = pytorch.device_for(model, device)
        is_free = name == "auto" and phase != "train" and chosen.type == "cpu"
        if not (is_free and pytorch.loses_to_onnx_runtime(model.graph(phase))):
            return pytorch.start(weights, name, chosen)
    elif str(device).partition(":")[0] not in ("auto", "cpu"):
        message = f"ONNX Runtime is used on the CPU only, and not on '{device}'"
        raise input_error("bad-value", message, Location(option("engine")))

    from netwright.infer.backends.onnx_runtime import OnnxRuntimeBackend

    require_memory_for_weights(model.parameters.values(), copies=2)
    return OnnxRuntimeBackend(model.parameters, weights.arrays())


def start_engine(
    weights: InitialWeights, name: str, device: str | Device, phase: Phase = "train"
) -> "Engine":
    """Start an engine on PyTorch, for a caller that needs gradients or single operations."""
    from netwright.infer.backends import pytorch

    _require_engine(name, phase)
    return pytorch.start(weights, name, pytorch.device_for(weights.model, device))


def _require_engine(name: str, phase: Phase) -> None:
    location = Location(option("engine"))
    if name not in ENGINES:
        fix = suggestion(name, ENGINES)
        raise input_error("bad-value", f"'{name}' is no engine", location, fix=fix)
    if name == "onnxruntime" and phase == "train":
        fix = "use auto or tuned"
        raise input_error("bad-value", "ONNX Runtime does not train", location, fix=fix)
