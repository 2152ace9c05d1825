"""From a detector's outputs to each image's boxes, at any threshold."""

import sys
from collections.abc import Sequence
from functools import partial

import numpy as np

from netwright.findings import input_error
from netwright.spec.graph import Graph
from netwright.spec.layers.detection import ROW, Suppress
from netwright.spec.types import Array
from netwright.tasks.boxes import boxes_value
from netwright.tasks.suppression import survivors

Span = tuple[float, float]
"""The width and height of the net's input, as shares of the image's."""


class Detector:
    def __init__(self, graph: Graph) -> None:
        if (answer := boxes_value(graph)) is None:
            raise input_error("no-boxes", "the net has no layer that gives boxes", graph.job.at())
        self.answer, node = answer, graph.producers[answer]
        self._layer = node.layer
        self.asked = (
            list(node.inputs) if isinstance(node.layer, Suppress) else [answer, node.inputs[0]]
        )
        """The values to run."""

    def rows(
        self, arrays: Sequence[Array], threshold: float, spans: Sequence[Span] = ()
    ) -> list[Array]:
        """Class, score, left, top, right and bottom, the last four as shares of the net's input.

        Suppression by distance measures in shares of the image, so a letterbox needs its `spans`.
        """
        if isinstance(self._layer, Suppress):
            layer = self._layer.but(threshold=threshold, candidates=sys.maxsize)
            images = np.concatenate(arrays, 1)
            return list(map(partial(survivors, layer), images, spans or [(1, 1)] * len(images)))
        rows = arrays[0].reshape(-1, ROW)
        rows = rows[(rows[:, 1] >= 0) & (rows[:, 2] >= threshold)]
        return [rows[rows[:, 0] == image, 1:] for image in range(len(arrays[1]))]
