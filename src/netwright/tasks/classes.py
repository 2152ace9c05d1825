"""Classification: which value of a net holds its answer, and what that answer is."""

import math
from collections.abc import Sequence
from typing import TypedDict

import numpy as np

from netwright.spec.findings import refusal
from netwright.spec.graph import Graph, Node, Value
from netwright.spec.layers.activation import Softmax
from netwright.spec.layers.linear import Lookup
from netwright.spec.layers.routing import Concat, Flatten, Identity, Slice
from netwright.spec.layers.scoring import ClassScore, TopClasses
from netwright.spec.types import Array


class Answer(TypedDict):
    label: int
    name: str
    score: float


def main_score(graph: Graph) -> Node | None:
    """The loss or accuracy that speaks for the net: the last of the heaviest losses, if any."""
    nodes = [node for node in reversed(graph.nodes) if isinstance(node.layer, ClassScore)]
    return max(nodes, key=lambda node: node.loss_weight, default=None)


def answer_value(graph: Graph) -> tuple[Value, bool]:
    """The value with the class scores, and whether they are probabilities already."""
    makers = {value: node for node in graph.nodes for value in node.outputs}
    score, ends = main_score(graph), graph.ends(scores=False)
    if not score and not ends:
        raise refusal("no-classes", "the net has no output with class scores", graph.job.at())
    value = score.inputs[0] if score else ends[-1]
    if value in makers and isinstance(makers[value].layer, TopClasses):
        value = makers[value].inputs[0]
    return value, value in makers and isinstance(makers[value].layer, Softmax)


def best_classes(
    scores: Array, names: Sequence[str], top: int, *, are_probabilities: bool
) -> list[list[Answer]]:
    rows = scores.reshape(len(scores), -1).astype(np.float64)
    if not are_probabilities:
        rows = np.exp(rows - rows.max(1, keepdims=True))
        rows /= rows.sum(1, keepdims=True)
    best = np.argsort(rows, axis=1, kind="stable")[:, ::-1][:, :top].tolist()
    return [
        [
            Answer(label=i, name=names[i] if i < len(names) else str(i), score=float(row[i]))
            for i in labels
        ]
        for row, labels in zip(rows, best, strict=True)
    ]


def top_1_accuracy(scores: Array, labels: Array) -> float:
    """Of equal scores the higher class wins, and a sample with a NaN is wrong."""
    rows = scores.reshape(len(scores), -1)
    best = rows.shape[1] - 1 - rows[:, ::-1].argmax(1)
    return float(np.mean((best == labels.ravel()) & ~np.isnan(rows).any(1)))


def cross_entropy(scores: Array, labels: Array, *, are_probabilities: bool) -> float:
    rows = scores.reshape(len(scores), -1).astype(np.float64)
    if are_probabilities:
        logs = np.log(np.maximum(rows, np.finfo(np.float32).tiny))
    else:
        logs = rows - np.logaddexp.reduce(rows, axis=1, keepdims=True)
    return float(-logs[np.arange(len(rows)), labels.ravel().astype(np.intp)].mean())


def index_limits(graph: Graph) -> dict[Value, tuple[Node, int]]:
    """The inputs that are read as indices, each with its strictest reader and that one's count."""
    limits: list[tuple[Value, Node, int]] = []
    for node in reversed(graph.nodes):
        if isinstance(node.layer, Concat | Flatten | Identity | Slice):
            passed = [(reader, count) for value, reader, count in limits if value in node.outputs]
            limits += [(value, reader, count) for value in node.inputs for reader, count in passed]
        elif isinstance(node.layer, ClassScore):
            limits.append((node.inputs[1], node, math.prod(node.inputs[0].shape[1:])))
        elif isinstance(node.layer, Lookup):
            limits.append((node.inputs[0], node, node.layer.entries))
    return {value: (node, count) for value, node, count in sorted(limits, key=lambda x: -x[2])}


def first_bad_index(indices: Array, count: int) -> int | None:
    """The position of the first value that is no whole number from 0 to count - 1."""
    good = (indices >= 0) & (indices < count) & (indices == np.floor(indices))
    return None if good.all() else int(np.argmin(good))
