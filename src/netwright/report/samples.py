"""A net's first real inputs, as its first weights meet them."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch

from netwright.data.datasets.base import Store
from netwright.data.images.decoding import picture_shape
from netwright.engine.call import Pass
from netwright.engine.engine import Engine, as_array
from netwright.infer.batch_provider import Feeder
from netwright.report.drawing import Mark
from netwright.report.sheet import write_sheet
from netwright.spec.graph import Graph
from netwright.spec.layers.random import Crop
from netwright.spec.types import Array


def first_batch(
    graph: Graph, count: int = 1, stores: Mapping[str, Store] = {}
) -> tuple[Array, Array | None]:
    """The first feed's first batch, through any crop layer that reads it, and its labels.

    Where an update has several batches, it takes as many of them as make up `count` samples.
    `stores` are those that are open already.
    """
    engine = Engine({}, {}, "reference", torch.device("cpu"))
    feeder = Feeder(graph, engine)
    feeder.stores.update(stores)
    feeder.records()
    sources = [graph.fed(name) for name in feeder.feeds[0].output_shapes()]
    asked = list(sources)
    for node in graph.nodes:
        if isinstance(node.layer, Crop) and node.inputs[0] is asked[0]:
            asked[0] = node.outputs[0]
    solver, batches = graph.job.solver, []
    for at in range(0, min(max(count, 1), feeder.batch * solver.accumulate), feeder.batch):
        during = Pass(training=graph.phase == "train", seed=solver.seed, first_sample=at)
        fed = feeder.take(sources, at, at + feeder.batch)
        batches.append(list(map(as_array, engine.forward(graph, fed, asked, during))))
    values, *labels = map(np.concatenate, zip(*batches, strict=True))
    return values, labels[0] if labels else None


def write_first_batch(
    graph: Graph, path: Path, count: int, batch: tuple[Array, Array | None] | None = None
) -> bool:
    """Draw up to `count` samples with their labels or boxes. False if they are no pictures.

    `batch` is what `first_batch` gave, for a caller who has it already.
    """
    values, labels = batch or first_batch(graph, count)
    if (shape := picture_shape(values.shape[1:])) is None:
        return False
    feed, names = graph.job.feeds(graph.phase)[0], dict(enumerate(graph.job.classes))
    pictures = values[:count].reshape(-1, *shape)
    shown = [] if labels is None else labels[:count].tolist()
    boxes = [_marks(rows, names) for rows in shown] if feed.boxes else []
    if feed.boxes:
        captions = [f"{len(marks)} box{'' if len(marks) == 1 else 'es'}" for marks in boxes]
    else:
        captions = [f"{label:g} {names.get(label, '')}" for label in shown]
    write_sheet(
        path, pictures[:, ::-1] if feed.channel_order == "bgr" else pictures, captions, boxes
    )
    return True


def _marks(rows: list[list[float]], names: dict[int, str]) -> list[Mark]:
    return [
        (
            int(label),
            names.get(int(label), f"{label:g}"),
            (x - w / 2, y - h / 2, x + w / 2, y + h / 2),
        )
        for x, y, w, h, label in rows
        if w
    ]
