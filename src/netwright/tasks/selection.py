"""Telling from a net which task it solves."""

from typing import Any

from netwright.spec.graph import Graph
from netwright.tasks.base import Task
from netwright.tasks.boxes import boxes_value
from netwright.tasks.class_scores import class_scores, is_per_image
from netwright.tasks.classification import Classification
from netwright.tasks.detection import Detection
from netwright.tasks.regression import Regression, is_map, vector_outputs


def task_of(graph: Graph, *, top: int = 5, threshold: float = 0.25) -> Task[Any]:
    """Return the net's task. `top` is for a classifier, and `threshold` for a detector."""
    if boxes_value(graph):
        return Detection(graph, threshold)
    scores = class_scores(graph)
    has_classes = scores and (is_per_image(graph, scores.value) or is_map(scores.value))
    if not has_classes and vector_outputs(graph):
        return Regression(graph)
    return Classification(graph, top)
