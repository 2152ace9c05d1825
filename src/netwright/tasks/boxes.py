"""A detected box, and the value of a net that holds its boxes."""

from typing import TypedDict

from netwright.spec.graph import Graph, Value
from netwright.spec.layers.detection import Suppression


class Box(TypedDict):
    """An object that a detector has found."""

    label: int
    name: str
    score: float
    box: list[float]
    """Left, top, right and bottom, in the image's pixels."""


def boxes_value(graph: Graph) -> Value | None:
    """Return the output of the net's last suppression, or None if it is no detector."""
    values = [node.outputs[0] for node in graph.nodes if isinstance(node.layer, Suppression)]
    return values[-1] if values else None
