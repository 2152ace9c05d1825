"""A trained classifier, made ready to learn other classes."""

from netwright.findings import input_error
from netwright.model.subgraph import Subgraph, cut
from netwright.model.weights import InitialWeights
from netwright.spec.graph import Graph, Node, Value
from netwright.spec.layers import Layer
from netwright.spec.layers.activation import Sigmoid, Softmax
from netwright.spec.layers.linear import Conv, Dense
from netwright.spec.layers.scoring import CrossEntropy
from netwright.spec.params import Init, Param
from netwright.spec.types import Arrays
from netwright.tasks.class_scores import is_per_image, origin, require_class_scores

HEAD_RATE = 10
"""The factor on the new head's learning rate."""


def with_new_head(
    start: InitialWeights, classes: int, labels: str
) -> tuple[Value, list[Layer], Arrays]:
    """The net's input, its layers with a fresh head and a loss, and the weights of all the rest."""
    graph = start.model.graph("test")
    scores = _logits(graph)
    nodes, sources = graph.between((), [scores])
    head = _head(graph, scores)
    if len(sources) != 1:
        raise input_error(
            "unsupported", "only a net with one input can be fine-tuned", graph.job.at()
        )
    start.require(start.fresh(node for node in nodes if node is not head))

    model, arrays = cut(Subgraph(graph, sources, [], nodes, [scores]), start.arrays())
    # Small, so that the first updates do not undo the layers below.
    fresh = {"weight": Init(type="normal", std=0.001), "bias": Init(value=0)}
    params = {role: Param(init=fresh[role], lr_scale=HEAD_RATE) for role in head.slots}
    size = {"units" if isinstance(head.layer, Dense) else "filters": classes}
    layers = [
        layer.but(params=params, **size)
        if layer.name == head.layer.name
        else layer.but(loss_weight=())
        for layer in model.job.layers
    ]
    taken = {layer.name for layer in layers}.union(model.graph("test").shapes)
    name = "loss" + "_" * next(n for n in range(len(taken) + 1) if "loss" + "_" * n not in taken)
    layers.append(CrossEntropy(name=name, inputs=(scores.name, labels)))
    own = {f"{head.layer.name}.{role}" for role in head.slots}
    return sources[0], layers, {name: x for name, x in (arrays or {}).items() if name not in own}


def _logits(graph: Graph) -> Value:
    """Return the class scores as they are before any softmax or sigmoid."""
    value = require_class_scores(graph).value
    node = origin(graph, value)
    if not node or not isinstance(node.layer, Softmax | Sigmoid):
        return value
    if not is_per_image(graph, node.inputs[0]):
        message = "it scores each position before they are pooled, so no new head fits there"
        raise node.layer.fault("unsupported", message)
    return node.inputs[0]


def _head(graph: Graph, scores: Value) -> Node:
    """The last layer with weights, which has to be the one that decides the number of classes."""
    node = graph.weighted_producer(scores)
    if not node or not isinstance(node.layer, Conv | Dense):
        message = "the net does not end in a dense or convolution layer that could be resized"
        raise input_error("unsupported", message, node.layer.at() if node else graph.job.at())
    return node
