"""Classification: which value of a net holds its answer, and what that answer is."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypedDict

import numpy as np

from netwright.spec.findings import refusal
from netwright.spec.graph import Graph, Node, Value
from netwright.spec.layers import Layer
from netwright.spec.layers.activation import Softmax
from netwright.spec.layers.linear import Lookup
from netwright.spec.layers.ranking import Ranking
from netwright.spec.layers.routing import Gather, Slice
from netwright.spec.layers.scoring import ClassScore
from netwright.spec.types import Array, Shape, shape_text


class Answer(TypedDict):
    label: int
    name: str
    score: float


def main_score(graph: Graph) -> Node | None:
    """The loss or accuracy that speaks for the net: the last of the heaviest losses, if any."""
    nodes = [node for node in reversed(graph.nodes) if isinstance(node.layer, ClassScore)]
    return max(nodes, key=lambda node: sum(node.loss_weights.values()), default=None)


def answer_value(graph: Graph) -> tuple[Value, bool]:
    """The value with the class scores, and whether they are probabilities already."""

    def made_by(value: Value, kind: type[Layer]) -> bool:
        return value in graph.makers and isinstance(graph.makers[value].layer, kind)

    score, ends = main_score(graph), graph.ends(scores=False)
    if not score and not ends:
        raise refusal("no-classes", "the net has no output with class scores", graph.job.at())
    softened = [value for value in ends if made_by(value, Softmax)]
    value = score.inputs[0] if score else (softened or ends)[-1]
    value = graph.makers[value].inputs[0] if made_by(value, Ranking) else value
    source = value
    while (node := graph.makers.get(source)) and node.layer.only_moves and len(node.inputs) == 1:
        source = node.inputs[0]
    return value, made_by(source, Softmax)


def require_one_answer(graph: Graph, value: Value) -> None:
    """Refuse to classify by an output that has an answer for each pixel or box."""
    score = main_score(graph)
    is_whole = score and isinstance(score.layer, ClassScore) and score.layer.axis is None
    if not value.shape or (sum(size > 1 for size in value.shape[1:]) > 1 and not is_whole):
        message = f"its output '{value.name}' is {shape_text(value.shape)}, not a score per class"
        fix = "net.predict in Python gives any output as an array"
        raise refusal("no-classes", message, graph.job.at(), fix=fix)


def name_of(label: int, names: Sequence[str]) -> str:
    return names[label] if label < len(names) else str(label)


def best_classes(
    scores: Array, names: Sequence[str], top: int, *, are_probabilities: bool
) -> list[list[Answer]]:
    rows = scores.reshape(len(scores), -1).astype(np.float64)
    if not are_probabilities:
        rows = np.exp(rows - rows.max(1, keepdims=True))
        rows /= rows.sum(1, keepdims=True)
    best = np.argsort(rows, axis=1, kind="stable")[:, ::-1][:, :top].tolist()
    return [
        [Answer(label=i, name=name_of(i, names), score=float(row[i])) for i in labels]
        for row, labels in zip(rows, best, strict=True)
    ]


def scored_rows(layer: ClassScore, scores: Array, labels: Array) -> tuple[Array, Array]:
    """A row of scores for each label that counts, and those labels."""
    moved = scores if layer.axis is None else np.moveaxis(scores, layer.axis, -1)
    counted = np.trunc(labels.ravel()) != layer.ignore_label
    return moved.reshape(labels.size, -1)[counted], labels.ravel()[counted].astype(np.intp)


def top_1_accuracy(rows: Array, labels: Array) -> float:
    """Of equal scores the higher class wins, and a row with a NaN is wrong."""
    best = rows.shape[1] - 1 - rows[:, ::-1].argmax(1)
    return float(np.sum((best == labels) & ~np.isnan(rows).any(1)) / max(len(rows), 1))


def cross_entropy(rows: Array, labels: Array, *, are_probabilities: bool) -> float:
    if are_probabilities:
        logs = np.log(np.maximum(rows, np.finfo(np.float32).tiny))
    else:
        logs = rows - np.logaddexp.reduce(rows.astype(np.float64), axis=1, keepdims=True)
    return float(-logs[np.arange(len(rows)), labels].sum() / max(len(rows), 1))


class IndexLimit(NamedTuple):
    reader: Node
    entries: int
    ignored: int | None = None

    def first_breach(self, indices: Array) -> int | None:
        """The position of the first value that, cut to a whole number, is not below `entries`."""
        whole = np.trunc(indices)
        good = (whole >= 0) & (whole < self.entries) | (whole == self.ignored)
        return None if good.all() else int(np.argmin(good))


def index_limits(nodes: Sequence[Node], fed: Mapping[Value, Shape] = {}) -> dict[Value, IndexLimit]:
    """The values that are read as indices, each with the limit of its strictest reader."""
    limits: list[tuple[Value, IndexLimit]] = []
    for node in reversed(nodes):
        layer, inputs = node.layer, node.inputs
        if isinstance(layer, Slice):  # its parts may be read in different ways
            passed = [limit for value, limit in limits if value in node.outputs]
            read = {value for value, _ in limits}.issuperset(node.outputs)
            if read and len({limit[1:] for limit in passed}) == 1:
                limits.append((inputs[0], passed[0]))
        elif layer.only_moves:
            passed = [limit for value, limit in limits if value in node.outputs]
            limits += [(value, limit) for value in inputs for limit in passed]
        elif isinstance(layer, ClassScore):
            classes = layer.class_count(inputs[0].shape)
            limits.append((inputs[1], IndexLimit(node, classes, layer.ignore_label)))
        elif isinstance(layer, Lookup):
            limits.append((inputs[0], IndexLimit(node, layer.entries)))
        elif isinstance(layer, Gather):
            limits.append((inputs[1], IndexLimit(node, fed.get(inputs[0], inputs[0].shape)[0])))
    return dict(sorted(limits, key=lambda pair: -pair[1].entries))
