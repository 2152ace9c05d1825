"""Measuring a detector against the boxes of its data."""

from collections.abc import Mapping

import numpy as np
from torch import Tensor

from netwright.data.datasets.boxes import BoxDataset
from netwright.data.images.decoding import Frame, frame
from netwright.engine.engine import as_array
from netwright.findings import Location, input_error
from netwright.infer.batch_provider import BatchProvider
from netwright.spec.graph import Graph, Value
from netwright.spec.layers.detection import Detections
from netwright.spec.types import Array
from netwright.tasks.box_decoding import Detector
from netwright.tasks.boxes import boxes_value
from netwright.tasks.mean_average_precision import Precision, Scene, judge, require_coco


def is_judged_by_boxes(graph: Graph) -> bool:
    data_sources = graph.job.data_sources(graph.phase)
    return boxes_value(graph) is not None and any(
        data_source.boxes for data_source in data_sources[:1]
    )


class BoxJudge:
    """The truths are the label files' own: none is clipped, or dropped for its size."""

    def __init__(self, graph: Graph, provider: BatchProvider) -> None:
        self._provider, self._detector, self._rules = (
            provider,
            Detector(graph),
            graph.job.solver.map,
        )
        self.asked = self._detector.asked
        self._producer = producer = graph.producers[self._detector.answer]
        if isinstance(layer := producer.layer, Detections):
            self._labels = [label for label in range(layer.classes) if label != layer.background]
        else:
            self._labels = list(range(producer.inputs[0].shape[2] - 4))
        require_coco(self._rules)

    @property
    def _dataset(self) -> BoxDataset:
        dataset = self._provider.dataset()
        assert isinstance(dataset, BoxDataset), "a feed with boxes opens as one"
        return dataset

    def open(self) -> None:
        """Refuses a box of a class that the net does not have."""
        for file in self._dataset.label_files.values():
            for row in np.flatnonzero(~np.isin(file.boxes[:, 4], self._labels)):
                known = f"{self._labels[0]} to {self._labels[-1]}"
                message = f"the box has the class {file.boxes[row, 4]:g}, but the net has {known}"
                location = Location(file.path, file.lines[row])
                raise input_error(
                    "bad-label", message, location, layer=self._producer.layer.shown_name
                )

    def scenes(self, values: Mapping[Value, Tensor], position: int, count: int) -> list[Scene]:
        """Of the first `count` images of the batch at a position."""
        arrays = [as_array(values[value].float()) for value in self.asked]
        indices = self._provider.indices(position, position + count).tolist()
        sizes = list(map(self._dataset.size, indices))
        frames = [frame(self._provider.data_sources[0], *size) for size in sizes]
        spans = [
            (f[2] / width, f[3] / height) for f, (height, width) in zip(frames, sizes, strict=True)
        ]
        found = self._detector.rows(arrays, self._rules.least_score, spans)
        return list(map(self._scene, indices, frames, found))

    def precision(self, scenes: list[Scene]) -> Precision:
        return judge(scenes, self._labels, self._rules)

    def _scene(self, index: int, seen: Frame, rows: Array) -> Scene:
        (height, width), (left, top, *sides) = self._dataset.size(index), seen
        found = rows * (1, 1, *sides, *sides) + (0, 0, left, top, left, top)
        boxes = self._dataset.truths(index), self._dataset.difficult(index)
        return Scene(found, *(_corners(own * (width, height, width, height, 1)) for own in boxes))


def _corners(boxes: Array) -> Array:
    centres, halves = boxes[:, :2], boxes[:, 2:4] / 2
    return np.hstack([boxes[:, 4:], centres - halves, centres + halves])
