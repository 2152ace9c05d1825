"""Starting the engine that is asked for, or the one that suits a net."""

import torch

from netwright.engine.cpu.convolution import Geometry
from netwright.engine.cpu.methods import Tiled
from netwright.engine.devices import choose_device
from netwright.engine.engine import Engine
from netwright.findings import Location, input_error, suggestion
from netwright.model.memory import require_memory_for_weights
from netwright.model.weights import InitialWeights
from netwright.spec.graph import Graph
from netwright.spec.layers.binary import Quantized
from netwright.spec.layers.linear import Conv
from netwright.spec.layers.normalization import Lrn
from netwright.spec.types import Phase

ENGINES = ("auto", "tuned", "reference", "onnxruntime")
_LEAST_CONVOLUTIONS = 12
_SMALL_LAYER = 60_000_000
"""Multiply-adds on which the tiles save about as much as the Python around them costs."""
_LEAST_TILED = 0.6
"""Of a net's multiply-adds."""


def start_engine(
    start: InitialWeights, kind: str, device: str | torch.device, phase: Phase = "train"
) -> Engine:
    """`phase` is that of the net which it will mostly run."""
    model, location = start.model, Location("--engine")
    if kind not in ENGINES:
        raise input_error(
            "bad-value", f"'{kind}' is no engine", location, fix=suggestion(kind, ENGINES)
        )
    if kind == "onnxruntime" and phase == "train":
        raise input_error(
            "bad-value", "ONNX Runtime does not train", location, fix="use auto or tuned"
        )
    chosen = choose_device(
        "cpu" if (kind, device) == ("onnxruntime", "auto") else device, model.job.cluster
    )
    if kind == "onnxruntime" and chosen.type != "cpu":
        raise input_error("bad-value", "ONNX Runtime is used on the CPU only", location)
    require_memory_for_weights(model.parameters.values(), chosen)
    is_free = kind == "auto" and phase != "train" and chosen.type == "cpu"
    if kind == "onnxruntime" or (is_free and suits_runtime(model.graph(phase))):
        from netwright.infer.backends.onnx_runtime import RuntimeEngine  # onnx is slow to import

        return RuntimeEngine(model.parameters, start.arrays())
    return Engine(model.parameters, start.arrays(), kind, chosen)


def suits_runtime(graph: Graph) -> bool:
    """On a deep float net, our kernels win only by Winograd's tiles in large layers, or by LRN."""
    layers = [(n.layer, n.inputs[0].shape) for n in graph.nodes if isinstance(n.layer, Conv)]
    kinds = [node.layer for node in graph.nodes]
    if len(layers) < _LEAST_CONVOLUTIONS or any(isinstance(own, Quantized) for own in kinds):
        return False
    work = tiled = 0
    for layer, shape in layers:
        geometry, own = Geometry.of(layer, shape), layer.multiply_adds([shape])
        is_tiled = geometry is not None and isinstance(geometry.method(shape, packed=True), Tiled)
        work, tiled = work + own, tiled + own * is_tiled
    is_small = work < _SMALL_LAYER * len(layers) and not any(isinstance(own, Lrn) for own in kinds)
    return is_small or tiled < _LEAST_TILED * work
