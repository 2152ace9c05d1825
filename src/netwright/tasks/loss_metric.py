"""Evaluating a net by its own losses and accuracies."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from netwright.spec.graph import Graph, Value
from netwright.spec.layers.scoring import Accuracy, ClassScore
from netwright.spec.types import Array
from netwright.tasks.base import Measurement, Scores
from netwright.tasks.class_scores import class_scores
from netwright.tasks.classes import main_score, scored_rows, top_1_accuracy


class LossMetric:
    """The means of `loss`, of top-1 `accuracy`, and of each other single number of the net."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._main = main_score(graph)
        self._numbers = {
            value.name: value
            for value in graph.outputs(scores=True)
            if not value.shape or graph.producers[value].is_loss_or_metric
        }
        self._further_scores = dict(self._name_further_scores())
        scores_and_labels = self._main.inputs[:2] if self._main else ()
        self.outputs = [*graph.losses, *scores_and_labels, *self._numbers.values()]

    def check_labels(self) -> None:
        """The batch provider holds each batch's labels to the layers that read them."""

    def of_batch(self, values: Mapping[Value, Array], positions: range) -> tuple[Scores, Scores]:
        return self._scores(values), _by_name(self._numbers.values(), values)

    def combine(self, batches: Sequence[tuple[tuple[Scores, Scores], int]]) -> Measurement:
        scores = _weighted_means([(scores, size) for (scores, _), size in batches])
        outputs = _weighted_means([(outputs, size) for (_, outputs), size in batches])
        return Measurement(scores, outputs)

    def _name_further_scores(self) -> Iterable[tuple[str, Value]]:
        """Yield the single numbers besides the loss and the top-1 accuracy, such as `top5`."""
        for value in self._numbers.values():
            if value.shape:
                continue
            node = self._graph.producers[value]
            if self._main and isinstance(node.layer, Accuracy) and node.inputs == self._main.inputs:
                if node.layer.top > 1:
                    yield f"top{node.layer.top}", value
            elif value not in self._graph.losses:
                yield value.name, value

    def _scores(self, values: Mapping[Value, Array]) -> Scores:
        scores = {}
        if losses := self._graph.losses:
            terms = (weight * values[x].sum(dtype=np.float64) for x, weight in losses.items())
            scores["loss"] = float(sum(terms))
        if self._main and isinstance(layer := self._main.layer, ClassScore):
            rows, labels = scored_rows(layer, *(values[x] for x in self._main.inputs[:2]))
            if not losses:
                kind = (found := class_scores(self._graph)) and found.kind
                are_probabilities = kind in ("softmax", "sigmoid")
                scores["loss"] = _cross_entropy(rows, labels, are_probabilities=are_probabilities)
            scores["accuracy"] = top_1_accuracy(rows, labels)
        further = self._further_scores.items()
        return scores | {name: float(values[x]) for name, x in further if name not in scores}


def _by_name(outputs: Iterable[Value], values: Mapping[Value, Array]) -> Scores:
    """Name each number. Those of a value that has several are `name[0]`, `name[1]` and so on."""
    return {
        f"{value.name}[{index}]" if value.shape else value.name: number
        for value in outputs
        for index, number in enumerate(values[value].ravel().tolist())
    }


def _weighted_means(batches: Sequence[tuple[Scores, int]]) -> Scores:
    sums: Scores = defaultdict(float)
    for scores, weight in batches:
        for name, score in scores.items():
            sums[name] += score * weight
    total = sum(weight for _, weight in batches)
    return {name: summed / total for name, summed in sums.items()}


def _cross_entropy(rows: Array, labels: Array, *, are_probabilities: bool) -> float:
    if are_probabilities:
        logs = np.log(np.maximum(rows, np.finfo(np.float32).tiny))
    else:
        logs = rows - np.logaddexp.reduce(rows.astype(np.float64), axis=1, keepdims=True)
    return float(-logs[np.arange(len(rows)), labels].sum() / max(len(rows), 1))
