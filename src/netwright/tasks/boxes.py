"""Detection: which value of a net holds its boxes, and what they are."""

from collections.abc import Sequence
from typing import TypedDict

from netwright.spec.graph import Graph, Value
from netwright.spec.layers.detection import Suppression
from netwright.spec.types import Array
from netwright.tasks.classes import name_of


class Box(TypedDict):
    label: int
    name: str
    score: float
    box: list[float]
    """Left, top, right and bottom, in the image's pixels."""


def boxes_value(graph: Graph) -> Value | None:
    values = [node.outputs[0] for node in graph.nodes if isinstance(node.layer, Suppression)]
    return values[-1] if values else None


def found_boxes(rows: Array, frame: Sequence[float], names: Sequence[str]) -> list[Box]:
    """An image's boxes, best first, from rows of class, score and corners as shares of `frame`.

    That is the left, top, width and height of the part of the image that the net saw.
    """
    (*start, width, height), found = frame, []
    for number, score, *shares in rows.tolist():
        label, sides = int(number), zip(start * 2, shares, (width, height) * 2, strict=True)
        corners = [origin + share * size for origin, share, size in sides]
        found.append(Box(label=label, name=name_of(label, names), score=score, box=corners))
    return sorted(found, key=lambda box: -box["score"])
