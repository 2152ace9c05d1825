"""Detection layers: SSD's prior boxes and box decoding, and non-maximum suppression."""

import numpy as np
import torch
from torch import Tensor

from netwright.engine.context import LayerContext
from netwright.engine.ops.registry import op
from netwright.spec.layers.detection import ROW, Detections, PriorBoxes, Suppress
from netwright.spec.types import Array
from netwright.tasks.suppression import suppress, survivors


@op(PriorBoxes)
def prior_boxes(layer: PriorBoxes, call: LayerContext, cells: Tensor, image: Tensor) -> Tensor:
    rows, columns = cells.shape[2:]
    height, width = layer.picture or image.shape[2:]
    step_y, step_x = layer.step or (height / rows, width / columns)
    grid = np.meshgrid(np.arange(columns), np.arange(rows))
    centres = (np.stack(grid, -1)[:, :, None] + layer.offset) * (step_x, step_y)
    halves = np.array(layer.sizes()) / 2
    corners = np.concatenate([centres - halves, centres + halves], -1) / ((width, height) * 2)
    corners = corners.clip(0, 1) if layer.clip else corners
    priors = np.stack([corners, np.broadcast_to(layer.variances, corners.shape)])
    return torch.from_numpy(priors.reshape(1, 2, -1)).to(call.device, call.dtype)


@op(Detections)
def detections(
    layer: Detections, call: LayerContext, offsets: Tensor, scores: Tensor, priors: Tensor
) -> Tensor:
    boxes = decoded(layer, offsets.detach(), priors.detach())
    if call.device.type == "meta":
        return boxes.new_empty(1, 1, 1, ROW)
    by_class = scores.detach().reshape(len(scores), -1, layer.classes)
    images = zip(boxes.cpu().numpy(), by_class.cpu().numpy(), strict=True)
    return _as_output([_detect(layer, *image) for image in images], call)


@op(Suppress)
def suppress_(layer: Suppress, call: LayerContext, *heads: Tensor) -> Tensor:
    if call.device.type == "meta":
        return heads[0].new_empty(1, 1, 1, ROW)
    images = torch.cat(heads, 1).numpy(force=True)
    return _as_output([survivors(layer, boxes) for boxes in images], call)


def _as_output(images: list[Array], call: LayerContext) -> Tensor:
    """Join the images' detections as 1 x 1 x rows x `ROW`, with the image's index in front.

    If there are none at all, each image gets one row that is -1 apart from that index.
    """
    rows = np.concatenate([np.insert(image, 0, n, axis=1) for n, image in enumerate(images)])
    if not len(rows):
        rows = np.full((len(images), ROW), -1.0)
        rows[:, 0] = range(len(images))
    return torch.from_numpy(rows[None, None]).to(call.device, call.dtype)


def decoded(layer: Detections, offsets: Tensor, priors: Tensor) -> Tensor:
    """Return the corners of the decoded boxes, as images x priors x sets of offsets x 4."""
    corners, variances = priors.reshape(2, -1, 1, 4)
    deltas = offsets.reshape(len(offsets), len(corners), -1, 4)
    deltas = deltas * variances if layer.use_variances else deltas
    sizes = corners[..., 2:] - corners[..., :2]
    if layer.coding == "centre_size":
        centres = (corners[..., :2] + corners[..., 2:]) / 2 + deltas[..., :2] * sizes
        halves = sizes * deltas[..., 2:].exp() / 2
        boxes = torch.cat([centres - halves, centres + halves], -1)
    else:
        boxes = corners + (deltas if layer.coding == "corner" else deltas * sizes.tile(2))
    return boxes.clamp(0, 1) if layer.clip else boxes


def _detect(layer: Detections, boxes: Array, scores: Array) -> Array:
    """Return one image's detections after per-class NMS, as rows of class, score and corners."""
    per_class = [np.empty((0, ROW - 1))]
    threshold = -np.inf if layer.threshold is None else layer.threshold
    for label, class_scores in enumerate(scores.T):
        if label != layer.background:
            above = np.flatnonzero(class_scores > threshold)
            best = above[np.argsort(-class_scores[above], kind="stable")][: layer.candidates]
            corners = boxes[best, 0 if layer.shared_boxes else label]
            kept = suppress(corners, layer.overlap, layer.tightening)
            labels = np.full(len(kept), label)
            per_class.append(np.column_stack([labels, class_scores[best[kept]], corners[kept]]))
    rows = np.concatenate(per_class)
    return rows[np.sort(np.argsort(-rows[:, 1], kind="stable")[: layer.keep])]
