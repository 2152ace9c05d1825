"""Detection: which value of a net holds its boxes, and what they are."""

from collections.abc import Sequence
from typing import TypedDict

from netwright.spec.graph import Graph, Value
from netwright.spec.layers.detection import ROW, Detections
from netwright.spec.types import Array


class Box(TypedDict):
    label: int
    name: str
    score: float
    box: list[float]
    """Left, top, right and bottom, in the picture's pixels."""


def boxes_value(graph: Graph) -> Value | None:
    values = [node.outputs[0] for node in graph.nodes if isinstance(node.layer, Detections)]
    return values[-1] if values else None


def found_boxes(
    detections: Array, frames: Sequence[Sequence[float]], names: Sequence[str], threshold: float
) -> list[list[Box]]:
    """Each picture's boxes, best first.

    A frame is the left, top, width and height of the part of a picture that the net saw.
    """
    found: list[list[Box]] = [[] for _ in frames]
    for picture, label, score, *shares in detections.reshape(-1, ROW).tolist():
        if label >= 0 and score >= threshold:
            (*start, width, height), label = frames[int(picture)], int(label)
            sides = zip(start * 2, shares, (width, height) * 2, strict=True)
            name = names[label] if label < len(names) else str(label)
            corners = [origin + share * size for origin, share, size in sides]
            found[int(picture)].append(Box(label=label, name=name, score=score, box=corners))
    return [sorted(boxes, key=lambda box: -box["score"]) for boxes in found]
