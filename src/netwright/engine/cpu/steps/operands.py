"""The operands that an element-wise layer takes besides its inputs."""

import numpy as np
import torch
from torch import Tensor

from netwright.engine.context import LayerContext, PassContext
from netwright.engine.cpu.steps.base import EngineView, keyed
from netwright.engine.cpu.tape import Key, Tape, grid_of
from netwright.engine.ops.normalization import Norm
from netwright.kernels.expressions import Expr, call, load
from netwright.kernels.feature_maps import FeatureMap
from netwright.kernels.jit.memory import constant
from netwright.spec.graph import Node
from netwright.spec.layers.normalization import BatchNorm
from netwright.spec.layers.random import Dropout

_FROZEN_NORM = "mean", "gain", "bias"


def tensors(node: Node, engine: EngineView, context: PassContext) -> dict[Key, Tensor]:
    """Return a layer's tensors for one pass. Most kinds take what they store."""
    layer = node.layer
    if isinstance(layer, Dropout):
        draw = LayerContext(node, context, engine.device, torch.float32)
        if not (draw.training and layer.ratio):
            return {}
        key = draw.key()
        words = np.array([draw.first_sample, key, key >> 32], np.uint64).astype(np.uint32)
        return {(node, "seed"): torch.from_numpy(words.view(np.float32))}
    stored = engine.stored(node, context)
    if isinstance(layer, BatchNorm):
        frozen = Norm(**{role: x.double() for role, x in stored.items()}).frozen(layer)
        stored = {role: x.float() for role, x in zip(_FROZEN_NORM, frozen, strict=True)}
    return keyed(node, stored)


def loads(node: Node, tape: Tape) -> dict[str, Expr]:
    """Return the keyword arguments of a layer's formula."""
    if (node, "seed") in tape.tensors:
        return {"uniform": _uniform(node, tape)}
    roles = _FROZEN_NORM if isinstance(node.layer, BatchNorm) else node.params
    return {role: tape.load((node, role)) for role in roles}


def _uniform(node: Node, tape: Tape) -> Expr:
    """Return the layer's random numbers, which go by each value's position in NCHW order."""
    shape = tape.shapes[node.inputs[0]]
    images, height, width = grid_of(shape)

    def counting(grid: tuple[int, int, int], channels: int, step: int = 1) -> Expr:
        table = np.arange(np.prod(grid) * channels, dtype=np.int32) * np.int32(step)
        return load(FeatureMap.dense(constant(table), grid, channels))

    seed = tape.tensors[node, "seed"]
    first, low, high = (load(FeatureMap.vector(seed + index, 1)) for index in range(3))
    image, pixel = counting((images, 1, 1), 1), counting((1, height, width), 1)
    channel = counting((1, 1, 1), shape[1], height * width)
    return call("uniform", first, image, channel, pixel, low, high)
